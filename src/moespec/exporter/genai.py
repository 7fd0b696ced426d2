"""What onnxruntime-genai needs to run a folder: a graph in its terms, its configuration, and our library.

The graph is a second small file over the same weights. It differs from `model.onnx` in three ways.
It gives the last position's logits alone, it takes batches that are padded on the right, and its cache
has only shapes that genai can allocate.
"""

import json
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from moespec.generation.settings import Settings
from moespec.runtime.folder import LOGITS_TO_KEEP, PAST_PREFIX, Manifest, present_name
from moespec.runtime.library import library_name, library_path
from .builder import Builder, fixed_size, inputs_by_name, rerouted
from .cache import grows
from .guards import refuse

MODEL_FILE = "genai.onnx"
CONFIG_FILE = "genai_config.json"

# genai wants a number. For a model with no last position, this is more than memory holds.
_UNLIMITED = 2**20
# For this type of model, and at this length alone, genai makes the cache anew as `longrope` needs.
_PHIMOE_SHORT_CONTEXT = 4096


@dataclass(frozen=True)
class CacheShape:
    """genai's configuration states one shape. It reads those of layers that differ from the graph."""

    layers: int
    heads: int
    width: int


def adapt(graph: ir.Graph) -> CacheShape:
    op, inputs = Builder(graph, prefix="genai"), inputs_by_name(graph)
    inputs[LOGITS_TO_KEEP].replace_all_uses_with(op.integers(1))
    graph.inputs.remove(inputs[LOGITS_TO_KEEP])
    # genai allocates logits for every token of a step unless the graph states a length of 1.
    graph.outputs[0].shape = ir.Shape(["batch_size", 1, fixed_size(graph.outputs[0], 2)])
    _move_padding_left(op, inputs["input_ids"], inputs["position_ids"], inputs["attention_mask"])

    states = [name for name in inputs if name.startswith(PAST_PREFIX)]
    unused_layer = 1 + max((int(name.split(".")[1]) for name in states), default=0)
    misfits = [name for name in states if grows(name) and not _fits(name, inputs)]
    for layer, name in enumerate(misfits, unused_layer):
        _store_as_halves(op, name, layer)
    if fixed := [name for name in states if not grows(name)]:
        _store_as_one(op, fixed)
    keys = [value for name, value in inputs_by_name(graph).items() if name.endswith(".key")]
    if not keys:  # every layer is recurrent
        return CacheShape(1, 1, 1)
    refuse(Builder(graph, prefix="genai_guard"), partial(_faults, keys[0]))
    return CacheShape(len(keys), fixed_size(keys[0], 1), fixed_size(keys[0], 3))


def _faults(key: ir.Value, op: Builder) -> Iterator[tuple[str, ir.Value]]:
    """Asked for logits after the end token, genai 0.18 feeds that token in the place of the one before it."""
    inputs = inputs_by_name(op.graph)
    new, total = (op("Shape", inputs[name], start=1) for name in ("input_ids", "attention_mask"))
    is_full = op("Equal", op("Shape", key, start=2, end=3), total)
    is_one = op("Equal", new, op.scalar(1))
    yield "get_logits() was called after generation was done", op("And", is_full, is_one)


def _move_padding_left(op: Builder, ids: ir.Value, positions: ir.Value, mask: ir.Value) -> None:
    """Padding on the right would end up inside the sequences, where windows and recurrences count it."""
    across = op.integers(1)

    def padding_and_columns(of: ir.Value) -> tuple[ir.Value, ir.Value]:
        length = op("Shape", of, start=1)
        columns = op("Range", op.scalar(0), op("Squeeze", length), op.scalar(1))
        return op("Sub", length, op("ReduceSum", of, across)), columns

    with rerouted(ids, positions, mask) as stand_ins:
        padding, columns = padding_and_columns(mask)
        stand_ins[mask] = op("Cast", op("GreaterOrEqual", columns, padding), to=ir.DataType.INT64)
        new = op("Slice", mask, op("Neg", op("Shape", ids, start=1)), op("Shape", mask, start=1), across)
        padding, columns = padding_and_columns(new)
        for value in (ids, positions):
            # A negative index counts from the end, which is where the padding is.
            stand_ins[value] = op("GatherElements", value, op("Sub", columns, padding), axis=1)


def _fits(name: str, inputs: dict[str, ir.Value]) -> bool:
    """genai keeps a key and a value of one shape for each layer."""
    layer, _, kind = name.rpartition(".")
    return kind != "index" and inputs[f"{layer}.key"].shape == inputs[f"{layer}.value"].shape


def _store_as_halves(op: Builder, name: str, layer: int) -> None:
    """The halves of each vector pass for another layer's key and value. Those of an odd width overlap."""
    past, present = _withdraw(op.graph, name)
    heads, width = fixed_size(past, 1), fixed_size(past, 3)
    half = (width + 1) // 2

    def channels(of: ir.Value, start: int, end: int) -> ir.Value:
        return op("Slice", of, op.integers(start), op.integers(end), op.integers(3))

    first, second = (
        _offer(op.graph, f"{layer}.{kind}", channels(present, start, start + half), [heads, None, half])
        for kind, start in (("key", 0), ("value", width - half))
    )
    past.replace_all_uses_with(
        op("Concat", first, channels(second, 1, half) if width % 2 else second, axis=3)
    )


def _store_as_one(op: Builder, names: list[str]) -> None:
    """genai keeps pairs of states of one shape, each in a buffer that is input and output at once.

    So all go in one, which is read whole before any layer runs and written after the last.
    """
    pasts, presents = zip(*(_withdraw(op.graph, name) for name in names), strict=True)
    shapes = [[fixed_size(past, axis) for axis in range(1, len(past.shape or ()))] for past in pasts]
    sizes = [math.prod(shape) for shape in shapes]
    joined = op("Concat", *(op("Reshape", each, op.integers(0, 1, 1, -1)) for each in presents), axis=3)
    whole = _offer(op.graph, "0.recurrent_state", joined, [1, 1, sum(sizes)])
    parts = op.many("Split", [whole, op.integers(*sizes)], len(names), axis=3)
    for past, part, shape in zip(pasts, parts, shapes, strict=True):
        past.replace_all_uses_with(op("Reshape", part, op.integers(0, *shape)))
    batch = op("Shape", whole, end=1)
    nothing = op("ConstantOfShape", op("Concat", batch, op.integers(1, 1), axis=0))
    _offer(op.graph, "0.conv_state", nothing, [1, 1])


def _withdraw(graph: ir.Graph, name: str) -> tuple[ir.Value, ir.Value]:
    past = inputs_by_name(graph)[name]
    present = next(value for value in graph.outputs if value.name == present_name(name))
    graph.inputs.remove(past)
    graph.outputs.remove(present)
    present.shape = None
    return past, present


def _offer(graph: ir.Graph, name: str, present: ir.Value, sizes: list[int | None]) -> ir.Value:
    """Make `present` an output, and return the input that takes it back. A size of None is the length."""

    def shape(length: str) -> ir.Shape:
        return ir.Shape(["batch_size", *(size or length for size in sizes)])

    past = ir.val(PAST_PREFIX + name, ir.DataType.FLOAT, shape("past_sequence_length"))
    present.name, present.dtype = present_name(PAST_PREFIX + name), ir.DataType.FLOAT
    present.shape = shape("present_sequence_length")
    graph.inputs.append(past)
    graph.outputs.append(present)
    return past


def write_files(
    folder: Path, manifest: Manifest, cache: CacheShape, settings: Settings, pad_token: int | None
) -> None:
    # genai loads a library from nowhere but the model's folder.
    shutil.copyfile(library_path(), folder / library_name())
    limit, short_contexts = manifest.max_positions or _UNLIMITED, manifest.short_contexts
    renews_cache = short_contexts == [_PHIMOE_SHORT_CONTEXT]
    # genai takes no token outside the vocabulary, and must have an end token even if the model has none.
    tokens = range(manifest.vocab_size)
    ends = [token for token in manifest.eos_token_ids if token in tokens]
    pad = pad_token if isinstance(pad_token, int) and pad_token in tokens else next(iter(ends), 0)
    config: dict[str, Any] = {
        "model": {
            "type": "phimoe" if renews_cache else "decoder",
            "vocab_size": manifest.vocab_size,
            "context_length": limit,
            "eos_token_id": ends or [pad],
            "pad_token_id": pad,
            "decoder": {
                "filename": MODEL_FILE,
                "num_hidden_layers": cache.layers,
                "num_key_value_heads": cache.heads,
                "head_size": cache.width,
                "session_options": {"custom_ops_library": library_name()},
            },
        },
        "search": {
            "max_length": limit if renews_cache else min([limit, *short_contexts]),
            # A shared buffer is filled for all of max_length at once, and hides a cache that misses a token.
            "past_present_share_buffer": False,
            "do_sample": settings.temperature > 0,
            "temperature": settings.temperature or 1.0,
            "top_k": min(settings.top_k or manifest.vocab_size, manifest.vocab_size),
            "top_p": settings.top_p,
            "repetition_penalty": settings.repetition_penalty,
            "no_repeat_ngram_size": settings.no_repeat_ngram_size,
            "min_length": settings.min_length,
        },
    }
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")

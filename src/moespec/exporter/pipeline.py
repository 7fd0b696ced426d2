"""`export`: load, trace, store, check, publish."""

import os
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from moespec.checkpoint_formats import INTEGER_BLOCKS
from moespec.generation.settings import parse_settings
from moespec.quantizer.integers import DEFAULT_BLOCK_SIZES
from moespec.runtime.folder import (
    DATA_FILE,
    MODEL_FILE,
    README_FILE,
    SETTINGS_FILE,
    Manifest,
    write_manifest,
)
from moespec.runtime.integrity import digest
from moespec.runtime.library import library_name
from moespec.spec.weight_formats import weight_format
from . import fusions, loading, saving, selfcheck
from . import genai as genai_files
from .chatter import noted, quiet
from .errors import ExportError, first_line, lack_of_memory_explained
from .experts import describe, expert_modules
from .general import generalise
from .guards import add_guards
from .lowering import Lowering
from .matrices import Matrix
from .meter import Meter, MeteredFile, Progress, silent
from .parameters import Weighted
from .policy import Quantizer
from .positions import position_limit, short_contexts
from .readme import readme
from .room import Room
from .sinks import with_sinks
from .staging import file_names, has_foreign_readme, staged
from .storage import Lowered, Storage, notes_on
from .tokenizer import find_tokenizer
from .tracing import trace
from .twin import Twin
from .weights import DataFile
from .windows import shortest_window, state_windows

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_BITS = {"int8": 8, "int4": 4}
_ACTIVATIONS = ("int8", "float32")


@dataclass(frozen=True)
class ExportReport:
    folder: Path
    manifest: Manifest
    expert_layers: int
    routers: int
    """How many of those layers route with TopKRouter. The others route with standard operators."""
    error: float
    """The self-check's relative error in the logits, against torch holding the weights as stored."""
    total_error: float
    """The same against the original weights."""
    notes: tuple[str, ...] = ()
    """What was left out, what the libraries warned of, and what the self-check excused."""

    def __str__(self) -> str:
        manifest = self.manifest
        size = sum((self.folder / name).stat().st_size for name in manifest.files)
        lines = [
            f"Exported {manifest.model_type} to {self.folder} ({size / 1e6:,.1f} MB): {self.expert_layers} "
            f"{manifest.experts} expert layers, {self.routers} routed by TopKRouter.",
            f"Self-check against torch (padded prefill, cached decode): relative error {self.error:.1e}",
        ]
        if self.total_error != self.error:
            lines[1] += f" with the weights as stored, {self.total_error:.1e} with the original ones"
        return "\n".join([*lines, *self.notes])


@dataclass(frozen=True)
class _Graphs:
    lowered: Lowered
    in_place_states: list[str]
    genai_cache: genai_files.CacheShape | None


def export(
    model_or_id: PreTrainedModel | str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype | None = None,
    quantize: str | None = None,
    block_size: int | None = None,
    activations: str = "int8",
    fuse: bool = True,
    genai: bool = True,
    tokenizer: Any = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    verbose: bool = True,
) -> ExportReport:
    """Write a causal language model to `out_dir/model.onnx`, and check it against torch.

    A loaded model is left as it was. On any failure, raises `MoespecError` and leaves `out_dir` as it was.

    Args:
        model_or_id: a transformers model, the folder of a saved one, or a model id.
        dtype: float32, bfloat16 or float16, for the stored experts. By default they stay as they are, and
            so does a quantised checkpoint.
        quantize: int8 or int4, for the experts. Every other large matrix is then quantised too.
        block_size: weights of an expert that share a scale. By default 128 in int8, and 64 or 32 in int4.
        activations: int8 lets quantised products round their activations, and float32 does not.
        fuse: use onnxruntime's own attention and rotary operators where they compute the same.
        genai: add what onnxruntime-genai needs, with this platform's library of kernels.
        tokenizer: saved beside the model. By default, the one saved with the model, if any. False for none.
        overwrite: replace an export in `out_dir`.
        trust_remote_code: run Python code that comes with the checkpoint.
        progress: told what is being done, and during a long stage how far it is, at most once a second.
        verbose: print the report.
    """
    folder, tell = Path(out_dir), progress or silent
    stored_as, quantizer = _parse_storage(dtype, quantize, block_size)
    if activations not in _ACTIVATIONS:
        raise ExportError(f"activations must be one of {', '.join(_ACTIVATIONS)}; got {activations!r}")
    source = os.fspath(model_or_id) if isinstance(model_or_id, str | os.PathLike) else None
    if source and folder.is_dir() and Path(source).is_dir() and folder.samefile(source):
        raise ExportError(f"{folder} is the checkpoint itself; export to another folder")

    library = library_name() if genai else None
    notes: list[str] = []

    with staged(folder, overwrite) as stage, torch.no_grad(), lack_of_memory_explained():
        tell("Loading the model")
        room = Room(folder, stored_as, quantizer.bits if quantizer else None)
        with noted(notes):
            weighted, tokenizer = _load(
                model_or_id if source is None else source, tokenizer, trust_remote_code, notes, room, tell
            )
            model = weighted.model
            settings = parse_settings(model.generation_config.to_dict(), "the model's generation_config")
            _write_companions(model, tokenizer, stage, notes)
        if settings.unsupported:
            notes.append(f"`moespec generate` does not apply the model's {', '.join(settings.unsupported)}.")

        experts = _expert_matrices(weighted)
        room.require(room.planned_bytes(experts))
        keeps = weighted.quantized_by is not None and not (stored_as or quantizer)
        storage = Storage(
            stored_as or _own_dtype(experts),
            quantizer,
            activations == "int8",
            keeps,
            stored_as == torch.float32,
        )
        with quiet():
            graphs = _write_graph(weighted, stage, storage, fuse, genai, room, tell)
            notes += notes_on(weighted.quantized_by, storage, graphs.lowered)
            manifest = _describe(weighted, tokenizer, storage, graphs)
            if graphs.genai_cache:
                pad_token = model.generation_config.pad_token_id
                genai_files.write_files(stage, manifest, graphs.genai_cache, settings, pad_token)
            sample = selfcheck.draw_sample(Twin(weighted), graphs.lowered.stored, manifest, tell)
        result = selfcheck.check(stage, manifest, sample, tell)

        if has_foreign_readme(folder):
            notes.append(f"Kept your {README_FILE} in place of ours, which says how to load the kernels.")
        else:
            text = readme(manifest, library, (stage / "tokenizer.json").is_file(), storage.is_exact)
            (stage / README_FILE).write_text(text, "utf-8")
        meter = Meter(
            tell, "Taking digests", sum((stage / name).stat().st_size for name in file_names(stage))
        )
        digests = {name: digest(stage / name, meter.advance) for name in file_names(stage)}
        manifest = replace(manifest, files=list(digests), digests=digests)
        write_manifest(stage, manifest)

    lowered, all_notes = graphs.lowered, (*notes, *result.notes)
    report = ExportReport(
        folder, manifest, lowered.expert_layers, lowered.routers, result.error, result.total_error, all_notes
    )
    if verbose:
        print(report)
    return report


def _parse_storage(
    dtype: str | torch.dtype | None, quantize: str | None, block_size: int | None
) -> tuple[torch.dtype | None, Quantizer | None]:
    name = None if dtype is None else _dtype_name(dtype)
    if name is not None and name not in _DTYPES:
        raise ExportError(f"dtype must be one of {', '.join(_DTYPES)}; got {name!r}")
    if quantize is None:
        if block_size is not None:
            raise ExportError("a block size applies only when quantising")
        return _DTYPES.get(name or ""), None
    if quantize not in _BITS:
        raise ExportError(f"quantize must be one of {', '.join(_BITS)}; got {quantize!r}")
    if name not in (None, "float32"):
        raise ExportError(f"the experts cannot be stored both as {name} and as {quantize}")
    if block_size is not None and block_size not in INTEGER_BLOCKS:
        raise ExportError(
            f"the block size must be one of {', '.join(map(str, INTEGER_BLOCKS))}; got {block_size}"
        )
    bits = _BITS[quantize]
    return None, Quantizer(bits, block_size or DEFAULT_BLOCK_SIZES[bits], bits == 4 and block_size is None)


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _own_dtype(experts: list[Matrix]) -> torch.dtype:
    """The narrowest type that holds them all."""
    dtype, *others = {stack.dtype for stack in experts} or {torch.float32}
    return dtype if dtype in _DTYPES.values() and not others else torch.float32


def _expert_matrices(weighted: Weighted) -> list[Matrix]:
    within = tuple(f"{name}." for name in expert_modules(weighted.model))
    return [each for name, each in weighted.matrices.items() if name.startswith(within) and each.ndim == 3]


def _load(
    model: Any, tokenizer: Any, trust_remote_code: bool, notes: list[str], room: Room, tell: Progress
) -> tuple[Weighted, Any]:
    """The model and its tokenizer. The small files come first, so that a fault in one costs no download."""
    if isinstance(model, str):
        source, outline = model, loading.load_outline(model, trust_remote_code)
    else:
        loading.refuse_unfit(model)
        source, outline = model.name_or_path, None
        loading.read_generation_settings(source, offline=True)
    quantization = None if outline is None else loading.load_quantization(source)
    if quantization and not (room.dtype or room.bits):
        quantization.refuse_unless_kept()
    if tokenizer is None:
        tokenizer = find_tokenizer(source, trust_remote_code, offline=outline is None)
    tokenizer = None if tokenizer is False else tokenizer
    if outline is None:
        return Weighted.of_loaded(model), tokenizer
    before_download = partial(room.require_for_download, _expert_matrices(Weighted.of_loaded(outline)))
    return loading.load_weights(source, outline, quantization, before_download, notes, tell), tokenizer


def _write_companions(model: Any, tokenizer: Any, stage: Path, notes: list[str]) -> None:
    model.config.to_json_file(stage / "config.json")
    model.generation_config.to_json_file(stage / SETTINGS_FILE)
    if tokenizer is None:
        notes.append("The folder has no tokenizer, so it takes token ids but not text.")
        return
    try:
        tokenizer.save_pretrained(stage)
    except Exception as error:  # tokenizers reports a full disk as a bare Exception
        raise ExportError(f"cannot save the tokenizer: {first_line(error)}") from error
    if not (stage / "tokenizer.json").is_file():
        notes.append(f"{type(tokenizer).__name__} has no tokenizer.json, which `moespec generate` needs.")


def _write_graph(
    weighted: Weighted, stage: Path, storage: Storage, fuse: bool, genai: bool, room: Room, tell: Progress
) -> _Graphs:
    model, twin = weighted.model, Twin(weighted)
    with twin.with_weights():
        layers = {name: describe(module) for name, module in expert_modules(twin.model).items()}
    if storage.quantizer and storage.quantizer.bits == 4:
        tell("Looking for the most sensitive experts")
        layers = with_sinks(twin, layers)
    tell("Tracing the model")
    graph, matrices = trace(twin, fuse)
    planned = room.planned_bytes(_expert_matrices(weighted), map(twin.matrix, matrices.values()))
    room.require(planned)
    with MeteredFile(stage / DATA_FILE, Meter(tell, "Writing weights", planned)) as file:
        data = DataFile(file)
        lowered = Lowering(graph, matrices, twin, layers, storage, data).run()
        saving.tidy(graph, data)
    tell("Saving the graph")
    state_windows(graph, model.config)
    in_place_states, genai_cache = fusions.in_place_states(graph.graph), None
    add_guards(graph.graph, position_limit(model), short_contexts(model), shortest_window(model.config))
    if genai:
        graph.graph.sort()
        variant = graph.clone()
        genai_cache = genai_files.adapt(variant.graph)
        saving.save(variant, stage / genai_files.MODEL_FILE)
    generalise(graph.graph)
    saving.save(graph, stage / MODEL_FILE)
    return _Graphs(lowered, in_place_states, genai_cache)


def _describe(weighted: Weighted, tokenizer: Any, storage: Storage, graphs: _Graphs) -> Manifest:
    """All of the manifest but the files."""
    model: Any = weighted.model
    lowered = graphs.lowered
    text_config, short = model.config.get_text_config(), short_contexts(model)
    holders = (model.generation_config, tokenizer, text_config)
    ends: Any = next(
        (each.eos_token_id for each in holders if getattr(each, "eos_token_id", None) is not None), []
    )
    return Manifest(
        model_type=model.config.model_type,
        dtype=" and ".join(sorted(map(_dtype_name, lowered.expert_dtypes))) or None,
        quantize=" and ".join(sorted({weight_format(form).name for form in lowered.expert_formats})) or None,
        block_size=storage.quantizer.block_size if storage.quantizer else lowered.block_size,
        activations="int8" if lowered.rounds_activations else "float32",
        quantized_by=weighted.quantized_by,
        eos_token_ids=[ends] if isinstance(ends, int) else list(ends),
        max_positions=position_limit(model),
        short_context=short if len(short) > 1 else next(iter(short), None),
        vocab_size=text_config.vocab_size,
        in_place_states=graphs.in_place_states,
        versions={name: version(name) for name in ("moespec", "onnxruntime", "torch", "transformers")},
    )

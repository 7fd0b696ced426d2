"""Comparing an exported folder, as stock onnxruntime runs it, with the torch model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from moespec.generation.decoder import Decoder
from moespec.generation.folder import MODEL_FILE, Manifest
from moespec.spec.tensors import Array
from .builder import Builder
from .errors import ExportError, first_line
from .twin import Rounding, Twin

# The steps of a run: a prompt, one token, several tokens, one token. None has the length that was traced.
_STEPS = (11, 1, 3, 1)
_PADDING = (0, 0, 4, 9)

# float32 against float32, but for the order of sums.
_FLOAT_TOLERANCE = 1e-3
# onnxruntime quantises the activations, which costs about 1% a product and changes some routing.
_QUANTISED_TOLERANCE = 0.2


@dataclass(frozen=True)
class Sample:
    """Fresh input, and the logits that torch gives for it in float32, in one pass without a cache."""

    ids: Array
    mask: Array
    original: Array
    stored: Array
    """With the weights rounded as the export stores them."""


@dataclass(frozen=True)
class Check:
    """Relative L2 errors of the logits, in the worst row."""

    error: float
    """Against torch holding the weights as stored, with no activation rounded: what the graph adds."""
    total_error: float
    """Against torch holding the original weights. If quantised, at the median position, not the worst."""


def draw_sample(twin: Twin, roundings: Mapping[str, Rounding], vocabulary: int) -> Sample:
    ids = np.random.default_rng(0).integers(vocabulary, size=(len(_PADDING), sum(_STEPS)))
    mask = (np.arange(sum(_STEPS)) >= np.array(_PADDING)[:, None]).astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": np.maximum(mask.cumsum(1) - 1, 0)}

    def logits(rounded: Mapping[str, Rounding]) -> Array:
        with twin.with_weights(rounded):
            tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
            result: Array = twin.model(**tensors, use_cache=False, return_dict=True).logits.numpy()
        return result

    original = logits({})
    if np.isnan(original[mask == 1]).any():
        raise ExportError("the torch model itself gives NaN logits")
    return Sample(ids, mask, original, logits(roundings) if roundings else original)


def check(folder: Path, manifest: Manifest, sample: Sample) -> Check:
    logits = _run(folder / MODEL_FILE, manifest, sample)
    if manifest.quantize is None:
        error = _judge(_by_row(logits, sample.stored, sample, np.max), _FLOAT_TOLERANCE)
        return Check(error, max(_by_row(logits, sample.original, sample, np.max)))

    # Rounded activations would hide a small fault, so the graph is also run without them.
    _judge(_by_row(logits, sample.stored, sample, np.median), _QUANTISED_TOLERANCE)
    model, path = ir.load(folder / MODEL_FILE), folder / "unrounded.onnx"
    _leave_activations_unrounded(model)
    ir.save(model, path)
    unrounded = _run(path, manifest, sample, optimise=False)
    path.unlink()
    error = _judge(_by_row(unrounded, sample.stored, sample, np.max), _FLOAT_TOLERANCE)
    return Check(error, max(_by_row(logits, sample.original, sample, np.median)))


def _leave_activations_unrounded(model: ir.Model) -> None:
    """Make onnxruntime's quantised products compute in float32, with the same weights."""
    op = Builder(model.graph, prefix="unrounded")
    for node in list(model.graph):
        if node.op_type == "MatMulNBits":
            del node.attributes["accuracy_level"]
        elif node.op_type == "MatMulIntegerToFloat":
            (rounding,), (rescaling,) = node.predecessors(), node.successors()
            (scaling,), (_, codes, _, scales, _) = rounding.predecessors(), node.inputs
            product = op("MatMul", scaling.inputs[0], op("DequantizeLinear", codes, scales, axis=1))
            rescaling.outputs[0].replace_all_uses_with(product)
    model.graph.sort()
    RemoveUnusedNodesPass()(model)


def _by_row(got: Array, expected: Array, sample: Sample, summarise: Callable[[Array], Any]) -> list[float]:
    rows = zip(_relative_errors(got, expected), sample.mask, strict=True)
    return [float(summarise(errors[real == 1])) for errors, real in rows]


def _judge(errors: list[float], tolerance: float) -> float:
    """The worst error. There are two rows of each kind, because a near tie in a router can spoil one."""
    full = [error for error, padding in zip(errors, _PADDING, strict=True) if not padding]
    padded = [error for error, padding in zip(errors, _PADDING, strict=True) if padding]
    if not (min(full) <= tolerance and min(padded) <= tolerance):
        raise ExportError(
            f"the exported graph disagrees with the torch model: relative error {max(errors):.1e} "
            f"in the logits, where {tolerance:g} is allowed"
        )
    return max(errors)


def _run(path: Path, manifest: Manifest, sample: Sample, optimise: bool = True) -> Array:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    if not optimise:
        # onnxruntime would put a quantised product back.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if manifest.quantize is None:
        # Weights then stay mapped, where packing would copy them.
        options.add_session_config_entry("session.disable_prepacking", "1")
    cuts = np.cumsum(_STEPS)[:-1]
    steps = zip(np.split(sample.ids, cuts, axis=1), np.split(sample.mask, cuts, axis=1), strict=True)
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        decoder = Decoder(session, manifest.in_place_states, batch=len(sample.ids))
        return np.concatenate([decoder.step(ids, mask, keep=0) for ids, mask in steps], axis=1)
    except Exception as error:  # onnxruntime's errors have no common base
        raise ExportError(f"the exported graph does not run: {first_line(error)}") from error


def _relative_errors(got: Array, expected: Array) -> Array:
    """For each position. Some models rule out unused tokens with a logit of -inf or thereabouts."""
    ruled_out = (expected < -1e30) & (got < -1e30)
    got, expected = (np.where(ruled_out, 0, x).astype(np.float64) for x in (got, expected))
    errors: Array = np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1).clip(
        min=1e-30
    )
    return np.nan_to_num(errors, nan=np.inf)

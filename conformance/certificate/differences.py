"""Outputs as their difference from the reference, which every reader can compute.

The reader's reference need not be the writer's to the last bit, as BLAS libraries sum in different orders.
So what is stored is not a distance, but each element's own lowest bits: as many as it takes to single it
out among the numbers near any accurate reference. docs/certificates.md has the format.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from moespec.conformance.problem import Problem
from moespec.conformance.tensorfile import TensorFileError
from moespec.spec.reference import reference
from moespec.spec.tensors import BFLOAT16, Array, Tensors, round_to

# Their references only move data, so every machine gets the same bits.
_MOVING = ("Dispatch", "GateDispatchPartial", "RandomRouting")
# Their references compute in float64 and choose nothing, so that a last bit cannot change a whole row.
_SMOOTH = (
    "Combine",
    "RaggedMatMul",
    "Experts",
    "QuantizedExperts",
    "AlltoAllAllGatherBatchMatMul",
    "BatchMatMulReduceScatterAlltoAll",
)
# How far two such references may differ, over the largest element: 2^17 roundings of float64.
_DOUBT = 2.0**-36
# Beyond this, computing the reference would cost more than the bytes that it saves.
_MAX_OUTPUT_BYTES = 64 << 20


def differences(problem: Problem, kind: str, outputs: list[Tensors]) -> list[Tensors] | None:
    """Each rank's `NAME/widths` and `NAME/bits`, or None if the outputs are to be stored whole.

    An output that is the reference's own on every machine has neither.
    """
    settled = problem.exact or problem.op in _MOVING
    # The precision cases cancel on purpose, which leaves float64 less accurate than _DOUBT says.
    smooth = problem.op in _SMOOTH and kind != "precision"
    size = sum(array.nbytes for rank in outputs for array in rank.values())
    if not (settled or smooth) or problem.is_large or size > _MAX_OUTPUT_BYTES:
        return None
    goldens = _goldens(problem)
    if _signature(goldens) != _signature(outputs):
        return None
    found: list[Tensors] = [{} for _ in outputs]
    for stored, got, golden in zip(found, outputs, goldens, strict=True):
        for name, base in golden.items():
            if not settled or got[name].tobytes() != base.tobytes():
                keys = _keys(got[name])
                widths = stored[f"{name}/widths"] = _widths(keys, base, settled)
                planes = [(keys[at] >> bit & 1).astype(np.uint8) for bit, at in _planes(widths)]
                stored[f"{name}/bits"] = np.packbits(np.concatenate([np.zeros(0, np.uint8), *planes]))
    return found


def restore(problem: Problem, stored: list[Tensors]) -> list[Tensors]:
    """The outputs that `differences` was given. No ``stored`` ranks at all mean that nothing differs."""
    goldens = _goldens(problem)
    if stored and len(stored) != len(goldens):
        raise TensorFileError(f"it has {len(stored)} ranks, not {len(goldens)}")
    for golden, own in zip(goldens, map(dict, stored), strict=False):
        for name in golden:
            if f"{name}/widths" in own and f"{name}/bits" in own:
                golden[name] = _nearest(golden[name], own.pop(f"{name}/widths"), own.pop(f"{name}/bits"))
        if own:
            raise TensorFileError("it has a tensor that belongs to no output")
    return goldens


def _goldens(problem: Problem) -> list[Tensors]:
    """With +0 for -0 and NaN, whose bits may depend on the machine."""
    goldens = reference(problem.op, problem.inputs, problem.attrs)
    for rank in goldens:
        for name, array in rank.items():
            if _is_float(array.dtype):
                magnitudes = _words(array) & ~_sign(array.dtype)
                odd = (magnitudes == 0) | (magnitudes > _words(np.array(np.inf, array.dtype)))
                rank[name] = (_words(array) * ~odd).view(array.dtype).reshape(array.shape)
    return goldens


def _widths(keys: Array, base: Array, settled: bool) -> Array:
    """For each element, how many of its key's lowest bits tell it from all others as near to a base."""
    reach = _distance(keys, _keys(base))
    if not settled:
        values = base.astype(np.float64)
        doubt = _DOUBT * np.abs(values).max(initial=0)
        low, high = (_keys(round_to(values + each, base.dtype)) for each in (-doubt, doubt))
        # One more, since a base is itself rounded, and the reader's may be rounded the other way.
        reach = np.maximum(_distance(keys, low), _distance(keys, high)) + 1
    widths = np.where(reach > 0, np.frexp(reach)[1] + 1, 0)
    return np.minimum(widths, 8 * base.itemsize).astype(np.uint8)


def _nearest(base: Array, widths: Array, packed: Array) -> Array:
    """The elements nearest to ``base`` whose keys end in the given bits."""
    centre, most = _keys(base), 8 * base.itemsize
    if widths.dtype != np.uint8 or widths.shape != centre.shape or widths.max(initial=0) > most:
        raise TensorFileError("its widths do not fit the output")
    if packed.dtype != np.uint8 or packed.shape != ((int(widths.sum()) + 7) // 8,):
        raise TensorFileError("its bits do not fit its widths")
    bits, endings = np.unpackbits(packed), np.zeros_like(centre)
    for bit, at in _planes(widths):
        endings[at] |= bits[: len(at)].astype(centre.dtype) << bit
        bits = bits[len(at) :]
    # The difference modulo 2^width, as a signed number. All of this arithmetic wraps round.
    half = np.array([0, *(1 << bit for bit in range(most))], centre.dtype)[widths]
    keys = np.where(widths > 0, centre + ((endings - centre + half) & (2 * half - 1)) - half, centre)
    if _is_float(base.dtype):
        keys = np.where(keys & _sign(base.dtype), keys ^ _sign(base.dtype), ~keys)
    return keys.view(base.dtype).reshape(base.shape)


def _planes(widths: Array) -> Iterator[tuple[int, Array]]:
    """Each bit from the lowest, with the elements that store it."""
    at = np.flatnonzero(widths)
    for bit in range(int(widths.max(initial=0))):
        at = at[widths[at] > bit]
        yield bit, at


def _keys(array: Array) -> Array:
    """The elements as unsigned integers, in which neighbouring floats are neighbours."""
    words, sign = _words(array), _sign(array.dtype)
    return np.where(words & sign, ~words, words | sign) if _is_float(array.dtype) else words


def _distance(a: Array, b: Array) -> Array:
    return np.asarray(np.maximum(a, b) - np.minimum(a, b), np.float64)


def _words(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")


def _sign(dtype: np.dtype[Any]) -> Array:
    return np.array(1 << 8 * dtype.itemsize - 1, f"u{dtype.itemsize}")


def _is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def _signature(ranks: list[Tensors]) -> list[dict[str, object]]:
    return [{name: (array.dtype, array.shape) for name, array in rank.items()} for rank in ranks]

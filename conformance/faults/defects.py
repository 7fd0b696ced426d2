"""Ways of going wrong that many kernels have in common."""

from typing import Any

import numpy as np
import numpy.typing as npt

from moespec.conformance.stepwise import Kernel
from moespec.spec.tensors import Array, Tensors, dtype_of
from .fault import Change, PlantedCrash, Step, after, around, both, instead


def rounded(values: Array, dtype: npt.DTypeLike) -> Array:
    return values.astype(dtype_of(dtype)).astype(values.dtype)


def truncated(values: Array, dtype: np.dtype[Any]) -> Array:
    """Rounded toward zero."""
    nearest = values.astype(dtype)
    too_far = np.abs(nearest.astype(values.dtype)) > np.abs(values)
    return np.asarray(nearest.view(f"i{dtype.itemsize}") - too_far).view(dtype).astype(values.dtype)


def replaced(values: Array, place: Any, value: Any) -> Array:
    """A copy with ``value`` at ``place``."""
    values = values.copy()
    values[place] = value
    return values


def first_of_repeats(ids: Array) -> Array:
    """-1 for each slot whose expert the token has named before."""
    earlier = np.tril(ids[:, :, np.newaxis] == ids[:, np.newaxis, :], -1)
    return np.where(earlier.any(axis=2), -1, ids)


def highest_of_ties(kernel: Kernel, keys: Array, count: int) -> Array:
    return np.asarray(keys.shape[-1] - 1 - Kernel.best(kernel, keys[..., ::-1], count))


def unshifted_softmax(kernel: Kernel, logits: Array) -> Array:
    return np.asarray(np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True))


def crash(*_: object) -> None:
    raise PlantedCrash


def narrow_accumulator(dtype: str | None = None, block: int = 32) -> Change:
    """The running sum of a dot product is rounded after each block, by default to the storage type."""

    def dot(kernel: Kernel, correct: Step, rows: Array, matrix: Array) -> Array:
        total = np.zeros((len(rows), len(matrix)), rows.dtype)
        for start in range(0, rows.shape[1], block):
            part = correct(rows[:, start : start + block], matrix[:, start : start + block])
            total = rounded(total + part, dtype or kernel.dtype)
        return total

    return around("dot", dot)


def lost_tail(tile: int) -> Change:
    """A dot product longer than a tile stops at its last whole one."""

    def dot(kernel: Kernel, correct: Step, rows: Array, matrix: Array) -> Any:
        end = rows.shape[1] // tile * tile or None
        return correct(rows[:, :end], matrix[:, :end])

    return around("dot", dot)


def swapped_activation(asked: str, given: str) -> Change:
    return around(
        "activate", lambda k, correct, z, name, *rest: correct(z, given if name == asked else name, *rest)
    )


def stale_input(name: str) -> Change:
    """An input is packed once for each shape and kept, as if it could never change."""

    def run(kernel: Kernel, correct: Step) -> Any:
        for number, rank in enumerate(kernel.ranks):
            rank[name] = kernel.memory.setdefault((number, rank[name].shape, rank[name].dtype), rank[name])
        return correct()

    return around("run_ranks", run)


def stale_attribute(name: str) -> Change:
    """Compiled kernels are cached under a key that has the signature and every attribute but this one."""

    def run(kernel: Kernel, correct: Step) -> Any:
        signature = [(key, array.dtype.name, array.shape) for key, array in kernel.inputs.items()]
        others = sorted(item for item in kernel.attrs.items() if item[0] != name)
        kernel.attrs = kernel.memory.setdefault(repr((signature, others)), kernel.attrs)
        return correct()

    return around("run_ranks", run)


def staged_in_float16(name: str) -> Change:
    """An input passes through float16 on its way to the kernel."""
    return reading(name, lambda k, array: rounded(k.load(array), "float16").astype(array.dtype))


def reading(name: str, read: Step) -> Change:
    """``read(kernel, array)`` takes the place of an input on every rank."""

    def run(kernel: Kernel, correct: Step) -> Any:
        for rank in kernel.ranks:
            rank[name] = read(kernel, rank[name])
        return correct()

    return around("run_ranks", run)


def spoiled_input(name: str, spoil: Step) -> Change:
    """The outputs are right, and an input has served as scratch space."""

    def overwrite(kernel: Kernel, outputs: list[Tensors]) -> list[Tensors]:
        for rank in kernel.ranks:
            rank[name][...] = spoil(kernel, rank[name])
        return outputs

    return after("run_ranks", overwrite)


def _reused(kernel: Kernel, shape: tuple[int, ...]) -> Any:
    return kernel.memory.setdefault(shape, Kernel.buffer(kernel, shape))


# Clean the first time that a shape is seen, and never cleared afterwards.
DIRTY_BUFFER = instead("buffer", _reused)
TRUNCATING_STORE = around("store", lambda k, correct, values: correct(truncated(values, k.dtype)))
TRUNCATING_CASTS = both(TRUNCATING_STORE, instead("intermediate", lambda k, x, site: truncated(x, k.dtype)))

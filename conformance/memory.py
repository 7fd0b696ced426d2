"""Where an input lies when a backend gets it: between poisoned margins, and perhaps with strided rows."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from moespec.spec.tensors import Array

Layout: TypeAlias = Literal["dense", "extreme", "strided", "harmless"]
"""`extreme` is dense with a second poison. `harmless` has zeros for margins, as fresh memory does."""

MARGIN_BYTES = 4096
# What torch's CUDA allocator gives. The margin is a multiple of it, so that it holds on a device too.
ALIGNMENT = 512
# Vector loads and TMA need this of a row's stride.
_ROW_ALIGNMENT = 16
# Neighbouring inputs get different strides, so that one's cannot serve for the other.
_STRIDES = 4


class Memory(NamedTuple):
    """An input with its margins. ``offset`` and ``strides`` count elements of ``flat``."""

    flat: Array
    offset: int
    strides: tuple[int, ...]


class _Block(np.ndarray[Any, np.dtype[np.uint8]]):
    """The bytes behind one input. Those in ``span`` are the input and its margins."""

    span: slice


def memory_of(array: Array) -> Memory:
    """What an adapter copies to its device so that the margins and the strides arrive there too.

    An array that is not an input as the suite gave it comes back contiguous, without margins.
    """
    if not isinstance(block := array.base, _Block):
        return Memory(np.ravel(array), 0, dense_strides(array.shape))
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Memory(np.asarray(block)[block.span].view(array.dtype), MARGIN_BYTES // array.itemsize, strides)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def with_room(shape: Sequence[int], dtype: np.dtype[Any], padded: Sequence[int] | None = None) -> Array:
    """As `np.empty`, with room for margins. With ``padded`` it is a corner of an array of that shape."""
    padded = shape if padded is None else padded
    size = math.prod(padded) * dtype.itemsize + 2 * MARGIN_BYTES
    block = _Block(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    block.span = slice(start, start + size)
    strides = [stride * dtype.itemsize for stride in dense_strides(padded)]
    return np.ndarray(shape, dtype, block, start + MARGIN_BYTES, strides)


def laid_out(array: Array, layout: Layout, position: int) -> Array:
    """The ``position``-th input as the backend gets it. One that was made `with_room` is not copied."""
    poison = _poison(array, layout)
    if layout == "strided" and array.ndim > 1 and array.size:
        placed = with_room(array.shape, array.dtype, _padded(array, position))
        memory_of(placed).flat[:] = poison
    else:
        placed = array if isinstance(array.base, _Block) else with_room(array.shape, array.dtype)
        flat, offset, _ = memory_of(placed)
        flat[:offset] = flat[-offset:] = poison
    if placed is not array:
        placed[...] = array
    return placed


def checksums(array: Array) -> dict[str, object]:
    """Of an input that was `laid_out`, by what a change means. Large inputs leave no room for a copy."""
    flat = memory_of(array).flat.view(np.uint8)
    return {
        "modified": (array.dtype, array.shape, zlib.crc32(flat[MARGIN_BYTES:-MARGIN_BYTES].data)),
        "wrote before the start of": zlib.crc32(flat[:MARGIN_BYTES].data),
        "wrote past the end of": zlib.crc32(flat[-MARGIN_BYTES:].data),
    }


def _padded(array: Array, position: int) -> tuple[int, ...]:
    """Every axis but the first is longer, so that no stride follows from the shape or from another stride."""
    step = _ROW_ALIGNMENT // array.itemsize
    row = (array.shape[-1] // step + 1 + position % _STRIDES) * step
    return (len(array), *(size + 1 for size in array.shape[1:-1]), row)


def _poison(array: Array, layout: Layout) -> float:
    """No one value harms every kernel: a maximum skips NaN, and a range check skips an id out of range."""
    extreme = layout == "extreme"
    if layout == "harmless":
        return 0
    if array.dtype.kind == "b":
        return not extreme
    if array.dtype.kind not in "iu":
        return math.inf if extreme else math.nan
    limits = np.iinfo(array.dtype)
    if array.itemsize == 1:
        return limits.min if extreme else limits.max
    # An id, index or count that the input itself holds is valid, and so is acted on.
    return limits.max // 2 if extreme else int(array.max(initial=0))

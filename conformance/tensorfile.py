"""Named tensors as bytes, in the safetensors layout: a length, a JSON header, then raw data.

Tensors leave a worker and rest in a certificate in this form. Reading it runs no code.
"""

import io
import json
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from moespec.errors import MoespecError
from moespec.spec.tensors import Array, Tensors, dtype_of

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_NAMES = {code: name for name, code in _CODES.items()}
MAX_HEADER_BYTES = 1 << 20
# As in NumPy. Multiplying a million sizes would take minutes.
MAX_AXES = 64

Allocator: TypeAlias = Callable[[Sequence[int], np.dtype[Any]], Array]


class TensorFileError(MoespecError):
    """The bytes are not tensors."""


def can_encode(array: Array) -> bool:
    return array.dtype.name in _CODES and array.dtype.isnative


def raw_bytes(array: Array) -> Array:
    """The array's elements in C order, as uint8. It is a view where it can be."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def encode(ranks: Sequence[Tensors]) -> Iterator[bytes | memoryview]:
    """The pieces of a file that holds each rank's tensors under the keys `RANK/NAME`."""
    arrays = {
        f"{rank}/{name}": array for rank, tensors in enumerate(ranks) for name, array in tensors.items()
    }
    header: dict[str, Any] = {"__metadata__": {"ranks": str(len(ranks))}}
    offset = 0
    for key, array in arrays.items():
        span = [offset, offset + array.nbytes]
        header[key] = {"dtype": _CODES[array.dtype.name], "shape": array.shape, "data_offsets": span}
        offset += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for array in arrays.values():
        yield raw_bytes(array).data


def decode(data: bytes) -> list[Tensors]:
    """Each rank's tensors."""
    return read(io.BytesIO(data).readinto, len(data))


def read(fill: Callable[[memoryview], object], size: int, empty: Allocator = np.empty) -> list[Tensors]:
    """Read ``size`` bytes of a stream straight into new arrays. ``fill`` takes the next bytes."""
    fill(memoryview(length := bytearray(min(size, 8))))
    start = 8 + int.from_bytes(length, "little")
    if start > min(size, MAX_HEADER_BYTES):
        raise TensorFileError("its header is cut short or too long")
    fill(memoryview(text := bytearray(start - 8)))
    try:
        header = json.loads(text)
        ranks: list[Tensors] = [{} for _ in range(min(int(header.pop("__metadata__")["ranks"]), start))]
        end = 0
        for key, entry in header.items():
            rank, name = key.split("/", 1)
            dtype, shape = dtype_of(_NAMES[entry["dtype"]]), entry["shape"]
            if len(shape) > MAX_AXES:
                raise ValueError(f"{key} has {len(shape):,} axes")
            begin, end = end, end + math.prod(map(operator.index, shape)) * dtype.itemsize
            if entry["data_offsets"] != [begin, end] or not begin <= end <= size - start:
                raise ValueError(f"the offsets of {key} do not fit its shape or the file")
            array = ranks[int(rank)][name] = empty(shape, dtype)
            fill(raw_bytes(array).data)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise TensorFileError(f"its header is damaged ({error})") from None
    if start + end != size:
        raise TensorFileError("it has bytes after the last tensor")
    return ranks

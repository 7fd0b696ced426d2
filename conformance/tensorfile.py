"""Named tensors as bytes, in the safetensors layout: a length, a JSON header, then raw data.

Tensors leave a worker and rest in a certificate in this form. Reading it runs no code.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..spec.errors import MoespecError
from ..spec.tensors import Array, Tensors, dtype_of

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: dtype_of(name) for name, code in _CODES.items()}
MAX_HEADER_BYTES = 1 << 20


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


def decode(data: bytes | bytearray) -> list[Tensors]:
    """Each rank's tensors, as views of `data`."""
    start = 8 + int.from_bytes(data[:8], "little")
    if start > min(len(data), MAX_HEADER_BYTES):
        raise TensorFileError("its header is cut short or too long")
    try:
        header = json.loads(data[8:start])
        count = int(header.pop("__metadata__")["ranks"])
        ranks: list[Tensors] = [{} for _ in range(min(count, start))]
        end = 0
        for key, entry in header.items():
            rank, name = key.split("/", 1)
            dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
            begin, end = end, end + math.prod(map(int, shape)) * dtype.itemsize
            if entry["data_offsets"] != [begin, end] or end < begin:
                raise ValueError(f"the offsets of {key} do not fit its shape")
            array = np.frombuffer(data, dtype, (end - begin) // dtype.itemsize, start + begin)
            ranks[int(rank)][name] = array.reshape(shape)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise TensorFileError(f"its header is damaged ({error})") from None
    if start + end != len(data):
        raise TensorFileError("it has bytes after the last tensor")
    return ranks

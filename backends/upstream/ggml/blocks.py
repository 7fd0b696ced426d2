"""The standard's codes and scales as ggml's blocks. Only bytes move, so every weight keeps its value."""

from typing import NamedTuple

import numpy as np

from moespec.conformance import Array, Attrs
from .library import TYPES

PLAIN_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int32": "i32"}
# By weight_type, bits and block_size.
_BLOCK_TYPES = {
    ("int", 8, 32): "q8_0",
    ("int", 4, 32): "q4_0",
    ("e2m1", 4, 32): "mxfp4",
    ("e2m1", 4, 16): "nvfp4",
}


class Stored(NamedTuple):
    """A tensor as ggml holds it. The shape is in NumPy's order, and counts elements."""

    type: str
    shape: tuple[int, ...]
    data: Array


def plain(array: Array) -> Stored:
    return Stored(PLAIN_TYPES[array.dtype.name], array.shape, np.ascontiguousarray(array))


def in_blocks(codes: Array, scales: Array, attrs: Attrs) -> Stored:
    """A block holds its scales, and then its codes. NVFP4 has four scales in a block, and the others one."""
    name = _BLOCK_TYPES[attrs["weight_type"], attrs["bits"], attrs["block_size"]]
    *rows, width = codes.shape
    width = width * 8 // attrs["bits"]
    if attrs["bits"] == 8:
        codes = codes ^ 0x80  # ggml's are signed
    else:
        # Of the codes that share a scale, the first half lie in the low bits and the rest in the high ones.
        halves = np.stack([codes & 15, codes >> 4], axis=-1).reshape(-1, 2, attrs["block_size"] // 2)
        codes = halves[:, 0] | halves[:, 1] << 4
    parts = np.ascontiguousarray(scales).view(np.uint8), codes
    blocks = [part.reshape(*rows, width // TYPES[name].block, -1) for part in parts]
    return Stored(name, (*rows, width), np.concatenate(blocks, axis=-1))

"""The types of codes as tables of their levels, and the schemes of activations that use them."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from moespec.spec.tensors import Array


@dataclass(frozen=True, eq=False)
class CodeType:
    name: str
    bits: int
    levels: Array
    """The float32 level of each code."""
    largest: float

    def nearest(self, quotients: Array, ties: str = "even") -> Array:
        """For a float type. A tie goes to the "even" code, "away" from zero or toward "zero"."""
        # An even place is a float64 that its first 16 bits describe, and an odd one all between two such.
        bits = quotients.astype(np.float64).view(np.uint64)
        places = (bits >> 48) * 2 + (bits << 16 > 0)
        return np.asarray(_nearest_by_place(self, ties).take(places.view(np.int64)), quotients.dtype)


@cache
def _nearest_by_place(kind: CodeType, ties: str) -> Array:
    """Every tie has so few bits that it is an even place."""
    quotients = (np.arange(2**17, dtype=np.uint64) << 47).view(np.float64)
    # The code after the largest is NaN, and takes what is too large to round down.
    ladder = kind.levels[: 2 ** (kind.bits - 1)].astype(np.float64)
    ladder = ladder[ladder <= kind.largest]
    ladder = np.append(ladder, 2 * ladder[-1] - ladder[-2])
    middles, sizes = (ladder[1:] + ladder[:-1]) / 2, np.abs(quotients)
    below, above = np.searchsorted(middles, sizes, "left"), np.searchsorted(middles, sizes, "right")
    codes = {"zero": below, "away": above, "even": np.where(below & 1, above, below)}[ties]
    ladder[-1] = np.nan
    return np.asarray(np.copysign(ladder[codes], quotients), np.float32)


def _signed(magnitudes: list[float]) -> Array:
    return np.array([*magnitudes, *(-each for each in magnitudes)], np.float32)


_E4M3 = [(8 * (code > 7) + code % 8) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)]
E4M3 = CodeType("e4m3", 8, _signed([*_E4M3, np.nan]), 448)
E2M1 = CodeType("e2m1", 4, _signed([0.0, 0.5, 1, 1.5, 2, 3, 4, 6]), 6)
INT8 = CodeType("int8", 8, np.arange(-128, 128, dtype=np.float32), 127)


@dataclass(frozen=True)
class Scheme:
    codes: CodeType
    block: int
    """0 for a whole row."""
    rule: Literal["one", "peak", "up", "mx", "e4m3"]
    """How a block's scale follows from its peak. "mx" leaves the kernel a choice."""


SCHEMES = {
    "fp8_static": Scheme(E4M3, 0, "one"),
    "fp8_token": Scheme(E4M3, 0, "peak"),
    "fp8_block": Scheme(E4M3, 128, "peak"),
    "fp8_block_pow2": Scheme(E4M3, 128, "up"),
    "mxfp8": Scheme(E4M3, 32, "mx"),
    "mxfp4": Scheme(E2M1, 32, "mx"),
    "nvfp4": Scheme(E2M1, 16, "e4m3"),
    "int8_token": Scheme(INT8, 0, "peak"),
}


def unpacked(packed: Array, bits: int) -> Array:
    """One code an element, from [rows, bytes]."""
    if bits == 8:
        return packed
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), 2 * packed.shape[1])

"""Codes and scales to float32 and back, and arithmetic that keeps a NaN.

Only Hopper's kernels meet Triton's float8, which sm_80 lacks. Elsewhere E4M3 is decoded from its bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# NaN cannot be such a constant: Triton compares each with its earlier value, and would find it changed.
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def nan_unless_finite(values: tl.tensor) -> tl.tensor:
    """Ahead of a step that would make an infinity finite."""
    return values * 0.0 + values


@triton.jit
def at_most(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(values, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def at_least(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.maximum(values, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _from_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def levels(codes: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Bytes as float32 levels, twice as many if codes have 4 bits. Integers get the middle zero point."""
    if ELEMENT == "int4" or ELEMENT == "e2m1":
        codes = tl.interleave(codes & 15, codes >> 4)
    if codes.dtype.is_fp8():
        values = codes.to(tl.float32)
    elif ELEMENT == "e4m3":
        # In float16's fields a code keeps its value, subnormal or not, but for the exponent's bias.
        bits = codes.to(tl.int32)
        values = _from_half((bits & 0x80) << 8 | (bits & 0x7F) << 7) * 256.0
        values = tl.where(tl.abs(values) > 448.0, float("nan"), values)
    elif ELEMENT == "e2m1":
        bits = codes.to(tl.int32)
        values = _from_half((bits & 8) << 12 | (bits & 7) << 9) * 16384.0
    else:
        # Under the exponent of 2^23 a code's bits are its value, which spares the slow conversion unit.
        shifted = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        values = shifted - (8388616.0 if ELEMENT == "int4" else 8388736.0)
    return values


def loadable(scales: Tensor | None) -> Tensor | None:
    """E4M3 scales reach a kernel as int8, which sm_80 can load and which tells them from E8M0."""
    return scales.view(torch.int8) if scales is not None and scales.dtype == torch.float8_e4m3fn else scales


@triton.jit
def scale_values(stored: tl.tensor) -> tl.tensor:
    """`loadable` scales in float32."""
    if stored.dtype == tl.int8:
        values = levels(stored, "e4m3")
    elif stored.dtype == tl.uint8:
        # The byte is float32's exponent. At both its ends the mantissa's top bit gives 2^-127 and NaN.
        byte = stored.to(tl.int32)
        values = (byte << 23 | tl.where((byte == 0) | (byte == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def calibrated_scale(scales: tl.tensor, count: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """The expert's own or the one that all share. It is NaN if it lies outside 2^-63 to 2^63."""
    scale = tl.load(scales + tl.where(count == 1, 0, expert))
    return tl.where((scale >= 2.0**-63) & (scale <= 2.0**63), scale, float("nan"))


@triton.jit
def nearest(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """The nearest levels of e4m3 or e2m1, with ties to even. Values out of range saturate."""
    TOP: tl.constexpr = 448.0 if ELEMENT == "e4m3" else 6.0
    LEAST_NORMAL: tl.constexpr = 2.0**-6 if ELEMENT == "e4m3" else 1.0
    LOST_BITS: tl.constexpr = 20 if ELEMENT == "e4m3" else 22
    size = at_most(tl.abs(values), TOP)
    # Beside this power of two, float32's spacing is that of the levels, so the addition does the rounding.
    exponent = tl.maximum(size, LEAST_NORMAL).to(tl.int32, bitcast=True) & 0x7F800000
    large = (exponent + (LOST_BITS << 23)).to(tl.float32, bitcast=True)
    size = size + large - large
    return tl.where(values < 0, -size, size)

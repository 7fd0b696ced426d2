"""Reading codes and scales, and rounding to the levels of a code: spec/quantization.md.

Codes are looked up in tables. ONNX cannot read bytes as another type before opset 26, and onnxruntime
has no Cast for FP4.
"""

import math
from dataclasses import dataclass

import numpy as np

from .builder import FLOAT, INT32, Builder, Value


@dataclass(frozen=True)
class Minifloat:
    bits: int
    mantissa_bits: int
    smallest_normal: float
    top: float

    def levels(self) -> list[float]:
        """By code."""
        steps = 2**self.mantissa_bits
        sizes = [
            (mantissa / steps if exponent == 0 else (1 + mantissa / steps) * 2 ** (exponent - 1))
            * self.smallest_normal
            for exponent in range(2 ** (self.bits - 1) // steps)
            for mantissa in range(steps)
        ]
        return [sign * size if size <= self.top else math.nan for sign in (1, -1) for size in sizes]


E4M3 = Minifloat(bits=8, mantissa_bits=3, smallest_normal=2.0**-6, top=448.0)
E2M1 = Minifloat(bits=4, mantissa_bits=1, smallest_normal=1.0, top=6.0)
MINIFLOATS = {"e4m3": E4M3, "e2m1": E2M1}
_E8M0 = [2.0 ** (byte - 127) for byte in range(255)] + [math.nan]


def _look_up(g: Builder, table: list[float], indices: Value) -> Value:
    # GatherElements is several times as fast as Gather, which copies each element as a block.
    found = g.GatherElements(g.Constant(value_floats=table), indices.flat())
    return g.Reshape(found, g.Shape(indices), allowzero=1)


def levels_of(g: Builder, codes: Value, element: Minifloat) -> list[Value]:
    """The float32 level of each byte, or those of its low and of its high half."""
    levels, indices = element.levels(), codes.to(INT32)
    tables = [
        [levels[(byte >> shift) % len(levels)] for byte in range(256)] for shift in range(0, 8, element.bits)
    ]
    return [_look_up(g, table, indices) for table in tables]


def interleaved(g: Builder, matrices: list[Value]) -> Value:
    """With a column of each in turn."""
    return g.Flatten(g.Concat(*(matrix.column() for matrix in matrices), axis=2))


def scale_values(g: Builder, scales: Value, may_be_e8m0: bool) -> Value:
    """In float32."""
    wide = scales.to(FLOAT)
    if not may_be_e8m0:
        return wide
    is_e8m0 = scales.is_uint8()
    return g.Where(is_e8m0, _look_up(g, _E8M0, g.Where(is_e8m0, wide, 0.0).to(INT32)), wide)


def nearest(g: Builder, values: Value, element: Minifloat) -> Value:
    """The nearest levels to float64 values. Finite values saturate, and the others give NaN."""
    clipped = g.Max(g.Min(values, np.float64(element.top)), np.float64(-element.top))
    # Veltkamp's split keeps a number's leading bits, rounded to the nearest and a tie to even.
    spread = clipped * np.float64(2 ** (52 - element.mantissa_bits) + 1)
    normal = spread - (spread - clipped)
    step = np.float64(element.smallest_normal / 2**element.mantissa_bits)
    subnormal = g.Round(clipped / step) * step
    return g.Where(g.Abs(clipped) < np.float64(element.smallest_normal), subnormal, normal) + values.taint()


def peak(g: Builder, values: Value) -> Value:
    """The largest magnitude along the last axis, which stays."""
    # ReduceMax changed its signature in opset 18, and TopK did not.
    return g.node("TopK", 2, g.Abs(values), [1])[0]


def padded_to_blocks(g: Builder, matrix: Value, block: int, *filler: np.generic) -> Value:
    """With more columns, of zeros by default, up to a multiple of ``block``."""
    return g.Pad(matrix, g.Concat([0, 0, 0], g.Mod(g.Neg(matrix.size(1)), block), axis=0), *filler)

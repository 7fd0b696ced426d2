"""The schemes that quantise activations: spec/quantization.md. Powers of two follow the rule *up*."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .builder import DOUBLE, FLOAT, Builder, Value
from .elements import (
    E2M1,
    E4M3,
    Minifloat,
    interleaved,
    levels_of,
    nearest,
    padded_to_blocks,
    peak,
    scale_values,
)


def _power_of_two(g: Builder, scales: Value) -> Value:
    # The margin is above the logarithm's error, and below the gap between a power of two and any other scale.
    exponents = g.Ceil(g.Log(scales) / np.float64(math.log(2)) - np.float64(1e-10))
    return g.Pow(np.float64(2), g.Min(g.Max(exponents, np.float64(-127)), np.float64(127)))


@dataclass(frozen=True)
class Scheme:
    element: Minifloat | None
    """None for int8."""
    block: int
    """0 for a whole row."""
    rule: Callable[[Builder, Value], Value] | None
    """To a block's scale, from the one that would put its peak on the largest level. None for no scale."""

    def coarsened(self, g: Builder, rows: Value, calibrated: Value | None) -> Value:
        """What float32 rows stand for once they are quantised. In float64 no quotient overflows."""
        assert self.element is not None, "only rows that arrive as codes are int8"
        unit = np.float64(1) if calibrated is None else calibrated.to(DOUBLE)
        blocks = self._in_blocks(g, rows).to(DOUBLE) / unit
        if self.rule is None:
            coarse = nearest(g, blocks, self.element)
        else:
            scales = self.rule(g, peak(g, blocks) / np.float64(self.element.top))
            divisors = g.Where(scales < np.float64(1e-300), np.float64(1), scales)
            coarse = nearest(g, blocks / divisors, self.element) * scales
        return _in_rows(g, (coarse * unit).to(FLOAT), rows)

    def decoded(self, g: Builder, codes: Value, scales: Value | None, calibrated: Value | None) -> Value:
        """The float32 rows that codes stand for."""
        if self.element is None:
            rows = codes.to(FLOAT) - 128.0
        else:
            rows = interleaved(g, levels_of(g, codes, self.element))
        if scales is not None:
            factors = scale_values(g, scales, may_be_e8m0=self.rule is _power_of_two).column()
            rows = _in_rows(g, self._in_blocks(g, rows) * factors, rows)
        return rows if calibrated is None else rows * calibrated

    def _in_blocks(self, g: Builder, rows: Value) -> Value:
        if not self.block:
            return g.Unsqueeze(rows, [1])
        return g.Reshape(padded_to_blocks(g, rows, self.block), [0, -1, self.block])


def _in_rows(g: Builder, blocks: Value, like: Value) -> Value:
    return g.Slice(g.Flatten(blocks), [0], like.size(1), [1])


SCHEMES = {
    "fp8_static": Scheme(E4M3, 0, None),
    "fp8_token": Scheme(E4M3, 0, lambda g, scales: scales),
    "fp8_block": Scheme(E4M3, 128, lambda g, scales: scales),
    "fp8_block_pow2": Scheme(E4M3, 128, _power_of_two),
    "mxfp8": Scheme(E4M3, 32, _power_of_two),
    "mxfp4": Scheme(E2M1, 32, _power_of_two),
    "nvfp4": Scheme(E2M1, 16, lambda g, scales: nearest(g, scales, E4M3)),
    "int8_token": Scheme(None, 0, lambda g, scales: scales),
}


def calibrated_scale(g: Builder, scales: Value | None, expert: Value) -> Value | None:
    """The expert's own, or the one that all share."""
    return None if scales is None else scales[g.Mod(expert, scales.size(0))]

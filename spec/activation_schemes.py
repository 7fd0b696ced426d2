"""The schemes that quantise activations, from ``schemas/activation_schemes.json``: spec/quantization.md.

No kernel uses this module, so each of them checks it.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from . import elements
from .registry import SCHEMAS
from .tensors import Array

# A kernel may take a block's peak to be anything from the true one up to this.
PEAK_FLOOR = 2.0**-9


def _power_of_two(exponents: Array) -> Array:
    return np.asarray(np.ldexp(1.0, np.clip(exponents, -127, 127)))


def _up(peak: Array, top: float) -> Array:
    fraction, exponent = np.frexp(np.maximum(peak / top, 2.0**-127))
    return _power_of_two(exponent - (fraction == 0.5))


def _floor(peak: Array, top: float, carry_from: float = 2) -> Array:
    fraction, exponent = np.frexp(np.maximum(peak, 2.0**-127))
    return _power_of_two(exponent + (2 * fraction >= carry_from) - np.frexp(top)[1])


# From a block's peak, in units of the calibrated scale, and the largest level to the block's scale.
RULES: dict[str, Callable[[Array, float], Array]] = {
    "one": lambda peak, top: np.ones_like(peak),
    "peak": lambda peak, top: peak / top,
    "up": _up,
    "floor": _floor,
    "nearest": lambda peak, top: _floor(peak, top, carry_from=1.75),
    "e4m3": lambda peak, top: elements.nearest(peak / top, "float8_e4m3fn"),
}


@dataclass(frozen=True)
class ActivationScheme:
    """value = level x block scale x calibrated scale."""

    name: str
    element: str
    block: int
    """0 for a whole row. The last block of a row may be smaller."""
    rules: Sequence[str]
    """The legal ways to a block's scale, the golden one first."""
    scale: str | None
    """The dtype of the block scales of rows that arrive as codes, which have none if this is None."""
    calibrated: bool

    def quantize(self, rows: Array, calibrated: float = 1.0, rule: str | None = None) -> tuple[Array, Array]:
        """Float64 rows as levels [..., width] and block scales [..., blocks]."""
        blocks = elements.in_blocks(rows, self.block)
        peaks = np.abs(blocks).max(axis=-1, keepdims=True) / calibrated
        scales = RULES[rule or self.rules[0]](peaks, elements.top(self.element))
        quotients = np.divide(blocks, scales * calibrated, out=np.zeros_like(blocks), where=scales != 0)
        return elements.in_rows(elements.nearest(quotients, self.element), rows.shape[-1]), scales[..., 0]

    def values(self, levels: Array, scales: Array, calibrated: float = 1.0) -> Array:
        """The float64 rows that levels and block scales stand for."""
        factors = scales.astype(np.float64)[..., np.newaxis] * calibrated
        return elements.in_rows(elements.in_blocks(levels, self.block) * factors, levels.shape[-1])

    def coarsened(self, rows: Array, calibrated: float = 1.0, rule: str | None = None) -> Array:
        """What float64 rows stand for once they are quantised."""
        return self.values(*self.quantize(rows, calibrated, rule), calibrated)

    def decoded(self, codes: Array, stored: Array | None, calibrated: float = 1.0) -> Array:
        """What rows stand for that arrive as codes, with these stored block scales."""
        scales = np.ones(1) if stored is None else elements.scale_values(stored)
        return self.values(elements.decode(codes, self.element), scales, calibrated)


SCHEMES = {
    row["name"]: ActivationScheme(**row)
    for row in json.loads((SCHEMAS / "activation_schemes.json").read_bytes())
}
"""By the value of the attribute ``activation_scheme``. "none" has no entry."""


def calibrated_scale(scales: Array | None, expert: int) -> float:
    """The expert's own or the one that all share, and 1 in a scheme that has none."""
    return 1.0 if scales is None else float(scales[expert % len(scales)])

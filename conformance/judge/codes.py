"""Rows under an activation scheme: which codes are legal, and how likely a code is to flip."""

import math
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

from moespec.spec import elements
from moespec.spec.activation_schemes import PEAK_FLOOR, RULES, ActivationScheme
from moespec.spec.tensors import Array
from .estimate import Estimate, quotient
from .float_types import FLOAT32, is_power_of_two
from .functions import DIVISION_RELATIVE, normal_cdf
from .ways import Way

SLACK = 3 * DIVISION_RELATIVE
"""Of a peak or a quotient: two divisions, and the products with the calibrated scale."""
_TIE = 2.0**-45


class Coded(Estimate):
    """Quantised rows. Their values repeat by design, so they were tested for degeneracy beforehand."""


@dataclass(frozen=True)
class Remainders:
    """What quantising takes from each value, and how much of it a conforming kernel regains, on average."""

    taken: Array
    regained: Array
    levels: Array


class Codes:
    """``calibrated`` has a scale for each row. Arrays here are magnitudes, as [rows, blocks, block]."""

    def __init__(self, rows: Estimate, scheme: ActivationScheme, calibrated: Array, way: Way) -> None:
        self._rows, self._scheme, self._ties = rows, scheme, way.ties
        self._rule, self._top = scheme.rules[way.rule], elements.top(scheme.element)
        self._calibrated = calibrated[:, np.newaxis, np.newaxis]
        self._size = self._blocks(np.abs(rows.value))
        self._peak = self._size.max(axis=2, keepdims=True)
        self._scale = self._scale_for(self._peak)

    def simulated(self, lean: int, *, computed: bool) -> Array:
        """The values in a kernel that takes every liberty away from zero (1), toward it (-1) or none.

        ``computed`` rows have ties only once they are rounded, which no way accounts for.
        """
        peak = self._peak if lean >= 0 or self._scheme.calibrated else np.maximum(self._peak, PEAK_FLOOR)
        scale = self._scale_for(peak * (1 + lean * DIVISION_RELATIVE))
        fixed = self._divides_exactly(scale) & (not (computed and lean))
        nudge = np.where(fixed, self._ties * _TIE, lean * 2 * DIVISION_RELATIVE)
        return self._signed(self._levels(self._size, scale, nudge) * scale)

    def golden(self) -> Estimate:
        size = self._nearest(self._scale) * self._scale
        low, high = self._legal_range()
        bound = np.maximum(high - size, np.where(self._error > self._size, size + high, size - low))
        of_scale = self._scale_variance(size)
        variance = np.minimum(self._flip_variance(self._scale) + self._variance + of_scale, bound**2)
        # A block's elements share the error of its scale.
        of_block, total = np.minimum(of_scale, variance).sum(axis=2), variance.sum(axis=(1, 2))
        overlap = quotient(np.sqrt(np.vecdot(of_block, of_block)), total)[:, np.newaxis]
        bound, variance = self._in_rows(bound), self._in_rows(variance)
        shared = np.minimum(self._rows.shared + overlap * variance, variance)
        exact = self._in_rows(np.broadcast_to(self._divides_exactly(self._scale), size.shape))
        return scaled(Estimate(self._signed(size), bound + 0 * self._rows.bound, variance, shared), exact)

    def remainders(self) -> Remainders:
        """A saturated value counts for nothing, since it always loses the same way."""
        levels = self._nearest(self._scale)
        taken = self._size - levels * self._scale
        below, above = _gaps(levels, self._scheme.element)
        gap = np.where(taken > 0, above, below) * self._scale
        flips = normal_cdf(-quotient(gap / 2 - np.abs(taken), np.sqrt(self._spread(self._scale))))
        rescales = sum(normal_cdf(-distance) for _, distance in self._rivals) + self._is_floored
        regained = np.minimum(flips * gap + rescales * np.abs(taken), np.abs(taken))
        kept = (levels < self._top) | (taken < 0)
        return Remainders(self._signed(taken * kept), self._in_rows(regained), self._in_rows(levels))

    def _legal_range(self) -> tuple[Array, Array]:
        least, most = self._extremes
        small, large = self._scale_range
        # Under any scale up to the largest, the nearest level is within half a step, unless it saturates.
        low = np.clip(least - self._half_step(least, large), 0, self._top * small) * (1 - SLACK)
        high = (most + self._half_step(most, large)) * (1 + 2 * SLACK)
        if self._rule == "peak":
            lowest, highest = self._between(small, large)
            return np.maximum(low, lowest), np.minimum(high, highest)
        lowest, highest = self._between(small, small)
        if (small == large).all():
            return lowest, highest
        others, adjacent = self._between(large, large), self._neighbours(small)[1] >= large * (1 - SLACK)
        return (
            np.where(adjacent, np.minimum(lowest, others[0]), low),
            np.where(adjacent, np.maximum(highest, others[1]), high),
        )

    def _between(self, small: Array, large: Array) -> tuple[Array, Array]:
        """The least and the most that a value can become under the scales in this range."""
        (least, most), exact = self._extremes, self._divides_exactly(small) & (self._error == 0)
        down, up = (np.where(exact, self._ties * _TIE, each) for each in (-SLACK, SLACK))
        return self._levels(least, large, down) * small, self._levels(most, small, up) * large

    def _flip_variance(self, scale: Array) -> Array:
        """A code moves a step only if the value errs by the distance to a midpoint, which gives a secant."""
        levels, spread = self._nearest(scale), self._spread(scale)
        offset = self._size - levels * scale
        below, above = (gap * scale for gap in _gaps(levels, self._scheme.element))
        down = below**2 * np.minimum(quotient(spread, (below / 2 + offset) ** 2), 1)
        up = above**2 * np.minimum(quotient(spread, (above / 2 - offset) ** 2), 1)
        return np.asarray(np.maximum(down, up * (levels < self._top)))

    def _scale_variance(self, size: Array) -> Array:
        """What another legal scale would do to the golden values."""
        variance = self._relative_variance * size**2
        for rival, distance in self._rivals:
            change = (self._nearest(rival) * rival - size) ** 2 + self._flip_variance(rival)
            variance = variance + change / np.maximum(distance, 1) ** 2
        if self._is_floored.any():
            raised = self._scale_for(np.maximum(self._peak, PEAK_FLOOR))
            change = np.abs(size - self._size) + self._half_step(self._size, raised)
            variance = np.where(self._is_floored, (change + np.sqrt(self._variance)) ** 2, variance)
        return np.asarray(variance)

    def _spread(self, scale: Array) -> Array:
        """The variance of each value against the levels of this scale."""
        slack = np.where(self._divides_exactly(scale), 0, SLACK**2)
        return np.asarray(self._variance + self._size**2 * (self._relative_variance + slack))

    @cached_property
    def _rivals(self) -> list[tuple[Array, Array]]:
        """The next scale on each side, and by how many standard deviations the peak must err to give it."""
        small, large = self._scale_range
        if self._rule == "peak" or (small == large).all():
            return []
        rivals = []
        for rival, legal in zip(
            self._neighbours(self._scale), (small < self._scale, large > self._scale), strict=True
        ):
            if self._rule == "e4m3":
                edge = self._top * (rival + self._scale) / 2
            else:
                binade = 2.0 ** math.frexp(self._top)[1]
                ratio = {"up": self._top, "floor": binade, "nearest": 0.875 * binade}[self._rule]
                edge = ratio * np.minimum(rival, self._scale)
            distance = quotient(np.abs(self._peak - edge), np.sqrt(self._peak_variance))
            rivals.append((rival, np.where(legal, distance, np.inf)))
        return rivals

    def _neighbours(self, scale: Array) -> tuple[Array, Array]:
        if self._rule != "e4m3":
            return scale / 2, scale * 2
        level = elements.nearest(scale / self._calibrated, "float8_e4m3fn")
        below, above = _gaps(level, "float8_e4m3fn")
        return np.maximum(level - below, 0) * self._calibrated, (level + above) * self._calibrated

    @cached_property
    def _scale_range(self) -> tuple[Array, Array]:
        least, most = (each.max(axis=2, keepdims=True) for each in self._extremes)
        most = most if self._scheme.calibrated else np.maximum(most, PEAK_FLOOR)
        return self._scale_for(least * (1 - SLACK)), self._scale_for(most * (1 + SLACK))

    @cached_property
    def _is_floored(self) -> Array:
        return np.asarray((self._peak < PEAK_FLOOR) & (not self._scheme.calibrated))

    @cached_property
    def _peak_variance(self) -> Array:
        return np.asarray(self._variance.max(axis=2, keepdims=True) + (SLACK * self._peak) ** 2)

    @cached_property
    def _relative_variance(self) -> Array:
        """Of a scale that follows the peak without steps."""
        return np.minimum(quotient(self._peak_variance, self._peak**2), 1) * (self._rule == "peak")

    @cached_property
    def _extremes(self) -> tuple[Array, Array]:
        return np.maximum(self._size - self._error, 0), self._size + self._error

    @cached_property
    def _error(self) -> Array:
        return self._blocks(self._rows.fields()[1])

    @cached_property
    def _variance(self) -> Array:
        return self._blocks(self._rows.fields()[2])

    def _half_step(self, size: Array, scale: Array) -> Array:
        """No more than the value itself, as 0 is a level."""
        info = ml_dtypes.finfo(self._scheme.element)
        step = np.maximum(size, float(info.smallest_normal) * scale) * 2.0**-info.nmant
        return np.asarray(np.minimum(step / 2, size))

    def _scale_for(self, peak: Array) -> Array:
        return np.asarray(RULES[self._rule](peak / self._calibrated, self._top) * self._calibrated)

    def _divides_exactly(self, scale: Array) -> Array:
        return np.asarray(is_power_of_two(scale) & (self._rule != "peak"))

    def _nearest(self, scale: Array) -> Array:
        return self._levels(self._size, scale, self._divides_exactly(scale) * self._ties * _TIE)

    def _levels(self, size: Array, scale: Array, nudge: Array) -> Array:
        return elements.nearest(quotient(size, scale) * (1 + nudge), self._scheme.element)

    def _blocks(self, rows: Array) -> Array:
        return elements.in_blocks(rows, self._scheme.block)

    def _in_rows(self, blocks: Array) -> Array:
        return elements.in_rows(blocks, self._rows.value.shape[1])

    def _signed(self, sizes: Array) -> Array:
        """An infinity would saturate, and its token look specified."""
        return np.asarray(self._in_rows(sizes) * np.sign(self._rows.value) + 0 * self._rows.value)


def scaled(rows: Estimate, exact: Array) -> Estimate:
    """After levels are multiplied by their two scales in float32, which is ``exact`` for a power of two."""
    reach = rows.reach
    error = 2 * FLOAT32.unit * reach * ~exact + np.where(reach < FLOAT32.tiny, reach, 0)
    return rows.widened(error, error**2).within(FLOAT32, reach)


def _gaps(levels: Array, element: str) -> tuple[Array, Array]:
    """From each level that is not negative to the next one below, and above."""
    return elements.spacing(levels * (1 - _TIE), element), elements.spacing(levels, element)

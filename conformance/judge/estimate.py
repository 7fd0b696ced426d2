"""A float64 result together with what a conforming kernel's rounding can do to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from moespec.spec.tensors import Array
from .float_types import FLOAT32, FloatType

_NO_ERROR = np.broadcast_to(0.0, ())


def _none() -> Array:
    return _NO_ERROR


@dataclass(frozen=True)
class Estimate:
    """Rows are tokens or slots. The error fields broadcast against ``value``; a scalar 0 means exact.

    NaN in ``value`` or ``bound`` leaves the token unspecified. NaN in ``variance`` only takes it out of
    the statistical tests.
    """

    value: Array
    bound: Array = field(default_factory=_none)
    """No conforming kernel is further than this from ``value``."""
    variance: Array = field(default_factory=_none)
    """The mean squared error of a kernel that takes every permitted rounding, from above."""
    shared: Array = field(default_factory=_none)
    """The part of ``variance`` that an element has in common with a typical other one of its row."""

    @property
    def is_exact(self) -> bool:
        return self.bound.ndim == 0 and not self.bound

    @property
    def reach(self) -> Array:
        """The largest magnitude that a kernel can hold here."""
        magnitude: Array = np.abs(self.value) if self.is_exact else np.abs(self.value) + self.bound
        return magnitude

    def fields(self) -> list[Array]:
        shape, parts = self.value.shape, (self.value, self.bound, self.variance, self.shared)
        return [part if part.shape == shape else np.broadcast_to(part, shape) for part in parts]

    def arranged(self, move: Callable[[Array], Array]) -> "Estimate":
        """The same elements, selected or reshaped."""
        if self.is_exact:
            return Estimate(move(self.value))
        return Estimate(*map(move, self.fields()))

    def __getitem__(self, index: Any) -> "Estimate":
        return self.arranged(lambda array: array[index])

    def plus(self, other: "Estimate") -> "Estimate":
        """The sum, computed in float32 or wider."""
        return Estimate(
            self.value + other.value,
            self.bound + other.bound,
            self.variance + other.variance,
            self.shared + other.shared,
        ).in_float32()

    def times(self, other: "Estimate") -> "Estimate":
        """The product, computed in float32 or wider."""
        if self.is_exact and other.is_exact:
            return Estimate(self.value * other.value).in_float32()
        mine, theirs = self.value**2, other.value**2 + other.variance
        return Estimate(
            self.value * other.value,
            self.bound * other.reach + np.abs(self.value) * other.bound,
            self.variance * theirs + mine * other.variance,
            self.shared * theirs + mine * other.shared,
        ).in_float32()

    def through(self, function: Callable[[Array], Array], turning_point: float | None = None) -> "Estimate":
        """The image under a function that is monotonic on each side of its turning point."""
        value = function(self.value)
        low, high = self.value - self.bound, self.value + self.bound
        bound = np.maximum(np.abs(function(low) - value), np.abs(function(high) - value))
        if turning_point is not None:
            to_extreme = np.abs(function(np.array(turning_point)) - value)
            bound = np.maximum(bound, to_extreme * ((low < turning_point) & (turning_point < high)))
        gain = quotient(bound, self.bound) ** 2
        return Estimate(value, bound, self.variance * gain, self.shared * gain)

    def widened(self, bound: Array, variance: Array) -> "Estimate":
        """With a further error, independent of the others."""
        return Estimate(self.value, self.bound + bound, self.variance + variance, self.shared)

    def in_float32(self) -> "Estimate":
        """After one float32 operation, which may round, flush or overflow."""
        reach = self.reach
        error = FLOAT32.unit * reach + np.minimum(reach, FLOAT32.tiny)
        return self.widened(error, error**2).within(FLOAT32, reach)

    def surely_in(self, number_format: FloatType) -> "Estimate":
        """The number when it is known to be rounded: mostly one value, and now and then either of two."""
        value = number_format.nearest(self.value)
        highest = number_format.nearest_up(self.value + self.bound)
        lowest = -number_format.nearest_up(self.bound - self.value)
        may_flush = np.abs(self.value) - self.bound < number_format.tiny
        bound = np.maximum(np.maximum(highest - value, value - lowest), np.abs(value) * may_flush)
        return Estimate(value, bound, bound**2).within(number_format, self.reach)

    def within(self, number_format: FloatType, reach: Array) -> "Estimate":
        """Unspecified wherever ``reach`` overflows the format."""
        overflows = reach > number_format.largest
        return replace(self, value=np.where(overflows, np.nan, self.value)) if overflows.any() else self


def stacked(parts: Sequence[Estimate]) -> Estimate:
    """Join along axis 0."""
    if len(parts) == 1:
        return parts[0]
    if all(part.is_exact for part in parts):
        return Estimate(np.concatenate([part.value for part in parts]))
    return Estimate(*map(np.concatenate, zip(*(part.fields() for part in parts), strict=True)))


def side_by_side(parts: Sequence[Estimate]) -> Estimate:
    """Join along axis 1."""
    return Estimate(
        *(np.concatenate(same, axis=1) for same in zip(*(p.fields() for p in parts), strict=True))
    )


def quotient(numerator: Array, denominator: Array) -> Array:
    """Division in which 0 / 0 is 0."""
    result: Array = numerator / np.maximum(denominator, 1e-300)
    return result


def repetition(values: Array, number_format: FloatType) -> tuple[Array, Array]:
    """Equal values have equal rounding errors.

    For each row: whether it has too few distinct values for its errors to be taken as independent, and about
    what share of the pairs of its elements are equal.
    """
    bits = np.sort(np.abs(values).astype(np.float32).view(np.int32), axis=1)
    count = np.count_nonzero(bits, axis=1)
    distinct, once_rounded = (
        np.count_nonzero(each[:, 1:] != each[:, :-1], axis=1) + (each[:, 0] > 0)
        for each in (bits, bits >> (FLOAT32.digits - number_format.digits))
    )
    crowded = (count > 0) & (4 * once_rounded <= np.minimum(count, 64))
    return crowded, quotient(count - distinct, distinct * (count - 1.0))

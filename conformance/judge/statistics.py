"""Tests of whether errors inside their hard bounds are also as small as rounding leaves them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moespec.spec.tensors import Array
from .estimate import Estimate, quotient

FALSE_ALARM_RATE = 1e-8
"""For each test of each output, over all its tokens or columns together."""
FEW_DEGREES = 16
"""With fewer degrees of freedom than this, the variance test sees little that the hard bound does not."""
SCALE_FLOOR = 2.0**-15
"""A common relative error this small is within the allowances of the functions."""

EXPONENT = -math.log(FALSE_ALARM_RATE)
_WITNESS_DEVIATIONS, _WITNESS_FACTOR, _BIAS_FACTOR = 8.0, 2.0, 1.5

RULES = {
    "variance": "the mean of squared error over permitted variance is more than rounding explains",
    "token variance": "for this token, the mean of squared error over permitted variance is too large",
    "column variance": "in column {}, the mean of squared error over permitted variance is too large",
    "outlier": "an element of this token is off by more standard deviations than rounding explains",
    "scale up": "the output as a whole is too large by this share: is a factor wrong?",
    "scale down": "the output as a whole is too small by this share: a wrong factor, or casts that truncate?",
}
BY_TOKEN = ("token variance", "outlier")
"""The rules that have a figure for each token."""


@dataclass(frozen=True)
class Statistic:
    """One figure, or one for each token or column, and the limit that independent errors keep to."""

    observed: Array
    limit: Array

    @property
    def is_exceeded(self) -> bool:
        return not (self.observed <= self.limit).all()


class Tally:
    """Sums over one output's errors, a block of tokens at a time."""

    def __init__(self, tokens: int, width: int) -> None:
        self._counts, self._squares, self._peaks, self._overlaps = np.zeros((4, tokens))
        self._signals, self._projections, self._fingerprints = np.zeros((3, tokens))
        self._column_counts, self._column_squares = np.zeros((2, width))

    def add(self, tokens: slice, golden: Estimate, got: Array) -> None:
        """``golden`` has variance 0 wherever an element is not to be tested."""
        tested = golden.variance > 0
        precision = np.where(tested, 1 / golden.variance, 0.0)
        error = np.where(tested, got - golden.value, 0.0)
        squares = error * error * precision
        self._counts[tokens] = tested.sum(axis=1)
        self._squares[tokens] = squares.sum(axis=1)
        self._peaks[tokens] = squares.max(axis=1)
        self._overlaps[tokens] = (golden.shared * precision).sum(axis=1)
        precision *= golden.value
        self._signals[tokens] = (golden.value * precision).sum(axis=1)
        self._projections[tokens] = (error * precision).sum(axis=1)
        self._fingerprints[tokens] = np.abs(golden.value).sum(axis=1)
        self._column_counts += tested.sum(axis=0)
        self._column_squares += squares.sum(axis=0)

    @property
    def degrees_of_freedom(self) -> float:
        spread = (self._counts * self._redundancy()).sum() * self.repeats()
        return float(quotient(self._counts.sum() ** 2, spread))

    @property
    def worst_token(self) -> int:
        return int(quotient(self._squares, self._counts).argmax())

    def statistics(self) -> dict[str, Statistic]:
        """By the names in ``RULES``. Call it only if ``degrees_of_freedom`` is above zero."""
        counts, redundancy, repeats = self._counts, self._redundancy(), self.repeats()
        elements, signal = counts.sum(), self._signals.sum()
        scale = quotient(self._projections.sum(), signal)
        scale_deviation = quotient(np.sqrt((self._signals * redundancy).sum() * repeats), signal)
        scale_limit = math.sqrt(2 * EXPONENT) * scale_deviation + SCALE_FLOOR
        columns = self._column_counts
        return {
            "variance": Statistic(self._squares.sum() / elements, mean_square_limit(self.degrees_of_freedom)),
            "token variance": Statistic(
                quotient(self._squares, counts), mean_square_limit(counts / redundancy, len(counts))
            ),
            "column variance": Statistic(
                quotient(self._column_squares, columns), mean_square_limit(columns / repeats, len(columns))
            ),
            "outlier": Statistic(np.sqrt(self._peaks), np.sqrt(2 * (EXPONENT + np.log(2 * elements)))),
            "scale up": Statistic(scale, scale_limit),
            "scale down": Statistic(-scale, scale_limit),
        }

    def repeats(self) -> float:
        """How often a typical token occurs. Equal tokens have equal errors."""
        _, occurrences = np.unique(
            self._fingerprints[self._counts > 0].astype(np.float32), return_counts=True
        )
        return max(1.0, float(quotient((occurrences**2).sum(), occurrences.sum())))

    def _redundancy(self) -> Array:
        """For each token, how many of its elements tell as much as one independent element would."""
        overlap = np.minimum(quotient(self._overlaps, self._counts), 1)
        redundancy: Array = 1 + np.maximum(self._counts - 1, 0) * overlap**2
        return redundancy


def mean_square_limit(degrees: Array | float, tests: int = 1) -> Array:
    """The Chernoff limit on a chi-squared variable over its degrees of freedom, for a family of tests."""
    target = 2 * (EXPONENT + math.log(tests)) / np.maximum(degrees, 1)
    limit: Array = 1 + np.sqrt(2 * target) + target
    for _ in range(4):  # Newton's method on x - 1 - ln x = target, which stays above the root.
        limit = limit - (limit - 1 - np.log(limit) - target) / (1 - 1 / limit)
    return limit


def share_of(pattern: Array, errors: Array, redundancy: float = 1) -> tuple[float, float]:
    """How much of a pattern the errors hold, and how much chance can give if their signs are unrelated."""
    size, products = (pattern**2).sum(), errors * pattern
    return products.sum() / size, np.sqrt(2 * EXPONENT * redundancy * (products**2).sum()) / size


def shared_by_tokens(pattern: Array, errors: Array) -> float:
    """The factor by which tokens that err alike raise the variance of a pattern's share.

    It pairs each column of the pattern with the other columns of the errors, where a true share adds little.
    """
    products = pattern * errors
    all_pairs = np.einsum("tn,tm,un,um->", pattern, errors, pattern, errors, optimize=True)
    together = all_pairs - (products.sum(axis=0) ** 2).sum()
    apart = np.vecdot(pattern, pattern) @ np.vecdot(errors, errors) - (products**2).sum()
    return float(quotient(together, apart))


def without_factor(errors: Array, values: Array) -> Array:
    """Each row's errors, less the part that a common factor on its values explains."""
    factor = quotient(np.vecdot(errors, values), np.vecdot(values, values))
    return np.asarray(errors - factor[:, None] * values)


def spread_among(observed: Sequence[Array]) -> Array:
    """A limit well above what the varied witnesses show, for this token or column and for any other."""
    figures = np.nan_to_num(observed)
    own = np.abs(figures.mean(axis=0)) + _WITNESS_DEVIATIONS * figures.std(axis=0)
    return np.asarray(np.maximum(own, _WITNESS_FACTOR * np.abs(figures).max()))


def bias_among(observed: Sequence[Array]) -> Array:
    """What permitted bias adds to a statistic, from the extreme witnesses in threes.

    A kernel's roundings may happen to cancel its bias, so the larger effect counts, with them or without.
    """
    figures = np.nan_to_num(observed).reshape(-1, 3, *np.shape(observed[0]))
    effects = np.maximum(figures[:, 1:] - figures[:, :1], 0)
    added: Array = _BIAS_FACTOR * effects.max(axis=0).sum(axis=0)
    return added

"""Generous limits from three witnesses on a sample, which spare a failing large call all the others."""

from collections import defaultdict

import numpy as np

from moespec.spec.tensors import Array
from .arithmetic import Arithmetic
from .estimate import Estimate, quotient
from .evidence import Evidence
from .float_types import FLOAT32, FloatType
from .statistics import BY_TOKEN, Statistic, Tally, bias_among, spread_among
from .witnesses import Witness

ORDINARY_DEGREES, ODD_DATA_MARGIN = 64, 2
"""With fewer degrees of freedom, one witness says little about another kernel, and needs a margin."""
SCALE_MARGIN = 4
"""Its common factor is only one figure, and so always needs a margin."""
HIGHEST_POWER = 3
"""A result grows at most as this power of a factor on z or on the limit: 2 for the gate, and 1 for up."""


def scouted_limits(
    statistics: dict[str, Statistic], sample: Evidence, output: FloatType, tokens: int, *, has_dots: bool
) -> dict[str, Array]:
    """For a call of so many ``tokens``. The rules on single tokens get no limit outside the sample."""
    unbiased, seen = _Measuring(sample.arithmetic), []
    for kernel in (unbiased, Witness(sample.arithmetic, lean=1), _Sagging(sample.arithmetic, lean=-1)):
        # In float32, and without tf32 or int8, the unbiased one has no error to speak of.
        idle = has_dots and kernel.storage == FLOAT32 and not (kernel.tf32 or kernel.lean)
        result = sample.golden.value if idle else sample.result_of(kernel)
        tally = Tally(tokens, sample.got.shape[1])
        tally.add(sample.tokens, sample.golden, kernel.output(result, output))
        seen.append(tally.statistics())
    odd = tally.degrees_of_freedom < ORDINARY_DEGREES or any(each.is_exceeded for each in seen[0].values())
    elsewhere = np.full(tokens, np.inf)
    elsewhere[sample.tokens] = 0
    limits = {}
    for rule, statistic in statistics.items():
        figures = [each[rule].observed for each in seen]
        # An error that all tokens share can be too small to show in the sample, yet show in the whole call.
        plain, of_sample = statistic.limit, seen[0][rule].limit
        start = np.maximum(plain, of_sample)
        if "scale" in rule:
            start = np.max([SCALE_MARGIN * plain, 2 * of_sample, plain + HIGHEST_POWER * unbiased.factors])
        limit = np.maximum(start, spread_among(figures[:1])) + bias_among(figures)
        limits[rule] = limit * (ODD_DATA_MARGIN if odd else 1) + (elsewhere if rule in BY_TOKEN else 0)
    return limits


class _Measuring(Witness):
    """Notes each rounding's common factor. These may cancel here, but not in a kernel that skips some."""

    def __init__(self, like: Arithmetic) -> None:
        super().__init__(like)
        self.notes: dict[str, Array] = defaultdict(lambda: np.zeros(2))

    @property
    def factors(self) -> float:
        """The sum of their magnitudes."""
        return sum(abs(float(quotient(*sums))) for sums in self.notes.values())

    def _nearest(self, values: Array, site: str, target: FloatType, *, ties_away: bool = False) -> Array:
        rounded = super()._nearest(values, site, target, ties_away=ties_away)
        squares = np.ravel(np.vecdot(values, values))
        changes = np.ravel(np.vecdot(rounded, values)) - squares
        finite = np.isfinite(changes)
        self.notes[site] += changes[finite].sum(), squares[finite].sum()
        return rounded


class _Sagging(Witness):
    """Its products' ties go toward zero. Where a kernel leaves a factor unrounded, they are no ties."""

    def round(self, number: Estimate, site: str, target: FloatType | None = None) -> Estimate:
        lowered = Estimate(number.value * (1 - 2.0**-52)) if site in ("h", "gain", "term") else number
        return super().round(lowered, site, target)

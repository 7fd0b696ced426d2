"""The tokens on which the statistical tests have no grip, and whether their results look wrong."""

import numpy as np

from moespec.spec.tensors import Array
from .estimate import Estimate
from .evidence import Evidence
from .float_types import FLOAT16, FloatType
from .statistics import FEW_DEGREES
from .witnesses import Wary, doubting_witnesses

LEAST_DOUBTED, WITNESS_MARGIN, NEGLIGIBLE = 2.0**-6, 8, 2.0**-4


class Census:
    def __init__(self, tokens: int) -> None:
        self.unspecified, self.degenerate = np.zeros((2, tokens), bool)
        self._signals, self._noises, self._errors = np.zeros((3, tokens))

    def add(self, tokens: slice, golden: Estimate, got: Array) -> None:
        self.unspecified[tokens] = free = np.isinf(golden.bound[:, 0])
        self._noises[tokens] = noise = golden.variance.sum(axis=1)
        self.degenerate[tokens] = golden.bound.any(axis=1) & ~free & (noise == 0)
        self._signals[tokens], self._errors[tokens] = _energy(golden.value), _energy(got - golden.value)

    def notes(self, output: str, degrees_of_freedom: float) -> list[str]:
        if not (count := len(self._signals)):
            return [f"{output} has no specified element, so only its dtype and shape were checked"]
        faint = (self._signals > 0) & (self._noises > self._signals / 4)
        causes = [
            (self.unspecified, "are unspecified (a non-finite input, or overflow) and were not judged"),
            (self.degenerate, "are too degenerate (few distinct values) for the variance test to apply"),
            (faint, "are so small beside their permitted error that zeros might pass"),
        ]
        notes = [f"{output}: {each.sum()} of {count} tokens {cause}" for each, cause in causes if each.any()]
        if degrees_of_freedom < FEW_DEGREES and not (self.unspecified | self.degenerate).all():
            notes.append(
                f"{output}: the data is too small or repetitive for the variance test "
                f"({degrees_of_freedom:.0f} degrees of freedom), so little but the hard bound applies"
            )
        return notes

    def lost(self) -> Array:
        """The tokens that are off by half of their result or more, unless that is small beside the others."""
        matters = self._signals > NEGLIGIBLE**2 * self._signals.sum() / max(1, len(self._signals))
        return np.flatnonzero(matters & (self._errors >= self._signals / 4))

    def is_far_off(self, tokens: slice) -> bool:
        """Whether those that have a variance err by more than twice their standard deviation, together."""
        noises = self._noises[tokens]
        return not self._errors[tokens][noises > 0].sum() <= 4 * noises.sum()

    def suspects(self, storage: FloatType, least: float) -> Array:
        """Which tokens to show to witnesses. In float16, a loose bound alone can reach past the range."""
        far = self.degenerate & (self._errors > least**2 * self._signals)
        return np.asarray(far | (self.unspecified & (storage == FLOAT16)))


def far_from_witnesses(evidence: Evidence, suspects: Array, least: float, *, few: bool) -> Array:
    """Those of the suspects whose errors are much larger than any witness's, and not small either."""
    arithmetic, value = evidence.arithmetic, evidence.golden.value
    if (free := np.isinf(evidence.golden.bound[:, :1])).any():
        value = np.where(free, evidence.result_of(Wary(arithmetic)), value)
    errors = np.nan_to_num(_energy(evidence.got - value), nan=np.inf)
    far: Array = suspects & (errors > least**2 * _energy(value))
    for witness in doubting_witnesses(arithmetic, few=few):
        if far.any():
            far &= errors > WITNESS_MARGIN**2 * _energy(evidence.result_of(witness) - value)
    return far


def least_doubted(storage: FloatType, step: float) -> float:
    """As a share of the result. A code of h can flip by a ``step`` in a kernel and in no witness."""
    return max(LEAST_DOUBTED, 16 * storage.unit, step)


def _energy(rows: Array) -> Array:
    return np.asarray(np.vecdot(rows, rows))

"""Whether a kernel rounds to a narrower type than it may, as TF32 does to float32.

The error that a long accumulation is permitted grows until it covers such a rounding. But what the rounding
does to each value is known, so the errors of a kernel that takes it follow a pattern that can be computed.
"""

from dataclasses import replace

import numpy as np

from moespec.spec.tensors import Array
from .arithmetic import Arithmetic
from .estimate import Estimate, quotient, repetition
from .evidence import Evidence
from .float_types import BFLOAT16, FLOAT16, FLOAT32, TF32, FloatType
from .matrices import Matrices
from .statistics import Tally, share_of, shared_by_tokens, without_factor
from .verdict import CANNOT_TELL, Failure
from .witnesses import Witness

CHANCE_SHARES = {TF32: 2.0**-6, BFLOAT16: 2.0**-5}
"""Of the pattern, twice what a permitted rounding to three more bits leaves. TF32 has no such neighbour."""
SHARP_DOUBT = 2.0**-5
"""With more doubt than this, the test can miss one narrow rounding among a layer's many."""
_NUDGE = 2.0**-16
_SPREAD = 256


class Narrowing:
    """The test, on a sample of a call whose longest dot product has ``depth`` terms."""

    def __init__(self, evidence: Evidence, depth: int) -> None:
        self._evidence, arithmetic, golden = evidence, evidence.arithmetic, evidence.golden
        self._narrow = BFLOAT16 if arithmetic.tf32 or arithmetic.storage == FLOAT16 else TF32
        self._weight = np.where(golden.variance > 0, golden.variance**-0.5, 0.0)
        # Nearly every kernel is too accurate to be suspected, and a gross error has other causes.
        noise, signal = (np.vecdot(each, each) for each in (self._scatter(evidence.got), self._value))
        least = (
            (self._narrow.unit / FLOAT32.unit / (depth + 2)) ** 2
            / 64
            * np.count_nonzero(self._weight, axis=1)
        )
        suspected = (noise > least) & (noise < signal * 2.0**-8)
        suspected &= bool(depth) and arithmetic.storage != BFLOAT16
        self._weight *= suspected[:, None]
        self._noise, self._signal = noise[suspected].sum(), signal[suspected].sum()
        self._size = self._share = self._doubt = 0.0
        if suspected.any():
            pattern = self._scatter(evidence.result_of(_Narrowed(arithmetic, self._narrow))) / _NUDGE
            tally = Tally(*pattern.shape)
            tally.add(
                slice(None), replace(golden, variance=golden.variance * suspected[:, None]), golden.value
            )
            redundancy = np.count_nonzero(self._weight) / tally.degrees_of_freedom
            errors = self._scatter(evidence.got)
            self._share, self._doubt = share_of(pattern, errors, redundancy)
            if self.failure:  # Tokens that point one way meet the same errors of the weights.
                self._doubt *= max(1, shared_by_tokens(pattern, errors) / tally.repeats()) ** 0.5
            self._size = (pattern**2).sum()

    @property
    def failure(self) -> Failure | None:
        """Cutting bits off leaves the pattern of rounding, negated and halved."""
        if not abs(self._share) > CHANCE_SHARES[self._narrow] + self._doubt:
            return None
        return self._failure(
            "narrowing", "the errors follow those of rounding operands or results to {}, by this share"
        )

    @property
    def doubt(self) -> Failure | None:
        """Only in float32: permitted errors of 11 bits are too close to those of 8 for size to tell."""
        least = max(self._size / 32, self._signal * TF32.unit**2 / 16)
        if not (self._narrow == TF32 and self._doubt > SHARP_DOUBT and self._noise > least):
            return None
        leaning = self._evidence.result_of(Witness(self._evidence.arithmetic, lean=-1))
        if self._noise <= 2 * (self._scatter(leaning) ** 2).sum():
            return None
        return self._failure(
            CANNOT_TELL, "the errors are as large as those of {}, but too few to show their cause"
        )

    @property
    def is_like_tf32(self) -> bool:
        """Whether the errors are no larger than operands cut to 10 bits leave them, together or singly."""
        if self._narrow != TF32 or not self._size:
            return False
        whole = np.nan_to_num((self._evidence.got - self._evidence.golden.value) * self._weight)
        peak = (self._scatter(self._evidence.got) ** 2).max() * np.count_nonzero(self._weight)
        return bool(
            self._noise < 2 * self._size and peak < 128 * self._size and (whole**2).sum() < 16 * self._size
        )

    @property
    def _value(self) -> Array:
        return np.asarray(self._evidence.golden.value * self._weight)

    def _scatter(self, result: Array) -> Array:
        """The errors in standard deviations, less each token's common factor, which truncation may add."""
        errors = np.where(self._weight > 0, (result - self._evidence.golden.value) * self._weight, 0.0)
        return without_factor(errors, self._value)

    def _failure(self, rule: str, detail: str) -> Failure:
        kind, limit = "TF32 or float16" if self._narrow == TF32 else "bfloat16", CHANCE_SHARES[self._narrow]
        return self._evidence.failure(rule, detail.format(kind), abs(self._share), limit + self._doubt)


class _Narrowed(Witness):
    """Takes a tiny part of each rounding to ``narrow``, so that none changes what a later one does."""

    def __init__(self, like: Arithmetic, narrow: FloatType) -> None:
        super().__init__(Arithmetic(like.storage), share=0)
        self._splitter = 2.0 ** (53 - narrow.digits) + 1
        self._hidden: Estimate | None = None
        self._has_neighbour = narrow != TF32

    def round(self, number: Estimate, site: str, target: FloatType | None = None) -> Estimate:
        if site in ("activation", "h"):  # The degrees of freedom know how few of these values matter.
            self._hidden = Estimate(number.value + self._nudge(number.value))
            return self._hidden
        return self._nudged_rows(number) if site in ("result", "term", "sum") else number

    def accumulate(
        self,
        rows: Estimate,
        experts: Array,
        matrices: Matrices,
        start: Array | float = 0.0,
        *,
        integers: bool = False,
    ) -> Estimate:
        def slab(expert: int, results: slice) -> Estimate:
            weights = matrices.slab(expert, results).value
            return Estimate(weights + self._nudge(weights))

        rows = rows if rows is self._hidden else self._nudged_rows(rows)
        # The permitted rounding of a few distinct weights can match their narrower one by chance.
        nudged = matrices.varied or not self._has_neighbour
        return super().accumulate(rows, experts, Matrices(matrices.width, slab) if nudged else matrices)

    def _nudged_rows(self, rows: Estimate) -> Estimate:
        """A few large or repeated values would give a pattern that a permitted error can match by chance."""
        values = rows.value
        part = np.minimum(quotient(np.sqrt(np.vecdot(values, values)[:, None] / _SPREAD), np.abs(values)), 1)
        varied = repetition(values, FLOAT32)[1] < 1 / _SPREAD
        return Estimate(values + self._nudge(values) * part * varied[:, None])

    def _nudge(self, values: Array) -> Array:
        """By Veltkamp's splitting, which rounds to nearest in three steps."""
        nudge: Array = values * self._splitter
        nudge -= nudge - values
        nudge -= values
        nudge *= _NUDGE
        return nudge

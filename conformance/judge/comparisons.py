"""The two ways in which an output is compared: exactly, or within derived bounds."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import tee
from typing import Protocol

import numpy as np

from moespec.spec.tensors import Array, Tensors, round_to
from .arithmetic import Arithmetic
from .estimate import Estimate, repetition
from .float_types import float_type
from .statistics import FEW_DEGREES, RULES, Statistic, Tally, bias_among, spread_among
from .verdict import Failure, Verdict
from .witnesses import Witness, extreme_witnesses, ideal, varied_witnesses

BLOCK_ELEMENTS = (2**15, 2**22)
"""The least and the most elements of a float64 intermediate, unless one token needs more."""
KEPT_ELEMENTS = 2**22
"""Golden results up to this size are kept for the next backend; larger ones are computed again."""


class Check(Protocol):
    @property
    def cures(self) -> tuple[str, ...]:
        """The options with which a failing call is worth judging again."""

    def judge(self, outputs: Sequence[Tensors]) -> Verdict:
        """``outputs`` has one dict a rank, with the right names, dtypes and shapes."""


def blocks(count: int, cost: int, weights: int = 0) -> Iterator[slice]:
    """Ranges of ``count`` rows, when a row's intermediates have ``cost`` elements.

    Small blocks stay in the cache, but each block has to read the ``weights`` elements again.
    """
    least, most = BLOCK_ELEMENTS
    step = max(1, min(max(least, 2 * weights), most) // max(1, cost))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


@dataclass
class Exact:
    """Indices, counts or moved data, compared by value. Rows from ``count`` on are unspecified."""

    rank: int
    output: str
    count: int
    golden: Callable[[slice], Array]
    cures: tuple[str, ...] = ()

    @classmethod
    def equal_to(cls, rank: int, output: str, golden: Array) -> "Exact":
        return cls(rank, output, len(golden), golden.__getitem__)

    def judge(self, outputs: Sequence[Tensors]) -> Verdict:
        output = outputs[self.rank][self.output]
        for rows in blocks(self.count, math.prod(output.shape[1:])):
            expected, got = self.golden(rows), output[rows]
            if expected.tobytes() == got.tobytes():
                continue
            wrong = (expected != got) & ((expected == expected) | (got == got))
            if wrong.any():
                at = tuple(map(int, np.argwhere(wrong)[0]))
                index, detail = (rows.start + at[0], *at[1:]), "indices, counts and moved data are exact"
                failure = Failure(
                    self.rank, self.output, "exact", detail, index, expected[at].item(), got[at].item()
                )
                return Verdict((failure,))
        return Verdict()


@dataclass
class Bounded:
    """A float output whose last axis is a token's result. Tokens from ``count`` on are unspecified.

    ``model`` computes a range of tokens with the given arithmetic. It yields several results where the
    specification has several golden ones; each token is then held to the one that fits it best.
    """

    rank: int
    output: str
    dtype: str
    count: int
    blocks: Sequence[slice]
    arithmetic: Arithmetic
    model: Callable[[Arithmetic, slice], Iterable[Estimate]]
    exact: bool = False
    depth: int = 0
    _kept: dict[int, Iterator[Estimate]] = field(default_factory=dict, init=False)

    @property
    def cures(self) -> tuple[str, ...]:
        return ("tf32",) if self.depth else ()

    def judge(self, outputs: Sequence[Tensors]) -> Verdict:
        output = outputs[self.rank][self.output]
        tokens = output.reshape(-1, output.shape[-1])
        tally, census = Tally(self.count, output.shape[-1]), _Census()
        worst: Failure | None = None
        ratio, wrong, keep = 0.0, 0, self.count * output.shape[-1] <= KEPT_ELEMENTS
        for rows in self.blocks:
            got = tokens[rows].astype(np.float64)
            golden = _best_fit(self._goldens(rows, keep), got)
            ratios = error_over_bound(golden, got)
            wrong += int((ratios > 1).sum())
            token, column = np.unravel_index(ratios.argmax(), ratios.shape)
            if ratios[token, column] > ratio:
                ratio = float(ratios[token, column])
                index = (*_token_index(rows.start + token, output), int(column))
                figures = (float(each[token, column]) for each in (golden.value, got, golden.bound))
                worst = Failure(self.rank, self.output, "", "", index, *figures)
            if not (self.exact or wrong):
                tally.add(rows, golden, got)
                census.add(golden)
        if wrong and worst:
            return Verdict((self._beyond_bounds(worst, wrong, self.count * output.shape[-1]),), ratio)
        if self.exact:
            return Verdict()
        return self._statistical_verdict(tally, output, ratio, census.notes(self.output, self.count, tally))

    def _goldens(self, rows: slice, keep: bool) -> Iterator[Estimate]:
        """Each is computed when it is first asked for."""
        arithmetic = ideal(self.arithmetic) if self.exact else self.arithmetic
        goldens = self._kept.get(rows.start) or map(self._finished, self.model(arithmetic, rows))
        if keep:
            self._kept[rows.start], goldens = tee(goldens)
        return goldens

    def _finished(self, golden: Estimate) -> Estimate:
        """Without NaN: an unspecified token has an infinite bound, and an untested one no variance."""
        value, bound, variance, shared = golden.fields()
        free = ~np.isfinite(value + bound).all(axis=1, keepdims=True)
        value = np.where(free, 0.0, value)
        if self.exact:
            rounded = round_to(value, self.dtype).astype(np.float64)
            return Estimate(rounded, np.broadcast_to(np.where(free, np.inf, 0.0), value.shape))
        crowded, equal_pairs = repetition(value, float_type(self.dtype))
        tested = ~free & ~crowded[:, None] & np.isfinite(variance + shared).all(axis=1, keepdims=True)
        shared = np.maximum(shared, np.sqrt(equal_pairs)[:, None] * variance)
        return Estimate(
            value,
            np.where(free, np.inf, bound),
            np.where(tested, variance, 0.0),
            np.where(tested, shared, 0.0),
        )

    def _beyond_bounds(self, worst: Failure, wrong: int, elements: int) -> Failure:
        if self.exact:
            rule, detail = (
                "exact",
                f"every step of this case is exact, yet {wrong} of {elements} elements differ",
            )
        else:
            rule = "hard bound"
            detail = (
                f"{wrong} of {elements} elements are further off than the permitted roundings can take them"
            )
        return replace(worst, rule=rule, detail=detail)

    def _statistical_verdict(self, tally: Tally, output: Array, ratio: float, notes: list[str]) -> Verdict:
        if not tally.degrees_of_freedom:
            return Verdict(error_over_bound=ratio, notes=tuple(notes))
        statistics = tally.statistics()
        failures, closest = [], 0.0
        for rule, statistic in statistics.items():
            observed, limit = np.broadcast_arrays(
                *np.atleast_1d(statistic.observed, self._limit(rule, statistic))
            )
            at = int((observed / limit).argmax())
            closest = max(closest, float(observed[at] / limit[at]))
            if observed[at] > limit[at]:
                index = _token_index(at, output) if rule in ("token variance", "outlier") else ()
                figures = {"got": float(observed[at]), "bound": float(limit[at])}
                failures.append(
                    Failure(self.rank, self.output, rule, RULES[rule].format(at), index, **figures)
                )
        return Verdict(tuple(failures), ratio, float(statistics["variance"].observed), closest, tuple(notes))

    def _limit(self, rule: str, statistic: Statistic) -> Array:
        """Witnesses can only raise a limit, so they are called only when it is exceeded."""
        if (statistic.observed <= statistic.limit).all():
            return statistic.limit
        bias = bias_among([each[rule].observed for each in self._extremes])
        if (statistic.observed <= statistic.limit + bias).all():
            return np.asarray(statistic.limit + bias)
        spread = spread_among([each[rule].observed for each in (self._extremes[0], *self._varied)])
        raised: Array = np.maximum(statistic.limit, spread) + bias
        return raised

    @cached_property
    def _extremes(self) -> list[dict[str, Statistic]]:
        return self._statistics_of(extreme_witnesses(self.arithmetic))

    @cached_property
    def _varied(self) -> list[dict[str, Statistic]]:
        return self._statistics_of(varied_witnesses(self.arithmetic))

    def _statistics_of(self, kernels: Sequence[Witness]) -> list[dict[str, Statistic]]:
        tallies: list[Tally] = []
        for rows in self.blocks:
            golden = next(self._goldens(rows, keep=bool(self._kept)))
            tallies = tallies or [Tally(self.count, golden.value.shape[1]) for _ in kernels]
            for kernel, tally in zip(kernels, tallies, strict=True):
                result = next(iter(self.model(kernel, rows)))
                tally.add(rows, golden, kernel.output(result.value, float_type(self.dtype)))
        return [tally.statistics() for tally in tallies]


@dataclass
class _Census:
    """Counts the tokens on which the tests have no grip."""

    unspecified: int = 0
    degenerate: int = 0
    faint: int = 0

    def add(self, golden: Estimate) -> None:
        free = np.isinf(golden.bound[:, 0])
        inexact = golden.bound.any(axis=1) & ~free
        noise, signal = golden.variance.sum(axis=1), (golden.value**2).sum(axis=1)
        self.unspecified += int(free.sum())
        self.degenerate += int((inexact & (noise == 0)).sum())
        self.faint += int(((signal > 0) & (noise > signal / 4)).sum())

    def notes(self, output: str, count: int, tally: Tally) -> list[str]:
        if not count:
            return [f"{output} has no specified element, so only its dtype and shape were checked"]
        causes = [
            (self.unspecified, "are unspecified (a non-finite input, or overflow) and were not judged"),
            (self.degenerate, "are too degenerate (few distinct values) for the variance test to apply"),
            (self.faint, "are so small beside their permitted error that zeros might pass"),
        ]
        notes = [f"{output}: {tokens} of {count} tokens {cause}" for tokens, cause in causes if tokens]
        if tally.degrees_of_freedom < FEW_DEGREES and self.unspecified + self.degenerate < count:
            notes.append(
                f"{output}: the data is too small or repetitive for the variance test "
                f"({tally.degrees_of_freedom:.0f} degrees of freedom), so little but the hard bound applies"
            )
        return notes


def error_over_bound(golden: Estimate, got: Array) -> Array:
    """Infinite for NaN, and for any error where none is permitted; 0 where the bound is infinite."""
    error = np.abs(got - golden.value)
    ratios = np.where(error == 0, 0.0, error / golden.bound)
    return np.where(np.isinf(golden.bound), 0.0, np.where(np.isnan(ratios), np.inf, ratios))


def _best_fit(goldens: Iterator[Estimate], got: Array) -> Estimate:
    """For each token, the golden result that fits best: first by the hard bound, then by squared error."""
    best = next(goldens)
    beyond, mean_square = _misfit(best, got)
    while (np.fmax(beyond, mean_square) > 1).any() and (other := next(goldens, None)):
        other_beyond, other_square = _misfit(other, got)
        better = (other_beyond < beyond) | ((other_beyond == beyond) & (other_square < mean_square))
        beyond, mean_square = np.where(better, (other_beyond, other_square), (beyond, mean_square))
        best = Estimate(
            *(np.where(better[:, None], *pair) for pair in zip(other.fields(), best.fields(), strict=True))
        )
    return best


def _misfit(golden: Estimate, got: Array) -> tuple[Array, Array]:
    squares = np.where(golden.variance > 0, (got - golden.value) ** 2 / golden.variance, 0.0)
    return np.maximum(error_over_bound(golden, got).max(axis=1), 1), squares.mean(axis=1)


def _token_index(token: int, output: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(token, output.shape[:-1])))

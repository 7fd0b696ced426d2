"""The check of a float output: its hard bounds, and then the tests of the errors inside them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import tee

import numpy as np

from moespec.spec.tensors import Array, Tensors, round_to
from .arithmetic import Arithmetic
from .census import Census, far_from_witnesses, least_doubted
from .comparisons import error_over_bound
from .estimate import Estimate, quotient, repetition
from .evidence import Evidence, Probe
from .float_types import float_type
from .narrowing import Narrowing
from .shortcut import scouted_limits
from .statistics import BY_TOKEN, RULES, Statistic, Tally, bias_among, spread_among
from .verdict import CANNOT_TELL, Failure, Verdict
from .ways import Way
from .witnesses import Flipping, Witness, extreme_witnesses, ideal, varied_witnesses

SAMPLE_TOKENS, SAMPLE_ELEMENTS = 32, 2**17
"""The closer tests look at this many tokens, or at more if those have fewer elements than this."""
LARGE_ELEMENTS = 2**20
FLIPPED_STEPS = 2
"""A code flips by one, but a scale that flips moves the rest of its block too."""
_LOST = "this token has lost its result, which is no larger than its permitted error; scale the data up"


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
    exact: bool
    depth: int
    size: int
    """The elements of its weights and intermediates."""
    suite: int
    probe: Probe | None
    places: Array | None
    ways: Sequence[Way]
    """A whole call is held to one of them. The first is the golden one."""
    step: float
    """The largest share of itself by which a code of h can flip."""
    cures: tuple[str, ...]
    kept_elements: int
    _census: Census = field(init=False)
    _kept: dict[int, Iterator[Estimate]] = field(default_factory=dict, init=False)
    _others: dict[Way, "Bounded"] = field(default_factory=dict, init=False)
    _unrounded: dict[int, Array] = field(default_factory=dict, init=False)
    _worst_token: int = field(default=0, init=False)

    @property
    def large(self) -> bool:
        """So large that a failure must not take many more passes over the call."""
        return self.size > LARGE_ELEMENTS

    @property
    def unspecified(self) -> Array:
        """Which tokens were, in the last judgement."""
        return self._census.unspecified

    def judge(self, outputs: Sequence[Tensors]) -> Verdict:
        output = outputs[self.rank][self.output]
        if len(self.ways) < 2 or self.exact or not self.count:
            return self._verdict(output)
        tried = self._tried_ways(output)
        nearest = _nearest(tried)
        verdict = tried[nearest] if tried[nearest].passed else self._in(nearest)._verdict(output)
        if verdict.passed:
            return verdict
        # A flip can carry the outputs nearer to a wrong way, in which that code has no variance.
        ratios = {way: each.variance_ratio for way, each in tried.items() if each.variance_ratio is not None}
        fittest = min(ratios, key=ratios.__getitem__, default=nearest)
        if (
            ratios.get(fittest) != ratios.get(nearest)
            and (other := self._in(fittest)._verdict(output)).passed
        ):
            return other
        return verdict

    def in_the_kernels_way(self, output: Array) -> "Bounded":
        return self._in(_nearest(self._tried_ways(output)))

    def _tried_ways(self, output: Array) -> dict[Way, Verdict]:
        """A way that passes within the plain limits, or else all that were tried, the nearest first."""
        verdicts = {self.ways[0]: self._verdict(output, hasty=True)}
        if verdicts[self.ways[0]].passed:
            return verdicts
        samples = [self._near(self._worst_token, output)[1]] if self.large else self.blocks
        distances = {way: sum(self._in(way)._distance(output, rows) for rows in samples) for way in self.ways}
        ranked = sorted(self.ways, key=distances.__getitem__)
        nearest = self._in(ranked[0])
        of_flip = cache(lambda: max(map(nearest._flip_distance, samples)))
        for tried, way in enumerate(ranked):
            # Little data can lie nearest to the wrong way. So all are tried that cost little, or are close.
            if tried and tried * self.size > LARGE_ELEMENTS:
                close = 0 if any(map(nearest._census.is_far_off, samples)) else 2 * distances[ranked[0]]
                if distances[way] > close and distances[way] > close + of_flip():
                    break
            if way not in verdicts:
                verdicts[way] = self._in(way)._verdict(output, hasty=True)
            if verdicts[way].passed:
                return {way: verdicts[way]}
        return {way: verdicts[way] for way in ranked if way in verdicts}

    def _in(self, way: Way) -> "Bounded":
        if way == self.ways[0]:
            return self
        if way not in self._others:
            self._others[way] = replace(self, arithmetic=self.arithmetic.in_way(way))
        return self._others[way]

    def _distance(self, output: Array, rows: slice) -> float:
        return float(_distances(self._got(output, rows), self._ideal(rows)).sum())

    def _flip_distance(self, rows: slice) -> float:
        """How far flips can take one token, where so few values matter that they do not average out."""
        if not self.step:
            return 0
        flipped = next(iter(self.model(Flipping(self.arithmetic, FLIPPED_STEPS * self.step), rows))).value
        distances = _distances(flipped, self._ideal(rows))
        return float(distances[np.isfinite(flipped).all(axis=1)].max(initial=0))

    def _ideal(self, rows: slice) -> Array:
        if (value := self._unrounded.get(rows.start)) is None:
            value = next(iter(self.model(ideal(self.arithmetic), rows))).value
            if not self.large:
                self._unrounded[rows.start] = value
        return value

    def _got(self, output: Array, rows: slice) -> Array:
        tokens = output.reshape(-1, output.shape[-1])
        return tokens[rows if self.places is None else self.places[rows]].astype(np.float64)

    def _token_index(self, token: int, output: Array) -> tuple[int, ...]:
        row = token if self.places is None else self.places[token]
        return tuple(map(int, np.unravel_index(row, output.shape[:-1])))

    def _verdict(self, output: Array, *, hasty: bool = False) -> Verdict:
        """If ``hasty``, a statistic past its plain limit fails."""
        tally, census = Tally(self.count, output.shape[-1]), Census(self.count)
        worst: Failure | None = None
        ratio, wrong, worst_token = 0.0, 0, 0
        sharers = len(self.ways) if self.arithmetic.way in self.ways[1:] else 1
        keep = self.count * output.shape[-1] * sharers <= self.kept_elements
        for rows in self.blocks:
            got = self._got(output, rows)
            golden = _best_fit(self._goldens(rows, keep), got)
            ratios = error_over_bound(golden, got)
            wrong += int((ratios > 1).sum())
            token, column = np.unravel_index(ratios.argmax(), ratios.shape)
            if ratios[token, column] > ratio:
                ratio, worst_token = float(ratios[token, column]), rows.start + int(token)
                index = (*self._token_index(worst_token, output), int(column))
                figures = (float(each[token, column]) for each in (golden.value, got, golden.bound))
                worst = Failure(self.rank, self.output, "", "", index, *figures)
            if not self.exact:
                tally.add(rows, golden, got)
                census.add(rows, golden, got)
        self._census = census
        failures = (
            (self._beyond_bounds(worst, wrong, self.count * output.shape[-1]),) if wrong and worst else ()
        )
        self._worst_token = worst_token if wrong else tally.worst_token if self.count else 0
        if self.exact or (failures and (self.suite < 2 or not self.large or hasty)):
            return Verdict(failures, ratio if failures else 0.0)
        notes = () if failures else tuple(census.notes(self.output, tally.degrees_of_freedom))
        if self.suite < 2 or not self.count:
            return replace(self._statistical_verdict(tally, output), error_over_bound=ratio, notes=notes)
        if hasty and tally.degrees_of_freedom:
            statistics = tally.statistics()
            plain = {rule: statistic.limit for rule, statistic in statistics.items()}
            if not (verdict := self._held_to(plain, statistics, output)).passed:
                return replace(verdict, error_over_bound=ratio)
        verdict = self._closer_verdict(tally, census, output, failures)
        return replace(verdict, error_over_bound=ratio, notes=notes)

    def _closer_verdict(
        self, tally: Tally, census: Census, output: Array, failures: tuple[Failure, ...]
    ) -> Verdict:
        """Each test may cost a pass over the weights, so it runs only if the others found nothing."""
        sample = self._sample(tally.worst_token, output)
        narrowing = Narrowing(sample, self.depth)
        if narrowing.failure:
            failures = (*failures, narrowing.failure)
        verdict = Verdict(failures)
        if verdict.passed:
            verdict = self._statistical_verdict(tally, output, sample if self.large else None)
        if verdict.passed:
            probed = self.probe and self.probe(sample, np.arange(sample.tokens.start, sample.tokens.stop))
            if failure := probed or self._doubt(census, output) or narrowing.doubt:
                verdict = replace(verdict, failures=(failure,))
        if verdict.passed:
            lost = tuple(self._cannot_tell(token, output, _LOST) for token in census.lost()[:1])
            return replace(verdict, swallowed=lost)
        # A small call is judged again with the option, which tells for certain.
        return verdict.cured_by(["tf32"]) if self.large and narrowing.is_like_tf32 else verdict

    def _near(self, token: int, output: Array) -> tuple[slice, slice]:
        """The token's block, and the tokens near it there."""
        block = next(rows for rows in self.blocks if token < rows.stop)
        size = max(SAMPLE_TOKENS, SAMPLE_ELEMENTS // output.shape[-1])
        start = max(block.start, min(token - size // 2, block.stop - size))
        return block, slice(start, min(start + size, block.stop))

    def _sample(self, token: int, output: Array) -> Evidence:
        block, rows = self._near(token, output)
        if self._kept:
            golden = next(self._goldens(block, keep=True))[rows.start - block.start : rows.stop - block.start]
        else:
            golden = next(self._goldens(rows, keep=False))

        def result_of(arithmetic: Arithmetic) -> Array:
            result = next(iter(self.model(arithmetic, rows)))
            return np.asarray(result.value + 0 * result.bound)

        got = self._got(output, rows)
        return Evidence(rows, golden, got, self.arithmetic, result_of, self.rank, self.output)

    def _doubt(self, census: Census, output: Array) -> Failure | None:
        least = least_doubted(self.arithmetic.storage, self.step)
        suspects = census.suspects(self.arithmetic.storage, least)
        while suspects.any():
            sample = self._sample(int(suspects.argmax()), output)
            far = far_from_witnesses(sample, suspects[sample.tokens], least, few=self.large)
            for token in sample.tokens.start + np.flatnonzero(far):
                cause = "its bounds overflow" if census.unspecified[token] else "its data is degenerate"
                detail = f"this token is much further off than in any simulated kernel, but {cause}"
                return self._cannot_tell(token, output, detail)
            suspects[sample.tokens] = False
        return None

    def _cannot_tell(self, token: int, output: Array, detail: str) -> Failure:
        return Failure(self.rank, self.output, CANNOT_TELL, detail, self._token_index(token, output))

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

    def _statistical_verdict(self, tally: Tally, output: Array, sample: Evidence | None = None) -> Verdict:
        """With a ``sample``, a few witnesses of those tokens may settle a failure."""
        if not tally.degrees_of_freedom:
            return Verdict()
        statistics = tally.statistics()
        if sample and any(each.is_exceeded for each in statistics.values()):
            dtype, has_dots = float_type(self.dtype), self.depth > 0
            generous = scouted_limits(statistics, sample, dtype, self.count, has_dots=has_dots)
            if not (verdict := self._held_to(generous, statistics, output)).passed:
                return verdict
        limits = {rule: self._limit(rule, statistic) for rule, statistic in statistics.items()}
        return self._held_to(limits, statistics, output)

    def _held_to(self, limits: dict[str, Array], statistics: dict[str, Statistic], output: Array) -> Verdict:
        failures, closest = [], 0.0
        for rule, statistic in statistics.items():
            observed, limit = np.broadcast_arrays(*np.atleast_1d(statistic.observed, limits[rule]))
            at = int((observed / limit).argmax())
            closest = max(closest, float(observed[at] / limit[at]))
            if observed[at] > limit[at]:
                index = self._token_index(at, output) if rule in BY_TOKEN else ()
                detail, got, bound = RULES[rule].format(at), float(observed[at]), float(limit[at])
                failures.append(Failure(self.rank, self.output, rule, detail, index, got=got, bound=bound))
        variance = float(statistics["variance"].observed)
        return Verdict(tuple(failures), variance_ratio=variance, statistic_over_limit=closest)

    def _limit(self, rule: str, statistic: Statistic) -> Array:
        """Witnesses can only raise a limit, so they are called only when it is exceeded."""
        if not statistic.is_exceeded:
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


def _nearest(tried: dict[Way, Verdict]) -> Way:
    """The first whose hard bounds hold, if there is one."""
    return min(tried, key=lambda way: tried[way].error_over_bound > 1)


def _distances(got: Array, value: Array) -> Array:
    """Each token's relative squared error. None counts for more than 1."""
    errors, sizes = (np.vecdot(each, each) for each in (got - value, np.abs(got) + np.abs(value)))
    return np.asarray(np.fmin(quotient(errors, sizes), 1))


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

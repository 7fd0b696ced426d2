"""Judging a call whose tokens come from a pool.

The float64 work is done once, for the pool. Every row of an output is compared with it. The judge then gets,
and a certificate keeps, a seeded sample of the rows together with those that are furthest off.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from moespec.conformance.cases import digest
from moespec.conformance.cases.random import Random
from moespec.conformance.execution import Outcome
from moespec.conformance.judge import Expectation, Failure, Verdict
from moespec.conformance.judge.arithmetic import Arithmetic
from moespec.conformance.judge.bounded import Bounded
from moespec.conformance.judge.call import JudgedCall
from moespec.conformance.judge.comparisons import Check, blocks, error_over_bound
from moespec.conformance.judge.estimate import Estimate, stacked
from moespec.conformance.judge.evidence import Evidence
from moespec.conformance.judge.operators import CHECKS
from moespec.spec.registry import SUITE_VERSION, operator
from moespec.spec.tensors import Array, Tensors
from moespec.text import shorten
from .tensors import Weights, pool_size, pool_tokens, reached

SAMPLED_ROWS = 8
WORST_ROWS = 3
_TILES = (16, 32, 64, 128)


@dataclass(frozen=True)
class Pool:
    """The tokens of one routing."""

    weights: Weights
    routing: str
    _results: dict[object, "_PoolResults"] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def tokens(self) -> Tensors:
        return pool_tokens(self.weights.layer, self.routing, Random(self.weights.seed, "pool", self.routing))

    def results(self, options: Iterable[str], suite: int) -> "_PoolResults":
        layer, declared = self.weights.layer, frozenset(options)
        if (declared, suite) not in self._results:
            attrs = operator(layer.op).with_defaults(layer.attrs(layer.op))
            call = JudgedCall([{**self.tokens, **self.weights.tensors}], attrs, False, declared, suite)
            (check,) = CHECKS[layer.op](call)
            assert isinstance(check, Bounded)
            self._results[declared, suite] = _PoolResults(check)
        return self._results[declared, suite]


class _PoolResults:
    """A pool's results in each arithmetic that the judge asks for, as each takes a pass over the weights."""

    def __init__(self, check: Bounded) -> None:
        self._check = check
        self._kept: dict[object, tuple[Estimate, dict[str, Array]]] = {}

    def golden(self, tokens: Array, out: Array) -> Estimate:
        """Under an activation scheme, in the way of quantising that fits these tokens' results."""
        check = replace(self.check_of(tokens), probe=None)
        with np.errstate(all="ignore"):
            return self._in((check.in_the_kernels_way(out) if len(check.ways) > 1 else check).arithmetic)

    def check_of(self, tokens: Array) -> Bounded:
        """The ordinary check of a call that has just these tokens of the pool."""

        def model(arithmetic: Arithmetic, rows: slice) -> Iterable[Estimate]:
            return [self._in(arithmetic)[tokens[rows]]]

        def probe(evidence: Evidence, rows: Array) -> Failure | None:
            return self._check.probe(evidence, tokens[rows]) if self._check.probe else None

        whole = [slice(0, len(tokens))]
        return replace(self._check, count=len(tokens), blocks=whole, model=model, probe=probe)

    def _in(self, arithmetic: Arithmetic) -> Estimate:
        """What a witness notes as it computes is no setting. It is kept and handed on with the results."""
        settings = dict(vars(arithmetic))
        notes = settings.pop("notes", {})
        if (key := (type(arithmetic), *settings.values())) not in self._kept:
            with np.errstate(all="ignore"):
                parts = [part for rows in self._check.blocks for part in self._check.model(arithmetic, rows)]
            self._kept[key] = stacked(parts), notes
        results, first_notes = self._kept[key]
        notes.update(first_notes)
        return results


@dataclass(frozen=True)
class PooledCall:
    """``key`` seeds which token of the pool each row is, and which rows are in the sample."""

    pool: Pool
    count: int
    key: str

    @cached_property
    def picks(self) -> Array:
        """Shuffles of the pool, end to end, so that no token returns before all have had their turn."""
        layer, random = self.pool.weights.layer, Random(self.key, "picks")
        size = pool_size(layer)
        picks = random.permutations((-(-self.count // size), size)).reshape(-1)
        # On a shard most tokens give zeros, which would hide a lost first or last row.
        for row in (0, self.count - 1):
            if picks[row] >= reached(layer):
                picks[row] = random.integer(0, reached(layer) - 1)
        return picks[: self.count]

    @cached_property
    def sample(self) -> list[int]:
        """The first and the last row, those on either side of the edges of two tiles, and any others."""
        random, last = Random(self.key, "sample"), self.count - 1
        tile = random.pick([size for size in _TILES if size <= last] or [1])
        edges = (tile * random.integer(1, max(last // tile, 1)), last // tile * tile)
        rows = {0, last, *(row for edge in edges for row in (edge - 1, edge) if 0 <= row <= last)}
        while len(rows) < min(SAMPLED_ROWS, self.count):
            rows.add(random.integer(0, last))
        return sorted(rows)

    def inputs(self) -> list[Tensors]:
        return [{**self._tokens(self.picks), **self.pool.weights.tensors}]

    @property
    def digest(self) -> str:
        """Of the inputs, for which the weights are read only once."""
        weights = np.frombuffer(bytes.fromhex(self.pool.weights.digest), np.uint8)
        return digest({**self._tokens(self.picks), "matrices": weights})

    def sampled(self, outcome: Outcome, options: Sequence[str]) -> Outcome:
        """The outcome with ``out`` cut down to the rows to be judged, whose numbers are in ``rows``."""
        whole = self._expectation(self.picks, options, SUITE_VERSION, lambda _: [])
        if flaws := whole.judge(outcome.outputs).failures:
            return replace(outcome, outputs=[], trouble="malformed", message=shorten(str(flaws[0])))
        out = outcome.outputs[0]["out"]
        golden = self.pool.results(options, SUITE_VERSION).golden(self.picks[self.sample], out[self.sample])
        rows = np.union1d(self.sample, self._worst(out, golden))
        return replace(outcome, outputs=[{"rows": rows.astype(np.int32), "out": out[rows]}])

    def judge(self, outputs: Sequence[Tensors], options: Sequence[str], suite: int) -> Verdict:
        """``outputs`` are from `sampled`, or from a certificate that says so."""
        rows = outputs[0].get("rows") if len(outputs) == 1 else None
        if rows is None or not self._is_sample(rows):
            return Verdict((Failure(0, "rows", "signature", "they are not the sample that the seed gives"),))
        tokens, got = self.picks[rows], [{name: each for name, each in outputs[0].items() if name != "rows"}]

        def checks(call: JudgedCall) -> list[Check]:
            return [self.pool.results(call.options, call.suite).check_of(tokens)]

        verdict = self._expectation(tokens, options, suite, checks).judge(got)
        return replace(verdict, failures=tuple(self._in_the_call(verdict.failures, rows)))

    def _tokens(self, picks: Array) -> Tensors:
        return {name: array[picks] for name, array in self.pool.tokens.items()}

    def _expectation(
        self, picks: Array, options: Sequence[str], suite: int, checks: Callable[[JudgedCall], list[Check]]
    ) -> Expectation:
        layer, inputs = self.pool.weights.layer, [{**self._tokens(picks), **self.pool.weights.tensors}]
        return Expectation(layer.op, inputs, layer.attrs(layer.op), False, options, suite, checks)

    def _worst(self, out: Array, golden: Estimate) -> Array:
        """The row that comes closest to failing each of the judge's rules for a single token."""
        misfits = np.empty((WORST_ROWS, self.count))
        with np.errstate(all="ignore"):
            precision = np.where(golden.variance > 0, 1 / golden.variance, 0.0)
            for rows in blocks(self.count, out.shape[1]):
                picks, got = self.picks[rows], out[rows].astype(np.float64)
                expected = Estimate(golden.value[picks], golden.bound[picks])
                squares = (got - expected.value) ** 2 * precision[picks]
                beyond = error_over_bound(expected, got)
                misfits[:, rows] = beyond.max(axis=1), squares.mean(axis=1), squares.max(axis=1)
        worst: Array = misfits.argmax(axis=1)
        return worst

    def _is_sample(self, rows: Array) -> bool:
        if rows.dtype != np.int32 or rows.ndim != 1 or len(rows) > SAMPLED_ROWS + WORST_ROWS:
            return False
        listed: list[int] = rows.tolist()
        return listed == sorted({*listed, *self.sample}) and listed[0] >= 0 and listed[-1] < self.count

    def _in_the_call(self, failures: Iterable[Failure], rows: Array) -> Iterator[Failure]:
        for failure in failures:
            note = f"of the {len(rows)} rows that were judged" if len(rows) < self.count else ""
            if failure.index:
                row = int(rows[failure.index[0]])
                failure = replace(failure, index=(row, *failure.index[1:]))
                note = f"the token's experts are {self.pool.tokens['ids'][self.picks[row]].tolist()}"
            yield replace(failure, detail=f"{failure.detail} ({note})") if note else failure

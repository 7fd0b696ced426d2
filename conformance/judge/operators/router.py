"""TopKRouter: the ids must be a legal choice, and the weights are judged on that choice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from moespec.conformance.judge.arithmetic import Arithmetic
from moespec.conformance.judge.call import JudgedCall
from moespec.conformance.judge.choice import Ranking, exact_ties, no_ties
from moespec.conformance.judge.comparisons import Check, blocks, error_over_bound
from moespec.conformance.judge.estimate import Estimate, quotient
from moespec.conformance.judge.float_types import BFLOAT16, FLOAT16, FLOAT32, FloatType, float_type
from moespec.conformance.judge.functions import (
    DIVISION_RELATIVE,
    coarse_sigmoid_scores,
    sigmoid_scores,
    softmax_scores,
    sqrt_softplus_scores,
)
from moespec.conformance.judge.options import with_cure
from moespec.conformance.judge.verdict import CANNOT_TELL, Failure, Verdict, merge
from moespec.spec.tensors import Array, Tensors

SMALLEST_NORMALIZED_SUM = 1e-12
_SUM_ALLOWANCE = 2.0**-15
"""For a division, and for a kernel that evaluates the sigmoids of its divisor apart from the others."""
_OPTIONS = frozenset({"any_order", "any_tie", "coarse_sigmoid", "rounded_weights"})


def top_k_router(call: JudgedCall) -> list[Check]:
    return [_Routing(call)]


@dataclass
class _Routing:
    call: JudgedCall
    cures: tuple[str, ...] = ()
    """None, as it tries the options itself, on the tokens that fail."""

    def judge(self, outputs: Sequence[Tensors]) -> Verdict:
        tokens, experts = self.call.inputs["logits"].shape
        ids, weights, verdicts = outputs[0]["ids"], outputs[0]["weights"], []
        stored = float_type(self.call.inputs["logits"].dtype)
        halves = (FLOAT16, BFLOAT16) if stored == FLOAT32 else (stored,)
        holders = [each for each in halves if _holds(each, weights)]
        for rows in blocks(tokens, 4 * experts):
            verdicts.append(self._judge_block(rows, ids[rows], weights[rows], holders))
            if not verdicts[-1].passed:
                break
        # Some rows with scores too small to fix their weights are usual. All of them are no test.
        swallowed = verdicts[0].swallowed if verdicts and all(each.swallowed for each in verdicts) else ()
        return replace(merge(verdicts), swallowed=swallowed)

    def _judge_block(self, rows: slice, ids: Array, weights: Array, holders: list[FloatType]) -> Verdict:
        def verdict_with(more: frozenset[str]) -> Verdict:
            call = replace(self.call, options=self.call.options | more)
            return _Block(call, rows, holders * ("rounded_weights" in call.options)).judge(ids, weights)

        return with_cure(
            verdict_with(frozenset()), _OPTIONS - self.call.options, lambda more: verdict_with(more).passed
        )


class _Block:
    def __init__(self, call: JudgedCall, rows: slice, rounded_to: list[FloatType]) -> None:
        """The finished weights may have been rounded to any one of ``rounded_to``."""
        self.call, self.attrs, self.start, self.rounded_to = call, call.attrs, rows.start, rounded_to
        logits = call.inputs["logits"][rows].astype(np.float64)
        bias = call.inputs.get("bias", np.zeros(logits.shape[1])).astype(np.float64)
        self.best = 2 if self.attrs["group_score"] == "top2_sum" else 1
        self.specified = np.isfinite(logits.max(axis=1)) & (self.best * np.abs(bias).max() <= FLOAT32.largest)
        logits[~self.specified] = 0
        bias = np.broadcast_to(np.where(np.isfinite(bias), bias, 0), logits.shape)
        sigmoid = (
            coarse_sigmoid_scores if "coarse_sigmoid" in call.options or call.suite < 2 else sigmoid_scores
        )
        score = {"softmax": softmax_scores, "sigmoid": sigmoid, "sqrt_softplus": sqrt_softplus_scores}
        stored = float_type(call.inputs["logits"].dtype)
        self.scores = Estimate(*score[self.attrs["score"]](logits, stored))
        self.given = call.inputs["given_ids"][rows] if "given_ids" in call.inputs else None
        if self.attrs["bias_on_logits"]:
            self.selection = logits + bias
            low, high = _biased_logits(logits, bias, stored)
        else:
            self.selection = self.scores.value + bias
            doubt = self.scores.bound + FLOAT32.unit * np.abs(self.selection) + FLOAT32.tiny
            low, high = self.selection - doubt, self.selection + doubt
        ties = no_ties(logits.shape) if "any_tie" in call.options else exact_ties(logits, bias)
        self.ranking = Ranking(low, high, ties)

    def judge(self, ids: Array, weights: Array) -> Verdict:
        if failure := next(self._illegal_choices(ids), None):
            return Verdict((failure,))
        golden, unnormalized = self._weights(ids)
        got = weights.astype(np.float64)
        highest = self.attrs["scale"] * (1 + 2**-20)
        highest = max([highest, *(each.nearest_up(np.array([highest]))[0] for each in self.rounded_to)])
        golden = _rounded(golden, self.rounded_to)
        ratios = error_over_bound(golden, got)
        ratios[unnormalized] = np.where((got >= 0) & (got <= highest), 0, np.inf)[unnormalized]
        # A softplus has no upper bound, so its product with the scale can overflow.
        self.specified &= ~np.isnan(golden.value).any(axis=1)
        ratios[~self.specified] = 0
        token, slot = map(int, np.unravel_index(ratios.argmax(), ratios.shape))
        causes = [
            (
                not self.specified.all(),
                "some tokens are unspecified (a non-finite input) and were not judged",
            ),
            ((unnormalized & self.specified).any(), "some tokens' scores are too small to fix their weights"),
        ]
        notes = tuple(f"weights: {cause}" for applies, cause in causes if applies)
        if ratios[token, slot] <= 1:
            failures = tuple(islice(self._wrong_sums(got, self.specified & ~unnormalized), 1))
            return Verdict(
                failures, float(ratios[token, slot]), notes=notes, swallowed=self._swallowed(golden, got)
            )
        detail = f"this is not the weight of expert {ids[token, slot]}, which the backend chose for the slot"
        if unnormalized[token]:
            detail = "the scores are too small to normalise, but each weight must lie between 0 and scale"
        figures = (float(each[token, slot]) for each in (golden.value, got, golden.bound))
        failure = Failure(0, "weights", "hard bound", detail, (self.start + token, slot), *figures)
        return Verdict((failure,), float(ratios[token, slot]))

    def _swallowed(self, golden: Estimate, got: Array) -> tuple[Failure, ...]:
        judged = self.specified if self.given is None else self.specified & (self.given >= 0).any(axis=1)
        sizes, errors = (np.linalg.norm(each, axis=1)[judged] for each in (golden.value, got - golden.value))
        if not (len(sizes) and (errors >= sizes / 2).all()):
            return ()
        detail = "every token has lost its weights, which scores this small permit; raise the logits"
        return (Failure(0, "weights", CANNOT_TELL, detail),)

    def _wrong_sums(self, got: Array, judged: Array) -> Iterator[Failure]:
        """A coarse sigmoid can leave each normalised weight wide open, but not their sum."""
        adds_up = self.attrs["normalize"] and not self.attrs["epsilon"]
        if self.call.suite < 2 or not (adds_up and self.attrs["score"] == "sigmoid"):
            return
        scale, sums = self.attrs["scale"], got.sum(axis=1)
        bound = scale * (got.shape[1] * FLOAT32.unit + _SUM_ALLOWANCE) + got.shape[1] * FLOAT32.tiny
        roundings = [(scale + bound) * each.unit + got.shape[1] * each.tiny for each in self.rounded_to]
        bound += max(roundings, default=0)
        for token in np.flatnonzero(judged & (np.abs(sums - scale) > bound)):
            detail, index = "a token's normalised weights must add up to scale", (self.start + int(token),)
            yield Failure(0, "weights", "hard bound", detail, index, scale, float(sums[token]), bound)

    def _illegal_choices(self, ids: Array) -> Iterator[Failure]:
        """Take the first only: each test assumes that the earlier ones found nothing."""
        if self.given is not None:
            for token, slot in np.argwhere(ids != self.given):
                index, figures = (
                    (self.start + int(token), int(slot)),
                    (self.given[token, slot], ids[token, slot]),
                )
                yield Failure(
                    0, "ids", "exact", "given ids pass through unchanged", index, *map(int, figures)
                )
            return
        tokens, experts = self.selection.shape
        for token, slot in np.argwhere((ids < 0) | (ids >= experts)):
            yield self._failure(ids, token, slot, f"an id must be in [0, {experts})")
        slot_of = np.full((tokens, experts), -1)
        np.put_along_axis(slot_of, ids, np.arange(ids.shape[1]), axis=1)
        for token, slot in np.argwhere(np.take_along_axis(slot_of, ids, axis=1) != np.arange(ids.shape[1])):
            yield self._failure(ids, token, slot, "a token's ids must be distinct")

        chosen, groups = slot_of >= 0, self.attrs["num_groups"]
        passed_over = (self.ranking.with_betters(chosen) & ~chosen).reshape(tokens, groups, -1)
        used, shunned = (
            np.asarray(each.any(axis=2)) for each in (chosen.reshape(tokens, groups, -1), passed_over)
        )
        skipped = (passed_over & used[:, :, None]).reshape(tokens, experts)
        for token, expert in np.argwhere(skipped & self.specified[:, None]):
            yield self._misplaced(ids, token, expert)
        if groups > 1:
            legal = self._group_ranking().allows(used, shunned, self.attrs["top_groups"])
            for token in np.flatnonzero(~legal & self.specified):
                detail = (
                    f"experts {ids[token].tolist()} are not the best of any legal choice of the "
                    f"{self.attrs['top_groups']} best groups; "
                    f"they lie in groups {np.flatnonzero(used[token]).tolist()}"
                )
                yield Failure(0, "ids", "legal choice", detail, (self.start + int(token),))

        if "any_order" in self.call.options:
            return
        low, high, tie = (np.take_along_axis(each, ids, axis=1) for each in self.ranking)
        late = low > np.minimum.accumulate(high, axis=1)
        by_tie = np.argsort(tie, axis=1, kind="stable")
        same = np.diff(np.take_along_axis(tie, by_tie, axis=1)) == 0
        token, place = np.nonzero(same & (np.diff(np.take_along_axis(ids, by_tie, axis=1)) < 0))
        late[token, by_tie[token, place + 1]] = True
        for token, slot in np.argwhere(late & self.specified[:, None]):
            yield self._misplaced(ids, token, ids[token, slot])

    def _misplaced(self, ids: Array, token: int, expert: int) -> Failure:
        """The failure at the first slot whose expert should have come after ``expert``."""
        (low, high, tie), row = (each[token] for each in self.ranking), ids[token]
        tied = (tie[row] == tie[expert]) & (row > expert)
        slot = int(np.argmax(tied | (high[row] < low[expert])))
        scores = self.selection[token]
        why = f"its selection score is {scores[expert]:.9g} against {scores[row[slot]]:.9g}"
        if tied[slot]:
            why = "they tie exactly, and ties go to the lower index"
        return self._failure(ids, token, slot, f"expert {expert} must come before expert {row[slot]}: {why}")

    def _failure(self, ids: Array, token: int, slot: int, detail: str) -> Failure:
        index = (self.start + int(token), int(slot))
        return Failure(0, "ids", "legal choice", detail, index, got=int(ids[token, slot]))

    def _group_ranking(self) -> Ranking:
        shape = (len(self.selection), self.attrs["num_groups"], -1)
        best = self.best
        order = np.argsort(-self.selection.reshape(shape), axis=2, kind="stable")
        low, high, tie = (np.take_along_axis(each.reshape(shape), order, axis=2) for each in self.ranking)
        # Two groups tie exactly if the same inputs compete for their best places.
        competes = high >= low[:, :, :best].min(axis=2, keepdims=True)
        # A further copy of the last of them changes nothing, unless it could displace a different first.
        first, last, rest = np.s_[:, :, :1], np.s_[:, :, best - 1 : best], np.s_[:, :, best:]
        displaces = (tie[first] != tie[last]) & (high[rest] >= low[first])
        competes[rest] &= (tie[rest] != tie[last]) | displaces
        rivals = np.sort(np.where(competes, tie, -1), axis=2)[:, :, -int(competes.sum(axis=2).max()) :]
        least, most = (np.sort(each, axis=2)[:, :, -best:].sum(axis=2) for each in (low, high))
        doubt = FLOAT32.unit * np.maximum(np.abs(least), np.abs(most))
        return Ranking(least - doubt, most + doubt, exact_ties(*rivals.transpose(2, 0, 1)))

    def _weights(self, ids: Array) -> tuple[Estimate, Array]:
        """The weights of the given experts, and which tokens' sums are too small to divide by."""
        scores = self.scores.arranged(lambda each: np.take_along_axis(each, ids, axis=1) * (ids >= 0))
        unnormalized, epsilon = np.zeros(len(ids), bool), self.attrs["epsilon"]
        if self.attrs["normalize"]:
            low, high = np.maximum(scores.value - scores.bound, 0), scores.reach
            least, total, most = (
                each.sum(axis=1, keepdims=True) + epsilon for each in (low, scores.value, high)
            )
            unnormalized = (least[:, 0] < SMALLEST_NORMALIZED_SUM) & (not epsilon)
            share = quotient(scores.value, total)
            highest, lowest = quotient(high, high + (least - low)), quotient(low, low + (most - high))
            rounding = (
                highest * ((ids.shape[1] + bool(epsilon)) * FLOAT32.unit + DIVISION_RELATIVE) + FLOAT32.tiny
            )
            scores = Estimate(share, np.maximum(highest - share, share - lowest) + rounding)
        return scores.times(Estimate(np.array(self.attrs["scale"]))), unnormalized


def _holds(target: FloatType, weights: Array) -> bool:
    """Weights that the type cannot hold have not been rounded to it."""
    finite = weights[np.isfinite(weights)].astype(np.float64)
    return bool(((target.nearest(finite) == finite) & (np.abs(finite) <= target.largest)).all())


def _rounded(weights: Estimate, targets: list[FloatType]) -> Estimate:
    """The widest bound that one rounding leaves. A weight that may overflow is unspecified."""
    value, bound = weights.value, weights.bound
    for rounded in (Arithmetic(target).round(weights, "weight") for target in targets):
        value, bound = np.where(np.isnan(rounded.value), np.nan, value), np.maximum(bound, rounded.bound)
    return Estimate(value, bound)


def _biased_logits(logits: Array, bias: Array, stored: FloatType) -> tuple[Array, Array]:
    """The interval of each sum. Those past float32's range are infinite alike, as a logit of -inf is."""
    sums, largest = np.maximum(logits + bias, -4 * FLOAT32.largest), FLOAT32.largest
    doubt = FLOAT32.unit * np.abs(sums) + np.abs(np.where(np.abs(logits) < stored.tiny, logits, 0))
    low, high = sums - doubt - 2 * FLOAT32.tiny, sums + doubt + 2 * FLOAT32.tiny
    return np.where(low < -largest, -np.inf, np.minimum(low, largest)), np.maximum(high, -largest)

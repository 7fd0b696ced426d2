"""ExpertChoiceMoE. The backend's choice of tokens is not an output, so it is read from ``out``."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from moespec.conformance.judge.arithmetic import Arithmetic, common_factor
from moespec.conformance.judge.bounded import Bounded
from moespec.conformance.judge.call import JudgedCall
from moespec.conformance.judge.choice import Ranking, exact_ties, no_ties
from moespec.conformance.judge.comparisons import Check, blocks, error_over_bound
from moespec.conformance.judge.estimate import Estimate, side_by_side
from moespec.conformance.judge.float_types import FLOAT16
from moespec.conformance.judge.functions import activation, softmax_scores
from moespec.conformance.judge.statistics import mean_square_limit
from moespec.conformance.judge.verdict import Failure, Verdict
from moespec.conformance.judge.witnesses import Wary
from moespec.spec.tensors import Array, Tensors
from .slots import Slots, bias_rows, stored_matrices

DENOMINATOR_EPSILON = 1e-6
"""What a kernel may add to the softmax's denominator, which is at least 1."""


def expert_choice_moe(call: JudgedCall) -> list[Check]:
    return [_ExpertChoice(call)]


class _ExpertChoice:
    """Choices are bool [B*S, E]. A pair that is neither ``picked`` nor ``refused`` may be either."""

    def __init__(self, call: JudgedCall) -> None:
        self.call = replace(call, exact=False)
        x, gate = call.inputs["x"], call.inputs["gate"].astype(np.float64)
        self.batch, self.length, self.experts = gate.shape
        self.capacity = self.length // 16 if call.attrs["capacity"] == -1 else call.attrs["capacity"]
        self.x, self.arithmetic = x.reshape(-1, x.shape[2]), call.arithmetic(x)
        self.poisoned = ~np.asarray(np.isfinite(gate).all(axis=(1, 2)) & np.isfinite(x).all(axis=(1, 2)))
        gate[self.poisoned] = 0
        self.gate = gate
        scores, bound = softmax_scores(gate.reshape(-1, self.experts), self.arithmetic.storage)
        bound += DENOMINATOR_EPSILON * scores
        self.probabilities = Estimate(scores, bound, bound**2)
        self._weights = call.inputs["bmm0"].size
        self._checks: dict[bytes, Bounded] = {}

    @property
    def cures(self) -> tuple[str, ...]:
        tied = len(self.x) and (self._ranking.tie != np.arange(self.length)).any()
        return (
            *(["any_tie"] if tied else []),
            *(name for each in self._checks.values() for name in each.cures),
        )

    def judge(self, outputs: Sequence[Tensors]) -> Verdict:
        if not len(self.x):
            return Verdict(notes=("out has no element, so only its dtype and shape were checked",))
        picked, refused = (self._by_token(each) for each in self._ranking.certainties(self.capacity))
        free = np.repeat(self.poisoned, self.length)
        picked[free], refused[free] = False, True
        verdict, unspecified = self._judge_choice(outputs, picked, refused, self.poisoned)
        if verdict.passed:
            return verdict
        overflowing = self._overflowing_sequences(picked, refused, unspecified)
        if not overflowing.any():
            return verdict
        return self._judge_choice(outputs, picked, refused, self.poisoned | overflowing)[0]

    def _judge_choice(
        self, outputs: Sequence[Tensors], picked: Array, refused: Array, free: Array
    ) -> tuple[Verdict, Array]:
        """Also which tokens are unspecified."""
        got, picked, refused = outputs[0]["out"].reshape(self.x.shape), picked.copy(), refused.copy()
        doubtful = np.flatnonzero(~(picked | refused).all(axis=1))
        for block in blocks(len(doubtful), self._cost(refused), self._weights):
            tokens = doubtful[block]
            picked[tokens], refused[tokens] = self._read_choice(
                tokens, picked[tokens], refused[tokens], got[tokens]
            )
        key = picked.tobytes() + refused.tobytes() + free.tobytes()
        if key not in self._checks:
            model = partial(self._model, picked, refused, np.repeat(free, self.length))
            self._checks[key] = self.call.bounded(
                "out",
                self.x,
                model,
                count=len(self.x),
                cost=self._cost(refused),
                weights=self._weights,
                depth=max(self.call.inputs["bmm0"].shape[1:]),
            )
        verdict, unspecified = self._checks[key].judge(outputs), self._checks[key].unspecified
        legal = self._ranking.allows(self._by_expert(picked), self._by_expert(refused), self.capacity)
        illegal = np.argwhere(~legal.reshape(self.batch, self.experts) & ~free[:, None])
        if not (verdict.passed and len(illegal)):
            return verdict, unspecified
        sequence, expert = map(int, illegal[0])
        taken = np.flatnonzero(picked.reshape(self.gate.shape)[sequence, :, expert]).tolist()
        detail = f"expert {expert} took tokens {taken}, which cannot be its {self.capacity} most probable"
        return replace(
            verdict, failures=(Failure(0, "out", "legal choice", detail, (sequence,)),)
        ), unspecified

    @cached_property
    def _ranking(self) -> Ranking:
        """A row for each sequence and expert. A kernel may rank probabilities that it has rounded."""
        storage, p = self.arithmetic.storage, self.probabilities
        low, high = p.value - p.bound, p.value + p.bound
        # Rounding can make two scores equal, but cannot swap them, so it widens only the upper end.
        top = storage.nearest_up(high)
        high = np.maximum(top + storage.spacing(top) / 2, storage.tiny)
        any_tie = "any_tie" in self.call.options
        ties = no_ties(self.gate.shape[:2]) if any_tie else exact_ties(*self.gate.transpose(2, 0, 1))
        return Ranking(self._by_expert(low), self._by_expert(high), np.repeat(ties, self.experts, axis=0))

    def _read_choice(self, tokens: Array, picked: Array, refused: Array, got: Array) -> tuple[Array, Array]:
        """Settle each open pair for which only one answer fits the hard bound, until no more can be."""
        terms, experts = self._terms(self.arithmetic, tokens, refused)
        got = got.astype(np.float64)
        taken, left = (np.take_along_axis(each, experts, axis=1) for each in (picked, refused))

        def fits(rows: Array, taken: Array, left: Array) -> Array:
            golden = self._sum(self.arithmetic, tokens[rows], terms[rows], taken, left)
            return np.asarray((error_over_bound(golden, got[rows]) <= 1).all(axis=1))

        progress = True
        while progress:
            progress = False
            for slot in np.flatnonzero(~(taken | left).all(axis=0)):
                rows = np.flatnonzero(~(taken | left)[:, slot])
                this = np.arange(taken.shape[1]) == slot
                with_it, without = (
                    fits(rows, taken[rows] | this, left[rows]),
                    fits(rows, taken[rows], left[rows] | this),
                )
                # If neither fits, settling it either way lets the hard bound name the element.
                taken[rows, slot], left[rows, slot] = ~without, without & ~with_it
                progress |= not (with_it & without).all()
        if self.call.suite >= 2 and (still_open := ~(taken | left)).any():
            whole = self._sum(self.arithmetic, tokens, terms, ~left, left)
            missing, known = _shares(terms.value * still_open[:, :, None], whole, got)
            taken, left = taken | (known & (missing < 0.5)), left | (known & (missing >= 0.5))
        np.put_along_axis(picked, experts, taken, axis=1)
        np.put_along_axis(refused, experts, left, axis=1)
        return picked, refused

    def _model(
        self, picked: Array, refused: Array, free: Array, arithmetic: Arithmetic, block: slice
    ) -> list[Estimate]:
        tokens = np.arange(block.start, block.stop)
        terms, experts = self._terms(arithmetic, tokens, refused[block])
        taken, left = (np.take_along_axis(each[block], experts, axis=1) for each in (picked, refused))
        golden = self._sum(arithmetic, tokens, terms, taken, left)
        return [golden.widened(np.where(free[block, None], np.nan, 0.0), np.zeros(()))]

    def _terms(self, arithmetic: Arithmetic, tokens: Array, refused: Array) -> tuple[Estimate, Array]:
        """Every term that the tokens may get, [tokens, slots, H], and the expert of each slot."""
        inputs = self.call.inputs
        experts = np.argsort(refused, axis=1, kind="stable")[:, : max(1, (~refused).sum(axis=1).max())]
        slots = Slots.of(experts, ~np.take_along_axis(refused, experts, axis=1))

        def layer(number: int, rows: Estimate) -> Estimate:
            matrices = stored_matrices(arithmetic, inputs[f"bmm{number}"].swapaxes(1, 2))
            return arithmetic.dot(
                rows, slots.expert, matrices, bias_rows(arithmetic, inputs[f"bias{number}"], slots.expert)
            )

        z = layer(0, arithmetic.read(self.x[tokens[slots.token]]))
        h = arithmetic.round(arithmetic.activate(z, activation(self.call.attrs["act_type"])), "activation")
        weight = common_factor(
            arithmetic.round(self.probabilities[tokens[slots.token], slots.expert], "weight")
        )
        return slots.by_token(arithmetic.round(layer(1, h).times(weight), "term")), experts

    def _sum(
        self, arithmetic: Arithmetic, tokens: Array, terms: Estimate, taken: Array, left: Array
    ) -> Estimate:
        """The residual plus the terms. One neither taken nor left is anything from 0 to itself."""
        value, bound, variance, shared = (np.where(left[:, :, None], 0.0, each) for each in terms.fields())
        half = np.where((taken | left)[:, :, None], 0.0, value / 2)
        terms = Estimate(value - half, bound + np.abs(half), variance + half**2, shared + half**2)
        return arithmetic.total(side_by_side([arithmetic.read(self.x[tokens])[:, None], terms]))

    def _overflowing_sequences(self, picked: Array, refused: Array, unspecified: Array) -> Array:
        """Overflow in one token leaves its whole sequence unspecified."""
        overflows = unspecified | ~(picked | refused).all(axis=1)
        wary = self.call.suite >= 2 and self.arithmetic.storage == FLOAT16  # A loose bound is no overflow.
        for arithmetic in (self.arithmetic, Wary(self.arithmetic)) if wary else (self.arithmetic,):
            suspects = np.flatnonzero(overflows)
            for block in blocks(len(suspects), self._cost(refused), self._weights):
                tokens = suspects[block]
                terms, experts = self._terms(arithmetic, tokens, refused[tokens])
                left = np.take_along_axis(refused[tokens], experts, axis=1)
                whole = self._sum(arithmetic, tokens, terms, ~left, left)
                overflows[tokens] = ~np.isfinite(whole.reach).all(axis=1)
        return np.asarray(overflows.reshape(self.batch, self.length).any(axis=1) & ~self.poisoned)

    def _cost(self, refused: Array) -> int:
        return int((1 + (~refused).sum(axis=1).max()) * max(self.call.inputs["bmm0"].shape[1:]))

    def _by_expert(self, pairs: Array) -> Array:
        return pairs.reshape(self.gate.shape).swapaxes(1, 2).reshape(-1, self.length)

    def _by_token(self, pairs: Array) -> Array:
        return pairs.reshape(self.batch, self.experts, self.length).swapaxes(1, 2).reshape(-1, self.experts)


def _shares(terms: Array, whole: Estimate, got: Array) -> tuple[Array, Array]:
    """By least squares, what share of each term [tokens, slots, H] is missing, and where that is known.

    Wide layers have hard bounds larger than a term. A share is known to within a half if errors that pass the
    test of token variance, at its most lenient, cannot move it that far.
    """
    weight = np.nan_to_num(whole.variance**-0.5, nan=0, posinf=0)
    terms, lack = (np.nan_to_num(each) for each in (terms * weight[:, None], (whole.value - got) * weight))
    gram = terms @ terms.mT
    # The ridge leaves the share of an absent term, or of one that others can stand in for, unknown.
    ridge = 1e-3 + 1e-12 * np.trace(gram, axis1=1, axis2=2)[:, None, None]
    inverse = np.linalg.inv(gram + ridge * np.eye(gram.shape[1]))
    energy = got.shape[1] * mean_square_limit(1, len(got))
    known = np.diagonal(inverse, axis1=1, axis2=2) * energy < 0.25
    return (inverse @ (terms @ lack[:, :, None]))[:, :, 0], known

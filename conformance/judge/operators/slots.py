"""What the operators with a weighted sum over slots have in common."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from moespec.conformance.judge.arithmetic import Arithmetic
from moespec.conformance.judge.estimate import Estimate
from moespec.conformance.judge.matrices import Matrices
from moespec.spec.tensors import Array


@dataclass(frozen=True)
class Slots:
    """The slots of a block of tokens that add something, sorted by expert."""

    token: Array
    slot: Array
    expert: Array
    shape: tuple[int, ...]

    @classmethod
    def of(cls, experts: Array, active: Array) -> "Slots":
        token, slot = np.nonzero(active)
        order = np.argsort(experts[token, slot], kind="stable")
        return cls(token[order], slot[order], experts[token, slot][order], active.shape)

    def of_busiest(self, count: int) -> "Slots":
        """The slots of the ``count`` experts that have the most."""
        experts, loads = np.unique(self.expert, return_counts=True)
        kept = np.isin(self.expert, experts[np.argsort(-loads, kind="stable")[:count]])
        return self._only(kept)

    def in_groups(self, least: int) -> list["Slots"]:
        """Whole experts together, with at least ``least`` slots in each group but the last."""
        cuts = [0]
        for start in (np.flatnonzero(np.diff(self.expert)) + 1).tolist():
            if start - cuts[-1] >= least:
                cuts.append(start)
        return [self._only(slice(*ends)) for ends in pairwise([*cuts, len(self.expert)])]

    def _only(self, kept: Array | slice) -> "Slots":
        return Slots(self.token[kept], self.slot[kept], self.expert[kept], self.shape)

    def pick(self, per_slot: Array) -> Array:
        picked: Array = per_slot[self.token, self.slot]
        return picked

    def by_token(self, terms: Estimate) -> Estimate:
        """[tokens, slots, width], with exact zeros in the slots that add nothing."""

        def spread(rows: Array) -> Array:
            result = np.zeros((*self.shape, rows.shape[1]))
            result[self.token, self.slot] = rows
            return result

        # Slots that repeat an expert repeat its errors, which then add up instead of cancelling.
        _, pair, repeats = np.unique(
            self.expert.astype(np.int64) * self.shape[0] + self.token, return_inverse=True, return_counts=True
        )
        if len(repeats) < len(pair):
            times = repeats[pair, None]
            terms = replace(terms, variance=terms.variance * times, shared=terms.shared * times)
        return terms.arranged(spread)


def stored_matrices(arithmetic: Arithmetic, weights: Array) -> Matrices:
    """From float weights [experts, results, depth]."""
    return Matrices(weights.shape[1], lambda expert, results: arithmetic.read(weights[expert, results]))


def bias_rows(arithmetic: Arithmetic, bias: Array | None, experts: Array) -> Estimate | None:
    """Each row's bias, from [experts, width] or [experts, 1, width]."""
    return None if bias is None else arithmetic.read(bias.reshape(len(bias), -1)[experts])


def unless_poisoned(result: Estimate, x: Array) -> Estimate:
    """A token with a non-finite value is unspecified, even if none of its slots reads it."""
    poisoned = ~np.isfinite(x).all(axis=1, keepdims=True)
    return result.widened(np.where(poisoned, np.nan, 0.0), np.zeros(()))

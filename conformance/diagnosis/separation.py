"""Finding a short condition that sets some cases apart from others, and refusing one that chance could give.

Saying which P of N cases failed takes log2 C(N, P) bits. A condition is worth what it saves of those, less
the bits that it takes to name. If failures fell at random, the chance that any condition at all is worth m
bits would be at most 2^-m, since the prices of all conditions form a prefix code.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from typing import TypeAlias

import numpy as np

from moespec.spec.tensors import Array
from .atoms import Atoms

# Atoms, by their numbers, that all hold.
Term: TypeAlias = tuple[int, ...]

MIN_WORTH = 7.0
# What a term must add to the others, so that a sound description does not carry a chance one along.
_MIN_TERM_WORTH = 3.0
_TERM_BITS = 1.0
_AND_BITS = 2.0
_MAX_ATOMS = 3
_MAX_TERMS = 10
_BEAM = 8


@dataclass(frozen=True)
class Separation:
    """Most cases that meet one of ``terms`` fail. The other failures all meet ``rest``, if it is set."""

    terms: tuple[Term, ...] = ()
    rest: Term = ()
    worth: float = 0.0


class Separator:
    """Sets of cases are arrays of truth values outside this class, and of 64-bit words inside it."""

    def __init__(self, atoms: Atoms) -> None:
        self._atoms = atoms
        self._words = _packed(atoms.met)
        self._log_factorials = np.cumsum(np.log2(np.arange(atoms.met.shape[1] + 1).clip(1)))

    def meeting(self, *terms: Term) -> Array:
        """The cases that meet any of the terms."""
        none = np.zeros(self._atoms.met.shape[1], bool)
        return reduce(np.logical_or, (self._atoms.met[list(term)].all(0) for term in terms), none)

    def price(self, *terms: Term) -> float:
        return sum(
            self._atoms.bits[list(term)].sum() + _TERM_BITS + _AND_BITS * (len(term) - 1) for term in terms
        )

    def could_tell(self, failed: Array, others: Array) -> bool:
        """Whether there are enough cases for a condition of the usual price."""
        return bool(self._choose(failed.sum() + others.sum(), failed.sum()) >= MIN_WORTH + 12)

    def exactly(self, failed: Array, others: Array) -> Separation | None:
        """Terms that every failed case meets, and no other."""
        found = self._cover(_packed(failed), _packed(others), 1.0)
        whole = found.worth >= MIN_WORTH and np.array_equal(
            self.meeting(*found.terms) & (failed | others), failed
        )
        return found if whole else None

    def best(self, failed: Array, others: Array) -> Separation:
        """A wrong result shows only on some values, so a term may be met by passes too."""
        bad, good = _packed(failed), _packed(others)
        candidates = [Separation()]
        for found in (self._cover(bad, good, 1.0), self._cover(bad, good, 0.5), Separation()):
            left = ~self._union(found.terms)
            rest, worth = self._best_term(bad & left, good & left, None)
            if worth >= MIN_WORTH:
                found = Separation(found.terms, rest, found.worth + worth)
            if found.worth >= MIN_WORTH:
                candidates.append(found)
        return max(candidates, key=lambda each: each.worth)

    def _cover(self, bad: Array, good: Array, purity: float) -> Separation:
        """Take terms greedily, choose each anew given the others, and drop those that do not pay."""
        terms: list[Term] = []

        def given(others: list[Term]) -> tuple[Array, Array]:
            left = ~self._union(tuple(others))
            return bad & left, good & left

        while len(terms) < _MAX_TERMS:
            term, worth = self._best_term(*given(terms), purity)
            # One of several causes may pay only once the others are known.
            if worth < -MIN_WORTH:
                break
            terms.append(term)
        for place in range(len(terms) * (len(terms) > 1)):
            terms[place] = (
                self._best_term(*given(terms[:place] + terms[place + 1 :]), purity)[0] or terms[place]
            )
        for place, term in enumerate(terms):
            terms[place] = self._pruned(term, *given(terms[:place] + terms[place + 1 :]))
        while terms:
            added = [self._worth(term, *given(terms[:at] + terms[at + 1 :])) for at, term in enumerate(terms)]
            if min(added) >= _MIN_TERM_WORTH:
                break
            del terms[int(np.argmin(added))]
        total = sum(self._worth(term, *given(terms[:at])) for at, term in enumerate(terms))
        return Separation(tuple(terms), (), total)

    def _best_term(self, bad: Array, good: Array, purity: float | None) -> tuple[Term, float]:
        """A beam search. The share ``purity`` of its cases must fail, or with None, all failures meet it."""
        best: tuple[Term, float] = (), -np.inf
        failures, passes = int(_count(bad)), int(_count(good))
        beam: list[Term] = [()] if failures and passes and len(self._words) else []
        for _ in range(_MAX_ATOMS):
            ahead: dict[Term, float] = {}
            for term in beam:
                inside = self._intersection(term)
                hit, stray = (_count(self._words & (each & inside)) for each in (bad, good))
                worth = self._saved(hit, stray, failures, passes) - self._atoms.bits
                worth -= self.price(term) + _AND_BITS if term else _TERM_BITS
                worth[self._atoms.clashing(term)] = -np.inf
                if purity is None:
                    worth[hit < failures] = -np.inf
                fit = np.where(hit >= (purity or 0) * (hit + stray), worth, -np.inf)
                if fit[at := int(fit.argmax())] > best[1] + 1e-9:
                    best = (*term, at), float(fit[at])
                # One atom of each subject, or near thresholds would fill the beam.
                order = np.argsort(-np.where(stray > 0, worth, -np.inf), kind="stable")
                firsts = np.sort(np.unique(self._atoms.subjects[order], return_index=True)[1])[:_BEAM]
                for atom in order[firsts].tolist():
                    if stray[atom] and worth[atom] > -np.inf:
                        ahead[tuple(sorted((*term, atom)))] = float(worth[atom])
            beam = sorted(ahead, key=ahead.__getitem__, reverse=True)[:_BEAM]
        return tuple(sorted(best[0])), best[1]

    def _pruned(self, term: Term, bad: Array, good: Array) -> Term:
        """Without the atoms that chance could give, such as one that only excuses a stray pass."""
        while len(term) > 1:
            shorter = max(combinations(term, len(term) - 1), key=lambda each: self._worth(each, bad, good))
            if self._worth(term, bad, good) - self._worth(shorter, bad, good) >= MIN_WORTH:
                break
            term = shorter
        return term

    def _worth(self, term: Term, bad: Array, good: Array) -> float:
        inside = self._intersection(term)
        saved = self._saved(_count(bad & inside), _count(good & inside), int(_count(bad)), int(_count(good)))
        return float(saved - self.price(term))

    def _saved(self, hit: Array, stray: Array, failures: int, passes: int) -> Array:
        """The bits saved by a condition that ``hit`` failures and ``stray`` passes meet."""
        met, total = hit + stray, failures + passes
        most = np.minimum(met, failures)
        # Saying how many of them failed takes one bit if it is as many as can be.
        count_bits = 1 + np.where(hit == most, 0, np.log2(np.maximum(most, 1)))
        left = self._choose(met, hit) + self._choose(total - met, failures - hit) + count_bits
        return np.where(hit * passes > stray * failures, self._choose(total, failures) - left, -np.inf)

    def _choose(self, n: Array | int, k: Array | int) -> Array:
        logs = self._log_factorials
        return np.asarray(logs[n] - logs[k] - logs[np.subtract(n, k)])

    def _intersection(self, term: Term) -> Array:
        return np.asarray(np.bitwise_and.reduce(self._words[list(term)]))

    def _union(self, terms: tuple[Term, ...]) -> Array:
        return reduce(
            np.bitwise_or, map(self._intersection, terms), np.zeros(self._words.shape[1], np.uint64)
        )


def _packed(truths: Array) -> Array:
    padding = [(0, 0)] * (truths.ndim - 1) + [(0, -truths.shape[-1] % 64)]
    return np.packbits(np.pad(truths, padding), axis=-1).view(np.uint64)


def _count(words: Array) -> Array:
    return np.asarray(np.bitwise_count(words).sum(-1, dtype=np.int64))

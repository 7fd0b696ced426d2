"""A run's failures in groups: by operator, by symptom, and by what sets them apart from the other cases."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from moespec.conformance.cases import Case
from moespec.conformance.cases.conditions import variables
from moespec.conformance.results import CaseResult
from moespec.spec.registry import operator
from moespec.spec.schema import Operator
from moespec.spec.tensors import Array
from moespec.text import one_of, shorten
from .atoms import Atoms
from .separation import Separation, Separator, Term
from .symptoms import FAULTY, RAISED, Symptom, own_words, symptom_of

# Past so many wordings of one exception, or symptoms of one operator, the words are taken to be noise.
_MAX_WORDINGS = 16
_MAX_SYMPTOMS = 40
# A limit is advised if it gives up at most one pass for so many of the group's cases.
_CASES_PER_LOST_PASS = 10
# A condition that fits as well is named if it is not much more far-fetched.
_RIVAL_BITS = 3
# Errors that report damage, and are no refusal.
_DAMAGE = re.compile(r"modified its input|illegal (memory|address)|misaligned address|device-side assert")
_DEEDS = {
    "wrong": "gave a wrong result",
    "stale": "gave a wrong result after other calls",
    "accepted": "broke a constraint and got no refusal",
    "modified": "had an input modified",
    "malformed": "gave malformed outputs",
    "exception": "raised",
    "unsupported": "raised",
    "crash": "crashed the worker",
    "timeout": "passed the time limit",
    "memory": "passed the memory limit",
}
_CALLS = {
    "views": " with strided rows",
    "rotated": " on other values of the same shapes",
    "again": " when run again",
}


@dataclass(frozen=True)
class Group:
    """``cases`` begin with the best example, and all meet ``condition``, which is empty if none was found.

    ``finding`` says that in words, with how exact it is. ``advice`` says to add ``limits``, and to take
    ``dtypes`` out of `supports`. ``bounds`` are limits that keep a call out of other groups of this symptom.
    """

    op: str
    symptom: Symptom
    cases: list[CaseResult]
    title: str
    finding: str = ""
    condition: str = ""
    advice: str = ""
    limits: list[str] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    bounds: list[str] = field(default_factory=list)

    @property
    def example(self) -> CaseResult:
        return self.cases[0]

    @property
    def status(self) -> str:
        """Waived only if every case is."""
        return self.example.status


def failure_groups(cases: Sequence[Case], results: Sequence[CaseResult], opset: int) -> list[Group]:
    """The largest come first, and the waived last. A result that is of none of the cases is left out."""
    by_id = {case.id: case for case in cases}
    tried: dict[tuple[str, bool], list[CaseResult]] = {}
    for result in results:
        if (case := by_id.get(result.id)) and (result.status == "passed" or result.cause in _DEEDS):
            tried.setdefault((case.op, bool(case.breaks)), []).append(result)
    groups: list[Group] = []
    for (op, invalid), own in tried.items():
        if invalid:
            groups += _of_invalid_calls(op, own)
        elif any(result.status != "passed" for result in own):
            listed = [by_id[result.id] for result in own]
            groups += _Sorter(operator(op, min(opset, listed[0].opset)), listed, own).groups()
    return sorted(groups, key=lambda group: (group.status == "waived", -len(group.cases)))


def _of_invalid_calls(op: str, results: list[CaseResult]) -> Iterator[Group]:
    for symptom, members in _by_symptom(op, results).items():
        cases = sorted(
            (results[at] for at in np.flatnonzero(members)), key=lambda each: each.status == "waived"
        )
        broken = dict.fromkeys(case.id.rpartition("/")[2].partition("-")[0] for case in cases)
        title = _title(op, symptom, cases, f"{len(results):,} invalid")
        yield Group(op, symptom, cases, title, f"They break {one_of(list(broken))}.")


def _by_symptom(op: str, results: Sequence[CaseResult]) -> dict[Symptom, Array]:
    found = {at: symptom_of(op, result) for at, result in enumerate(results) if result.status != "passed"}
    wordings = Counter(symptom.coarse for symptom in set(found.values()))
    found = {at: each.coarse if wordings[each.coarse] > _MAX_WORDINGS else each for at, each in found.items()}
    if len(set(found.values())) > _MAX_SYMPTOMS:
        found = {at: each._replace(words="") for at, each in found.items()}
    return {
        symptom: np.array([found.get(at) == symptom for at in range(len(results))])
        for symptom, _ in Counter(found.values()).most_common()
    }


def _title(op: str, symptom: Symptom, cases: list[CaseResult], total: str) -> str:
    title = f"{op}: {len(cases):,} of {total} cases {_DEEDS[symptom.cause]}{_CALLS.get(symptom.call, '')}"
    if symptom.cause in RAISED:
        # Not the example's words, since shrinking may choose another example.
        words = min(map(own_words, cases), key=lambda each: (len(each), each))
        return f"{title} {shorten(' '.join(words.split()), 200)}"
    return (
        f"{title}, which the options {symptom.words} permit"
        if symptom.cause == "wrong" and symptom.words
        else title
    )


class _Sorter:
    """The valid cases of one operator that ran. A set of them is an array of truth values."""

    def __init__(self, op: Operator, cases: list[Case], results: list[CaseResult]) -> None:
        self._op, self._cases, self._results = op, cases, results
        self._atoms = Atoms(op, cases, results)
        self._separator = Separator(self._atoms)
        self._passed = np.array([result.status == "passed" for result in results])
        self._faulty = np.array([result.cause in FAULTY for result in results])
        self._symptoms = _by_symptom(op.name, results)

    def groups(self) -> Iterator[Group]:
        checks = self._checks_in_order()
        for symptom, failed in self._symptoms.items():
            others, who = self._others(symptom)
            found, others = checks.get(symptom) or (self._separator.best(failed, others), others)
            if (others & ~self._passed).any():
                who = "that got past this error"
            # One error, or one cure, has one cause however many terms it has. Wrong results all look alike.
            alike = symptom.cause in RAISED or (symptom.cause == "wrong" and symptom.words)
            parts = [found.terms] if alike and found.terms else [(term,) for term in found.terms]
            left = failed
            for terms in (*parts, *([(found.rest,)] if found.rest else ()), ()):
                members = left & self._separator.meeting(*terms) if terms else left
                rivals = [term for term in found.terms if term not in terms]
                if members.any():
                    yield self._group(symptom, members, terms, rivals, others, who)
                left = left & ~members

    def _others(self, symptom: Symptom) -> tuple[Array, str]:
        """The cases that could have shown the symptom and did not. One that raised another error may have."""
        if symptom.call:
            had = np.array([symptom.call in (result.extra_calls or ()) for result in self._results])
            return self._passed & had, "that passed such a call"
        if symptom.cause in RAISED:
            return self._passed | self._faulty, "that passed"
        trivial = np.array([result.trivial for result in self._results])
        if symptom.cause in ("wrong", "stale") and trivial.any():
            return self._passed & ~trivial, "that passed with a result that counts"
        return self._passed, "that passed"

    def _checks_in_order(self) -> dict[Symptom, tuple[Separation, Array]]:
        """A kernel checks one thing after another, so the cases of a later error got past an earlier one.

        This finds the first checks even where no case passes them all.
        """
        waiting = [each for each in self._symptoms if each.cause in RAISED and not each.call][:_MAX_WORDINGS]
        ordered = {}
        while len(waiting) > 1:
            exact = {}
            for symptom in waiting:
                later = [self._symptoms[each] for each in waiting if each != symptom]
                others = np.logical_or.reduce([self._others(symptom)[0], *later])
                if found := self._separator.exactly(self._symptoms[symptom], others):
                    exact[symptom] = found, others
            if not exact:
                break
            # A later check is exact here only if it also denies the earlier ones, which makes it longer.
            first = min(exact, key=lambda each: self._separator.price(*exact[each][0].terms))
            ordered[first] = exact[first]
            waiting.remove(first)
        return ordered

    def _group(
        self,
        symptom: Symptom,
        members: Array,
        terms: Sequence[Term],
        rivals: list[Term],
        others: Array,
        who: str,
    ) -> Group:
        cases = self._examples_first(members, self._separator.meeting(*rivals))
        title = _title(self._op.name, symptom, cases, f"{len(self._cases):,}")
        bounds = [limit for term in rivals if (limit := self._denial(term))]
        if not terms:
            finding = self._why_nothing(
                members, others & ~self._separator.meeting(*rivals), who, bool(rivals)
            )
            return Group(self._op.name, symptom, cases, title, finding, bounds=bounds)
        texts = [" and ".join(self._atoms.all[at].text for at in term) for term in terms]
        condition = " or ".join(f"({each})" if len(terms) > 1 and " and " in each else each for each in texts)
        met = self._separator.meeting(*terms)
        strays, total = int((others & met).sum()), f"{others.sum():,} cases {who}"
        others_too = f"but so {'does' if strays == 1 else 'do'} {strays:,} of the {total}"
        exactness = others_too if strays else f"and none of the {total} has"
        sentences = [f"Every one has `{condition}`, {exactness}.", *self._doubts(terms, members | others)]
        advice, limits, dtypes = "", list[str](), list[str]()
        if not all(map(self._denial, terms)):
            sentences.append("This names how their values were drawn, so the values matter.")
        elif symptom.cause in RAISED and not symptom.call and not _DAMAGE.search(symptom.words):
            advice, limits, dtypes = self._advice(terms, met, len(cases))
        finding = " ".join(sentences)
        return Group(self._op.name, symptom, cases, title, finding, condition, advice, limits, dtypes, bounds)

    def _examples_first(self, members: Array, ambiguous: Array) -> list[CaseResult]:
        def merit(at: int) -> tuple[int, ...]:
            result, calls = self._results[at], self._cases[at].calls()
            shapes = (tensor.shape or () for call in calls for tensor in call.inputs.values())
            elements = sum(math.prod(int(size or 0) for size in shape) for shape in shapes)
            return (
                result.status == "waived",
                not result.shrunk,
                ambiguous[at],
                bool(result.failed_call),
                elements,
            )

        return [self._results[at] for at in sorted(np.flatnonzero(members).tolist(), key=merit)]

    def _denial(self, term: Term) -> str:
        denials = [self._atoms.all[at].denial for at in term]
        return " or ".join(denials) if all(denials) else ""

    def _why_nothing(self, members: Array, others: Array, who: str, is_rest: bool) -> str:
        start = "These are the rest. " * is_rest
        if not others.any():
            return f"{start}There is no case {who} to compare them with."
        if not self._separator.could_tell(members, others):
            return (
                f"{start}With {others.sum():,} cases {who}, that is too little to tell a cause from chance."
            )
        return (
            f"{start}No size, type, attribute or input sets them apart from the {others.sum():,} cases {who} "
            "better than chance could. The values may decide, or earlier calls."
        )

    def _doubts(self, terms: Sequence[Term], cases: Array) -> Iterator[str]:
        """Where the cases leave a threshold open, or another atom would do as well."""
        atoms = self._atoms
        for term in terms:
            for at in term:
                atom, rest = atoms.all[at], tuple(each for each in term if each != at)
                decides = cases & self._separator.meeting(rest)
                decides &= ~self._separator.meeting(*(each for each in terms if each != term))
                if atom.form == "threshold":
                    values = atoms.largest(atom.subject)
                    sides = (
                        values[decides & (values >= 0) & (atoms.met[at] == side)] for side in (True, False)
                    )
                    spans = sorted((side.min(), side.max()) for side in sides if side.size)
                    if len(spans) == 2 and spans[1][0] - spans[0][1] > 1:
                        yield f"No case tries {atom.subject} between {spans[0][1]} and {spans[1][0]}."
                same = (atoms.met[:, decides] == atoms.met[at, decides]).all(1)
                rivals = [
                    atoms.all[each]
                    for each in sorted(
                        np.flatnonzero(same & (atoms.bits < atoms.bits[at] + _RIVAL_BITS)),
                        key=atoms.bits.item,
                    )
                    if each != at
                    and (atoms.subjects[each] != atoms.subjects[at] or atoms.all[each].form == "multiple")
                ]
                if names := [f"`{each.text}`" for each in rivals[:2]]:
                    yield f"In place of `{atom.text}`, {one_of(names)} fits as well."

    def _advice(self, terms: Sequence[Term], met: Array, size: int) -> tuple[str, list[str], list[str]]:
        if hidden := int((met & self._faulty).sum()):
            return f"No limit is advised, since it would hide a faulty result in {hidden:,} of them.", [], []
        if (met & self._passed).sum() * _CASES_PER_LOST_PASS > size:
            return "", [], []
        # A limit against a supported dtype would leave that dtype below the coverage floor.
        first = next(iter(variables(self._op)))
        on_dtype = [term for term in terms if all(self._atoms.all[at].subject == first for at in term)]
        dtypes = sorted({self._cases[at].dtype for at in np.flatnonzero(self._separator.meeting(*on_dtype))})
        limits = [self._denial(term) for term in terms if term not in on_dtype]
        steps = [f'take {" and ".join(dtypes)} out of `supports["{self._op.name}"]`'] * bool(dtypes)
        steps += [f'add to `limits["{self._op.name}"]`: `{json.dumps(limits)[1:-1]}`'] * bool(limits)
        return f"If the kernel is not meant to take such calls, {', and '.join(steps)}", limits, dtypes

"""The simple conditions from which a description is built, and the cases that meet each.

Each has a weight for how often real kernels depend on such a thing. A rarer one needs more evidence.
"""

import ast
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations
from typing import Any, Literal, TypeAlias

import numpy as np

from moespec.conformance.cases import Case
from moespec.conformance.cases.conditions import can_be_said, variables
from moespec.conformance.companions import token_size
from moespec.conformance.results import Result
from moespec.conformance.traits import assumptions
from moespec.spec.call import Call
from moespec.spec.evaluation import evaluate
from moespec.spec.schema import Operator
from moespec.spec.tensors import Array
from .symptoms import tokens_cut_to

Form: TypeAlias = Literal["multiple", "threshold", "other"]

_MODULI = {
    **dict.fromkeys((2, 4, 8, 16, 32, 64, 128, 256), 4.0),
    **dict.fromkeys((3, 5, 6, 48, 96, 512), 0.2),
}
# Rows of so many bytes are what vector loads and grouped products ask for.
_ALIGNMENTS = {16: 3.0, 32: 0.5}
_PRODUCTS = ("T * k",)
_RELATIONS = (
    *((f"dtype({name})", "dtype(x)") for name in ("w1", "s1", "bias")),
    *((f"dtype({name})", "dtype(rows)") for name in ("scales", "bias")),
    ("present(b1)", "present(b2)"),
    ("L", "E"),
    ("H", "I"),
    ("K", "N"),
)
_OPPOSITES = {"==": "!=", ">": "<=", ">=": "<", "in": "not in"}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}
# Words of a recipe that are no patterns of data.
_NO_PATTERNS = ("dtype", "moved_from")


@dataclass(frozen=True)
class Atom:
    """``denial`` is the limit that excludes it. It is empty for what the constraint language cannot say."""

    subject: str
    text: str
    denial: str
    form: Form = "other"


# An atom, the calls or cases that meet it, and its weight among the atoms of its subject.
_Entry: TypeAlias = tuple[Atom, Array, float]


class Atoms:
    """``met`` has a row for each atom and a column for each case. ``bits`` is the price of naming each."""

    def __init__(self, op: Operator, cases: Sequence[Case], results: Sequence[Result]) -> None:
        by_case = [_failing_calls(case, result) for case, result in zip(cases, results, strict=True)]
        self._op, self._calls = op, [call for calls in by_case for call in calls]
        self._starts = np.cumsum([0, *map(len, by_case[:-1])])
        self._columns: dict[str, list[Any]] = {}
        subjects = [
            *((weight, list(map(self._on_any_rank, entries))) for weight, entries in self._of_calls()),
            *_of_data(op, cases, results),
        ]
        kept = [
            (weight, [each for each in found if 0 < each[1].sum() < len(cases)]) for weight, found in subjects
        ]
        total = sum(weight for weight, entries in kept if entries)
        self.all: list[Atom] = []
        rows, bits, numbers = [], [], []
        for number, (weight, entries) in enumerate(kept):
            within = sum(share for _, _, share in entries)
            for atom, row, share in entries:
                self.all.append(atom)
                rows.append(row)
                bits.append(-math.log2(weight / total * share / within))
                numbers.append(number)
        self.met = np.array(rows, bool).reshape(len(rows), len(cases))
        self.bits, self.subjects = np.array(bits), np.array(numbers, int)
        self._sized = np.array([each.subject in (*op.sizes, *_PRODUCTS) for each in self.all], bool)
        self._drawn = np.array([not each.denial for each in self.all], bool)

    def clashing(self, chosen: Sequence[int]) -> Array:
        """The atoms that may not join these.

        A pattern of values needs room to show, so beside it a size would be true of the cases and no cause.
        """
        return np.asarray(
            (self._sized & self._drawn[[*chosen]].any()) | (self._drawn & self._sized[[*chosen]].any())
        )

    def largest(self, subject: str) -> Array:
        """Each case's value of a size, or -1."""
        return np.maximum.reduceat(self._integers(subject), self._starts)

    def _on_any_rank(self, entry: _Entry) -> _Entry:
        atom, row, weight = entry
        return (
            atom,
            row if len(row) == len(self._starts) else np.logical_or.reduceat(row, self._starts),
            weight,
        )

    def _column(self, subject: str) -> list[Any]:
        if subject not in self._columns:
            tree = ast.parse(subject, mode="eval").body
            self._columns[subject] = [evaluate(tree, call) for call in self._calls]
        return self._columns[subject]

    def _integers(self, subject: str) -> Array:
        return np.array([-1 if each is None else each for each in self._column(subject)], np.int64)

    def _of_calls(self) -> Iterator[tuple[float, list[_Entry]]]:
        op = self._op
        derived = [name for name in op.sizes if name not in variables(op)]
        for name in (*variables(op), *derived, *(each for each in _PRODUCTS if can_be_said(op, each))):
            attribute, listed = op.attributes.get(name), variables(op).get(name)
            if name.startswith("present("):
                there = np.array(self._column(name), bool)
                yield (
                    1,
                    [
                        (Atom(name, name, f"not {name}"), there, 2),
                        (Atom(name, f"not {name}", name), ~there, 1),
                    ],
                )
            elif listed:
                yield 2, list(_choices(name, self._column(name), attribute and attribute.default))
            elif attribute and attribute.type == "number":
                yield 1, list(self._floats(name, float(attribute.default or 0)))
            else:
                # N follows from I, which is what kernels speak of, and sizes of two letters count scales.
                minor = (name in op.sizes and len(name) > 1) or (name == "N" and "I" in op.sizes)
                yield 0.3 if minor else 3 if len(name) == 1 else 1, list(self._sizes(name))
        for left, right in _RELATIONS:
            if can_be_said(op, subject := f"{left} == {right}"):
                same = np.array(self._column(subject), object)
                yield (
                    1,
                    list(_both_ways(left, "!=", right, np.equal(same, False), np.equal(same, True), 4, 1)),
                )

    def _floats(self, name: str, default: float) -> Iterator[_Entry]:
        values = np.array(self._column(name), np.float32)
        for value in np.unique(values):
            weights = (8, 1) if value == np.float32(default) else (0.2, 0.2)
            text = str(value).removesuffix(".0")
            yield from _both_ways(name, "!=", text, values != value, values == value, *weights)

    def _sizes(self, name: str) -> Iterator[_Entry]:
        known, values = np.array([each is not None for each in self._column(name)]), self._integers(name)
        seen = np.unique(values[known]).tolist()

        def ask(
            left: str,
            sign: str,
            right: object,
            met: Array,
            weights: tuple[float, float],
            form: Form = "other",
        ) -> Iterator[_Entry]:
            for atom, row, weight in _both_ways(left, sign, right, met & known, ~met & known, *weights):
                yield Atom(name, atom.text, atom.denial, form), row, weight

        for modulus, weight in _MODULI.items():
            yield from ask(
                f"{name} % {modulus}", "!=", 0, values % modulus != 0, (weight, weight / 12), "multiple"
            )
        first = next(iter(variables(self._op)))
        wide = np.array(self._column(first)) == "float32"
        for size, weight in _ALIGNMENTS.items() if wide.any() and not wide.all() else ():
            left = f"{name} % ({size // 4} if {first} == 'float32' else {size // 2})"
            met = values % np.where(wide, size // 4, size // 2) != 0
            yield from ask(left, "!=", 0, met, (weight, weight / 12), "multiple")
        # The language has no other way to say "is a power of two".
        positive = known & (values > 0)
        power = (1 << 30) % np.maximum(values, 1) == 0
        yield Atom(name, f"2**30 % {name} != 0", f"2**30 % {name} == 0"), positive & ~power, 2
        for value in seen:
            weights = (4, 2) if value in (0, 1) else (3 / len(seen),) * 2
            yield from ask(name, "==", value, values == value, weights)
            yield from ask(name, ">", value, values > value, (4 / len(seen), 2 / len(seen)), "threshold")
        for value in (1 << bit for bit in range(max(seen, default=0).bit_length())):
            yield from ask(name, ">", value, values > value, (1.5, 0.3), "threshold")
            yield from ask(name, "<", value, values < value, (0.7, 0.4), "threshold")


def _failing_calls(case: Case, result: Result) -> list[Call]:
    if (tokens := tokens_cut_to(result)) is None:
        return case.calls()
    return [Call(call.op, call.inputs, case.attrs, {token_size(case.op): tokens}) for call in case.calls()]


def _both_ways(
    left: str, sign: str, right: object, met: Array, unmet: Array, weight: float, opposite_weight: float
) -> Iterator[_Entry]:
    """A call that gives the subject no value meets neither, as it breaks no limit on it."""
    text, denial = f"{left} {sign} {right}", f"{left} {_OPPOSITES[sign]} {right}"
    yield Atom(left, text, denial), met, weight
    yield Atom(left, denial, text), unmet, opposite_weight


def _choices(name: str, column: list[Any], default: object = None, most: int = 4) -> Iterator[_Entry]:
    """Each value, and each set of up to ``most`` values."""
    rows = {value: np.array([each == value for each in column]) for value in sorted(set(column) - {None})}
    known = np.array([each is not None for each in column])
    if len(rows) == 2:
        for value, other in permutations(rows):
            atom = Atom(name, f"{name} == {value!r}", f"{name} == {other!r}")
            yield atom, rows[value], 2 if other == default else 1
        return
    for value, row in rows.items():
        yield from _both_ways(name, "==", repr(value), row, known & ~row, 2, 4 if value == default else 2.1)
    for size in range(2, min(len(rows) // 2, most) + 1):
        share = len(rows) / math.comb(len(rows), size) / size
        for chosen in combinations(rows, size):
            row = np.logical_or.reduce([rows[value] for value in chosen])
            yield from _both_ways(name, "in", chosen, row, known & ~row, share, share * 1.1)


def _of_data(
    op: Operator, cases: Sequence[Case], results: Sequence[Result]
) -> Iterator[tuple[float, list[_Entry]]]:
    for each in assumptions(op.name, op.since_version):
        broken = np.array([each in (result.untrue or ()) for result in results])
        text = each.replace("==", "!=") if each.startswith("sum") else f"not {each}"
        yield 1, [(Atom(each, text, each), broken, 1)]
    keys = {key for case in cases for key, value in case.recipe.items() if isinstance(value, str)}
    columns: dict[str, list[Any]] = {
        "kind": [case.kind for case in cases],
        "group": [case.group for case in cases],
    }
    for key in sorted(key for key in keys if not key.endswith(_NO_PATTERNS)):
        columns[f"recipe.{key}"] = [str(case.recipe.get(key, "")) or None for case in cases]
    for name, column in columns.items():
        entries = _choices(name, column, most=2 if len(set(column)) < 12 else 1)
        # Failing all but exact cases means something. "All patterns but one" only excuses stray passes.
        told = (each for each in entries if name == "kind" or each[0].text.split()[1] in ("==", "in"))
        yield 0.25, [(Atom(name, atom.text, ""), row, weight) for atom, row, weight in told]

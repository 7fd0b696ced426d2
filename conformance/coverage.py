"""The coverage floor: what must really have passed before a run certifies a claim."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from moespec.spec.schema import Operator
from moespec.spec.tensors import Array, Tensors
from moespec.text import one_of
from .cases import Case
from .cases.conditions import may_hold, point_of
from .cases.facts import facts
from .cases.models import MODELS, Model
from .cases.search import Space
from .claims import Claims

_TOO_LARGE = ". If the claims need tensors of over 2^30 elements, certify a shard or a model with --model"

# The numbers of calibrated scales and of joined matrices, and K in bytes.
_NO_MEASURES = ("A", "G", "B")


@dataclass(frozen=True)
class Coverage:
    """``gaps`` is empty above the floor. ``models`` has, for each real model, the claims that admit it."""

    gaps: list[str] = field(default_factory=list)
    sentences: list[str] = field(default_factory=list)
    models: dict[str, list[str]] = field(default_factory=dict)


def is_trivial(inputs: list[Tensors], outputs: list[Tensors]) -> bool:
    """Whether a kernel could give these results without computing: they are zeros, or a copy of an input."""
    return not any(_has_result(given, got) for given, got in zip(inputs, outputs, strict=True))


def coverage(claims: Claims, cases: Sequence[Case], shown: Set[str], lost: Set[str]) -> Coverage:
    """``shown`` are the ids that passed with results that are not trivial. ``lost`` are waived or failed."""
    found = Coverage()
    for name in (name for name, dtypes in claims.supports.items() if dtypes):
        own = [case for case in cases if case.op == name and not case.breaks]
        passed, failed = ([case for case in own if case.id in ids] for ids in (shown, lost))
        _add_operator(found, claims.space(name), claims, passed, failed)
    if not any(claims.supports.values()):
        found.gaps.append("No operator is claimed that could be run.")
    return found


def _add_operator(
    found: Coverage, space: Space, claims: Claims, passed: list[Case], failed: list[Case]
) -> None:
    op = space.op
    (first, _), *others = facts(op, claims.limits.get(op.name, ())).items()
    asked = [fact for _, each in others for fact in each]
    calls = {case.id: case.calls() for case in (*passed, *failed)}

    def count(cases: list[Case]) -> Counter[tuple[str, str]]:
        points = ((case.dtype, [*map(point_of, calls[case.id])]) for case in cases if case.is_ordinary)
        return Counter(
            (dtype, fact)
            for dtype, ranks in points
            for fact in ("True", *asked)
            if any(may_hold(op, fact, point) for point in ranks)
        )

    # One pass may be a case whose result is the same either way, so the passes must outnumber the rest.
    seen = count(passed) - count(failed)
    for dtype in claims.supports[op.name]:
        only, subject = f"{first} == {dtype!r}", f"{op.name} in {dtype}"
        own = [case for case in passed if case.dtype == dtype]
        if not own:
            why = "" if any(case.dtype == dtype for case in failed) else _TOO_LARGE
            why = why if space.admits(only) else ", and the claims admit none that has one"
            found.gaps.append(f"{subject}: no case with a result to show passed{why}.")
            continue
        if not seen[dtype, "True"]:
            found.gaps.append(f"{subject}: too few dense cases passed.")
        elif missing := [fact for fact in asked if not seen[dtype, fact] and space.admits(only, fact)]:
            found.gaps.append(f"{subject}: too few dense cases passed with {one_of(missing)}.")
        sizes = {
            name: [call.value(name) for case in own for call in calls[case.id]] for name in _shown_sizes(op)
        }
        # A size that the data decides has no value here.
        known = {name: [each for each in values if each is not None] for name, values in sizes.items()}
        ranges = ", ".join(f"{name} {_span(values)}" for name, values in known.items() if values)
        found.sentences.append(f"{subject}: {len(own):,} case{'s' * (len(own) != 1)} passed, with {ranges}.")
    tried = {fact for _, fact in seen}
    words = {subject: ", ".join(each[fact] for fact in each if fact in tried) for subject, each in others}
    if listed := [f"{subject} ({each})" for subject, each in words.items() if each]:
        found.sentences.append(f"{op.name} was tried with {', '.join(listed)}.")
    for name, model in MODELS.items():
        if admitting := _admitting(model, space, first, claims.supports[op.name]):
            found.models.setdefault(name, []).extend(admitting)


def _admitting(model: Model, space: Space, first: str, dtypes: list[str]) -> list[str]:
    """In words, the claims that admit a model's layer: with its weights as shipped, or in another format."""
    layer, shipped = model.conditions(space.op), model.format_conditions(space.op)
    admitted = [each for each in dtypes if layer and space.admits(f"{first} == {each!r}", *layer)]
    own = [
        each
        for each in admitted
        if layer and shipped and space.admits(f"{first} == {each!r}", *layer, *shipped)
    ]
    others = [each for each in admitted if each not in own]
    ways = ((own, f", with its own {model.shipped} weights"), (others, ""))
    return [f"{space.op.name} in {', '.join(each)}{words}" for each, words in ways if each]


def _shown_sizes(op: Operator) -> list[str]:
    """Those of one letter, which say how large a call is, and the numbers of ranks."""
    names = (name for name in (*op.sizes, *op.attributes) if len(name) == 1 and name not in _NO_MEASURES)
    return [*names, *op.groups.values()]


def _span(known: list[Any]) -> str:
    return f"{min(known):,}" if min(known) == max(known) else f"from {min(known):,} to {max(known):,}"


def _has_result(inputs: Tensors, outputs: Tensors) -> bool:
    floats = [array for array in outputs.values() if array.dtype.kind not in "iu"]
    counts = {**inputs, **outputs}.get("counts")
    results = [array if counts is None else _owned(array, counts) for array in floats or outputs.values()]
    return any(
        np.any(np.isfinite(array) & (array != 0)) and not any(_same(array, each) for each in inputs.values())
        for array in results
    )


def _owned(rows: Array, counts: Array) -> Array:
    """The rows of no expert may hold anything. With three axes, each expert has rows of its own."""
    return rows[np.arange(rows.shape[1]) < counts[:, None]] if rows.ndim == 3 else rows[: counts.sum()]


def _same(first: Array, second: Array) -> bool:
    return first.dtype == second.dtype and first.shape == second.shape and first.tobytes() == second.tobytes()

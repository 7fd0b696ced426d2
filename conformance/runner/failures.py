"""Shrinking and saving a run's failures, within a fixed time however many there are."""

import contextlib
import time
from collections.abc import Callable, Iterator

from moespec.conformance.cases import Case
from moespec.conformance.certificate.evidence import Member
from moespec.conformance.certificate.report import Report
from moespec.conformance.certificate.saved_case import MAX_INPUT_BYTES, SavedCase, saved_members
from moespec.conformance.companions import companion
from moespec.conformance.diagnosis import Group, symptom_of
from moespec.conformance.execution import MAX_LOG
from moespec.conformance.problem import Problem
from moespec.conformance.results import Result
from moespec.conformance.sweep.cases import PooledCase
from moespec.spec.constraints import holds, sizes
from moespec.spec.registry import operator
from moespec.spec.tensors import Attrs, Tensors
from moespec.text import shorten
from .isolated import IsolatedBackend
from .shrink import shrink

# A hang or a runaway allocation costs too much to provoke again and again.
_SHRINKABLE = ("wrong", "stale", "modified", "malformed", "exception", "unsupported", "crash")


def describe_call(problem: Problem) -> str:
    """Such as `Experts: x float32; T=1 H=2 ...; activation=relu`. Defaults are left out."""
    op = operator(problem.op)
    first = next(iter(problem.inputs[0].items()), None)
    named = {} if problem.breaks else sizes(op.name, problem.inputs[0], problem.attrs)
    defaults = op.with_defaults({})
    parts = [
        f"{first[0]} {first[1].dtype}" if first else "",
        f"{len(problem.inputs)} ranks" if len(problem.inputs) > 1 else "",
        " ".join(f"{name}={size}" for name, size in named.items()),
        " ".join(f"{name}={value}" for name, value in problem.attrs.items() if value != defaults.get(name)),
    ]
    return f"{op.name}: {'; '.join(filter(None, parts))}"


def save_failures(
    backend: IsolatedBackend, report: Report, seconds: float, begin: Callable[[str, int], None]
) -> Iterator[tuple[Case, str, list[Member]]]:
    """Shrink an example of each group. Yields each with its description and the members to save."""
    by_id = {case.id: case for case in report.listed}
    chosen = [
        group
        for group in (report.failure_groups if seconds else ())
        if group.symptom.cause in _SHRINKABLE
        and group.status != "waived"
        and _may_shrink(by_id[group.example.id])
    ]
    if not chosen:
        return
    begin("shrinking", len(chosen))
    deadline = time.monotonic() + seconds
    for position, group in enumerate(chosen):
        left, case = deadline - time.monotonic(), by_id[group.example.id]
        if left <= 0:
            return
        share = max(left / (len(chosen) - position), min(left, seconds / 4))
        problem, message = _shrink(backend, Problem.of(case), group, time.monotonic() + share)
        if problem.input_bytes <= MAX_INPUT_BYTES:
            description = shorten(f"{describe_call(problem)}\n{message}", MAX_LOG)
            yield case, description, saved_members(SavedCase(case.id, problem, backend.spec), description)


def _may_shrink(case: Case) -> bool:
    """Negative cases are small already, and each try at a model's experts would copy gigabytes."""
    return not (case.breaks or isinstance(case, PooledCase))


def _shrink(backend: IsolatedBackend, problem: Problem, group: Group, deadline: float) -> tuple[Problem, str]:
    """The smallest call found that fails in the same way and is of no other group, and its failure."""
    result, call = group.example, group.example.failed_call
    failing = companion(problem, call, backend.claims) or problem

    bounds = [each for each in group.bounds if _keeps_to(each, failing)]

    def alike(again: Result) -> bool:
        found = symptom_of(problem.op, again)
        # Where errors have too many wordings, a group goes by fewer of their words.
        return found.cause == result.cause and group.symptom.words in (found.words, found.coarse.words, "")

    def fails_alone(*, fresh: bool) -> bool:
        if fresh:
            backend.restart()
        return alike(backend.check_alone(failing, call).result)

    # Ranks are slow to launch, so those that are running get the first try.
    tries = (True,) if backend.processes_for(len(problem.inputs)) == 1 else (False, True)
    if result.cause == "stale" or not any(fails_alone(fresh=fresh) for fresh in tries):
        return (
            problem,
            f"{result.message}\nIt does not fail like this by itself: it depends on earlier calls.",
        )
    smallest = failing, result.message

    def still_fails(inputs: list[Tensors], attrs: Attrs) -> bool:
        nonlocal smallest
        if time.monotonic() > deadline:
            raise TimeoutError
        # Cutting an exact case may make it round, so the ordinary bounds judge what is cut.
        candidate = Problem(problem.op, inputs, dict(attrs))
        if not backend.claims.admits(problem.op, inputs, attrs) or not all(
            _keeps_to(each, candidate) for each in bounds
        ):
            return False
        again = backend.check_alone(candidate, call).result
        if alike(again):
            smallest = candidate, again.message
        return alike(again)

    with contextlib.suppress(TimeoutError):
        shrink(problem.op, failing.inputs, problem.attrs, still_fails)
    return smallest[0], smallest[1] + backend.hint(smallest[0], result)


def _keeps_to(limit: str, problem: Problem) -> bool:
    return all(holds(limit, problem.op, rank, problem.attrs) for rank in problem.inputs)

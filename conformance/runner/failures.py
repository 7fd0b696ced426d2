"""Shrinking and saving a run's failures, within a fixed time however many there are."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, zip_longest

from moespec.conformance.cases import Case
from moespec.conformance.certificate.evidence import Member
from moespec.conformance.certificate.saved_case import MAX_INPUT_BYTES, SavedCase, saved_members
from moespec.conformance.companions import companion
from moespec.conformance.execution import MAX_LOG
from moespec.conformance.problem import Problem
from moespec.conformance.results import Result
from moespec.conformance.sweep.cases import PooledCase
from moespec.spec.constraints import sizes
from moespec.spec.registry import operator
from moespec.spec.tensors import Attrs, Tensors
from moespec.text import shorten
from .isolated import IsolatedBackend
from .shrink import shrink

_MOST_SAVED = 12
# A hang or a runaway allocation costs too much to provoke again and again.
_SHRINKABLE = ("wrong", "stale", "modified", "malformed", "exception", "crash")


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
    backend: IsolatedBackend,
    failed: Sequence[tuple[Case, Result]],
    seconds: float,
    begin: Callable[[str, int], None],
) -> Iterator[tuple[Case, str, list[Member]]]:
    """Shrink a varied few of the failures. Yields each with its description and the members to save."""
    chosen = _varied([entry for entry in failed if entry[1].cause in _SHRINKABLE and _may_shrink(entry[0])])
    if not chosen or not seconds:
        return
    begin("shrinking", len(chosen))
    deadline = time.monotonic() + seconds
    for position, (case, result) in enumerate(chosen):
        left = deadline - time.monotonic()
        if left <= 0:
            return
        share = max(left / (len(chosen) - position), min(left, seconds / 4))
        problem, message = _shrink(backend, Problem.of(case), result, time.monotonic() + share)
        if problem.input_bytes <= MAX_INPUT_BYTES:
            description = shorten(f"{describe_call(problem)}\n{message}", MAX_LOG)
            yield case, description, saved_members(SavedCase(case.id, problem, backend.spec), description)


def _may_shrink(case: Case) -> bool:
    """Negative cases are small already, and each try at a model's experts would copy gigabytes."""
    return not (case.breaks or isinstance(case, PooledCase))


def _varied(failed: Sequence[tuple[Case, Result]]) -> list[tuple[Case, Result]]:
    """The first failure of each operator and cause, then each one's first in another dtype, and so on."""
    alike: dict[tuple[str, str | None], dict[str, tuple[Case, Result]]] = {}
    for case, result in failed:
        alike.setdefault((case.op, result.cause), {}).setdefault(case.dtype, (case, result))
    rounds = zip_longest(*(by_dtype.values() for by_dtype in alike.values()))
    return [entry for entry in chain.from_iterable(rounds) if entry][:_MOST_SAVED]


def _shrink(
    backend: IsolatedBackend, problem: Problem, result: Result, deadline: float
) -> tuple[Problem, str]:
    """The smallest call found that fails in the same way, and its failure."""
    call = result.failed_call
    failing = companion(problem, call, backend.claims) or problem

    def fails_alone(*, fresh: bool) -> bool:
        if fresh:
            backend.restart()
        return _alike(backend.check_alone(failing, call).result, result)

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
        if not backend.claims.admits(problem.op, inputs, attrs):
            return False
        again = backend.check_alone(candidate, call).result
        if _alike(again, result):
            smallest = candidate, again.message
        return _alike(again, result)

    with contextlib.suppress(TimeoutError):
        shrink(problem.op, failing.inputs, problem.attrs, still_fails)
    return smallest[0], smallest[1] + backend.hint(smallest[0], result)


def _alike(a: Result, b: Result) -> bool:
    """The same cause and, for an exception, the same type."""
    types = {re.sub(r"^rank \d+: ", "", each.message).partition(":")[0] for each in (a, b)}
    return a.cause == b.cause and (a.cause != "exception" or len(types) == 1)

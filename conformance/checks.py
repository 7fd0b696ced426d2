"""Everything that is asked of one case. Every road to a verdict, with or without workers, leads here."""

import math
import time
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..spec.call import call_with_arrays
from ..spec.constraints import violations
from ..spec.inference import output_types
from ..spec.reference import reference
from ..spec.registry import operator
from ..spec.tensors import Attrs, Tensors
from .backend import Backend
from .cases import Case, digest
from .execution import BackendCall, Executor, Outcome, Trouble, execute, shorten
from .judge import Expectation, expect
from .results import Result, storable_ratio

LOSSES = ("crash", "timeout", "memory")

# Room for an output of the wrong shape, so that the judge can name the shape.
_SLACK_BYTES = 4 << 20
_LARGE_BYTES = 64 << 20
_REPEAT_ONE_IN = 3


@dataclass(frozen=True)
class Problem:
    """A call to be checked. It keeps its float64 work, so share one among backends."""

    op: str
    inputs: list[Tensors]
    attrs: Attrs
    exact: bool = False
    breaks: str | None = None
    _expectations: dict[tuple[str, ...], Expectation] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def of(case: Case) -> "Problem":
        return Problem(case.op, case.inputs(), case.attrs, case.exact, case.breaks)

    @cached_property
    def digest(self) -> str:
        return digest(self.inputs)

    @cached_property
    def input_bytes(self) -> int:
        return sum(array.nbytes for tensors in self.inputs for array in tensors.values())

    @property
    def is_large(self) -> bool:
        """Too large to run twice, or to keep beside another."""
        return self.input_bytes > _LARGE_BYTES

    @cached_property
    def max_output_bytes(self) -> int:
        """Enough for the right number of elements in the widest type."""
        if self.breaks:
            return _SLACK_BYTES
        elements = 0
        for tensors in self.inputs:
            for name, (_, shape) in output_types(
                call_with_arrays(operator(self.op), tensors, self.attrs)
            ).items():
                known = [size for size in shape or () if isinstance(size, int)]
                depends_on_data = shape is None or len(known) < len(shape)
                elements += (
                    reference(self.op, tensors, self.attrs)[name].size
                    if depends_on_data
                    else math.prod(known)
                )
        return _SLACK_BYTES + 8 * elements

    @cached_property
    def call(self) -> BackendCall:
        attrs = operator(self.op).with_defaults(self.attrs)
        return BackendCall(self.op, self.inputs, attrs, self.max_output_bytes, must_refuse=bool(self.breaks))

    @cached_property
    def decoy(self) -> BackendCall | None:
        """The same shapes with other values: what a cache or a reused buffer would mistake for this call."""
        if self.breaks or self.is_large:
            return None
        rotated = [{name: np.roll(array, 1) for name, array in tensors.items()} for tensors in self.inputs]
        return None if violations(self.op, rotated, self.attrs) else replace(self.call, inputs=rotated)

    def expectation(self, options: Sequence[str]) -> Expectation:
        key = tuple(options)
        if key not in self._expectations:
            self._expectations[key] = expect(self.op, self.inputs, self.attrs, exact=self.exact, options=key)
        return self._expectations[key]


@dataclass(frozen=True)
class Checked:
    """``outputs`` are those that were judged, and are empty where the verdict does not rest on values."""

    result: Result
    outputs: list[Tensors] = field(default_factory=list)


@dataclass(frozen=True)
class Attempt:
    """What the backend made of a problem, not yet judged. ``again`` is from the second run, if any."""

    first: Outcome
    again: Outcome | None = None
    seconds: float | None = None

    @property
    def trouble(self) -> Trouble | None:
        return (self.again or self.first).trouble


def check(problem: Problem, run: Executor, options: Sequence[str] = (), *, repeat: bool = False) -> Checked:
    return assess(problem, attempt(problem, run, repeat=repeat), options)


def attempt(problem: Problem, run: Executor, *, repeat: bool) -> Attempt:
    """With ``repeat`` the problem runs twice, each time after its decoy."""
    decoy = problem.decoy if repeat else None
    first, seconds = _after_decoy(problem, decoy, run)
    again = _after_decoy(problem, decoy, run)[0] if decoy and not first.trouble else None
    return Attempt(first, again, seconds)


def assess(problem: Problem, attempt: Attempt, options: Sequence[str]) -> Checked:
    checked = _assess_outcome(problem, attempt.first, options)
    result, again = checked.result, attempt.again
    if again and result.status == "passed" and digest(again.outputs) != result.outputs:
        second = _assess_outcome(problem, again, options)
        if second.result.status != "passed":
            message = f"right at first, but not when run again after another call: {second.result.message}"
            cause = "stale" if second.result.cause == "wrong" else second.result.cause
            checked, result = second, replace(second.result, cause=cause, message=shorten(message))
    return Checked(replace(result, inputs=problem.digest, seconds=attempt.seconds), checked.outputs)


def judged(problem: Problem, outputs: list[Tensors], options: Sequence[str]) -> Result:
    verdict = problem.expectation(options).judge(list(outputs))
    lines = [f"rank {each.rank}, {each}" if len(outputs) > 1 else str(each) for each in verdict.failures]
    result = Result("passed") if verdict.passed else Result("failed", "wrong", shorten("\n".join(lines)))
    return replace(
        result,
        error_ratio=storable_ratio(verdict.error_over_bound),
        statistic_ratio=storable_ratio(verdict.statistic_over_limit or None),
    )


def repeated(cases: Iterable[Case]) -> set[str]:
    """The ids to ``repeat``: the first of each operator, kind and dtype, and a third of the rest."""
    firsts: dict[tuple[str, str, str], str] = {}
    sampled = set()
    for case in cases:
        firsts.setdefault((case.op, case.kind, case.dtype), case.id)
        if zlib.crc32(case.id.encode()) % _REPEAT_ONE_IN == 0:
            sampled.add(case.id)
    return sampled | set(firsts.values())


def in_process(backend: Backend) -> Executor:
    """Run calls with no worker. Several ranks need a backend that overrides `run_ranks`."""

    def run(call: BackendCall) -> Outcome:
        copies = [{name: array.copy() for name, array in tensors.items()} for tensors in call.inputs]
        return execute(backend, replace(call, inputs=copies))

    return run


def _after_decoy(problem: Problem, decoy: BackendCall | None, run: Executor) -> tuple[Outcome, float | None]:
    if decoy and (lost := run(decoy)).trouble in LOSSES:
        return replace(
            lost, message=f"{lost.message}, on this case with its values rotated by one place"
        ), None
    call, started = problem.call, time.perf_counter()
    return run(call), round(time.perf_counter() - started, 4)


def _assess_outcome(problem: Problem, outcome: Outcome, options: Sequence[str]) -> Checked:
    if problem.breaks or outcome.trouble:
        result, outputs = _without_values(problem, outcome), []
    else:
        outputs = outcome.outputs
        result = replace(judged(problem, outputs, options), outputs=digest(outputs))
    return Checked(result if result.status == "passed" else replace(result, log=outcome.log), outputs)


def _without_values(problem: Problem, outcome: Outcome) -> Result:
    if outcome.trouble in ("unsupported", "unavailable"):
        return Result("not_run", outcome.trouble, outcome.message)
    if not problem.breaks or outcome.trouble in (*LOSSES, "modified"):
        return Result("failed", outcome.trouble, outcome.message)
    if outcome.trouble == "exception" and outcome.unanimous:
        return Result("passed", message=shorten(f"refused: {outcome.message}", 300))
    who = "not every rank refused" if outcome.trouble == "exception" else "the backend did not refuse"
    broken = next(iter(violations(problem.op, _as_validated(problem), problem.attrs)), problem.breaks)
    return Result("failed", "accepted", shorten(f"{who} a call that breaks {broken}"))


def _as_validated(problem: Problem) -> Tensors | list[Tensors]:
    return problem.inputs[0] if len(problem.inputs) == 1 else problem.inputs

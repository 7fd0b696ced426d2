"""The verdict on what a backend made of a problem. `certify`, `judge` and pytest all get it here."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from moespec.spec.constraints import violations
from moespec.spec.registry import SUITE_VERSION
from moespec.spec.tensors import Tensors
from moespec.text import excerpt, shorten
from .attempts import LOSSES, Attempt, Step, attempt
from .cases import digest
from .execution import MAX_LOG, Executor, Outcome
from .problem import Problem
from .results import Result, storable_ratio


@dataclass(frozen=True)
class Checked:
    """``outputs`` are those that were judged, and are empty where the verdict does not rest on values."""

    result: Result
    outputs: list[Tensors] = field(default_factory=list)


def check(problem: Problem, run: Executor, options: Sequence[str] = ()) -> Checked:
    """The problem alone, in one call."""
    return assess(problem, attempt([Step(problem)], run), options)


def assess(problem: Problem, attempt: Attempt, options: Sequence[str]) -> Checked:
    """Every call is judged. If the case's own call failed, that is the failure to report."""
    checked = _assess_calls(sorted(attempt.calls, key=lambda call: bool(call[0].name)), options)
    extra = list(dict.fromkeys(step.name for step, _ in attempt.calls if step.name))
    failing = (step.problem for step, _ in attempt.calls if step.name == checked.result.failed_call)
    result = replace(
        checked.result,
        inputs=problem.digest,
        seconds=attempt.seconds,
        extra_calls=extra or None,
        untrue=next(failing, problem).untrue,
    )
    return Checked(result, checked.outputs)


def judged(
    problem: Problem, outputs: list[Tensors], options: Sequence[str], suite: int = SUITE_VERSION
) -> Result:
    verdict = problem.judge(outputs, options, suite)
    lines = [f"rank {each.rank}, {each}" if len(outputs) > 1 else str(each) for each in verdict.failures]
    result = Result("passed") if verdict.passed else Result("failed", "wrong", shorten("\n".join(lines)))
    return replace(
        result,
        error_ratio=storable_ratio(verdict.error_over_bound),
        statistic_ratio=storable_ratio(verdict.statistic_over_limit or None),
    )


def _assess_calls(calls: list[tuple[Step, Outcome]], options: Sequence[str]) -> Checked:
    """The first that does not pass, or else the first of all."""
    passed: list[tuple[Problem, Checked]] = []
    for step, outcome in calls:
        right = [checked.result.outputs for problem, checked in passed if problem is step.problem]
        if right and not outcome.trouble and digest(outcome.outputs) in right:
            continue
        checked = _assess_outcome(step.problem, outcome, options)
        if (result := checked.result).status != "passed":
            stale = right and result.cause == "wrong" and step.name != "views"
            message = excerpt(f"{step.when}: {result.message}", MAX_LOG) if step.when else result.message
            cause = "stale" if stale else result.cause
            return replace(
                checked, result=replace(result, cause=cause, message=message, failed_call=step.name)
            )
        passed.append((step.problem, checked))
    return passed[0][1]


def _assess_outcome(problem: Problem, outcome: Outcome, options: Sequence[str]) -> Checked:
    if problem.pooled and not outcome.trouble:
        outcome = problem.pooled.sampled(outcome, options)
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

"""Runs faulty backends through the suite, in this process and with the checks of `moespec certify`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

from moespec.conformance.attempts import (
    History,
    Step,
    attempt,
    in_process,
    openers_first,
    repeated,
    steps_for,
)
from moespec.conformance.cases import Case, Track, digest
from moespec.conformance.checks import assess
from moespec.conformance.claims import Claims
from moespec.conformance.problem import Problem
from moespec.conformance.results import Result
from moespec.conformance.stepwise import CorrectBackend
from moespec.conformance.stepwise.styles import FLOAT32, LOW_PRECISION, Style
from moespec.spec.call import TensorInfo
from moespec.spec.reference import reference
from moespec.spec.registry import OPSET_VERSION
from moespec.spec.tensors import Tensors
from .baseline import all_close, is_usual_test
from .fault import Fault, FaultyBackend, PlantedCrash
from .realistic import UNLIMITED

_CATCHES = ("wrong", "stale", "modified", "accepted")
_ODD_KINDS = ("edge", "precision")


@dataclass
class Finding:
    """``case`` is the first that the fault failed. ``mistake`` says why that failure is no catch."""

    fault: Fault
    style: Style
    case: str = ""
    message: str = ""
    mistake: str = ""
    caught_by_allclose: bool = False

    @property
    def caught(self) -> bool:
        return bool(self.case) and not self.mistake


def possible(faults: Sequence[Fault], claims: Claims) -> list[Fault]:
    """The faults that a kernel with these claims can have."""
    if claims.name == UNLIMITED:
        return list(faults)
    spaces = {op: claims.space(op, OPSET_VERSION) for op, dtypes in claims.supports.items() if dtypes}
    return [each for each in faults if each.kernel.op in spaces and each.can_occur(spaces[each.kernel.op])]


def hunt(
    faults: Sequence[Fault],
    cases: Sequence[Case],
    claims: Claims,
    *,
    baseline: bool = True,
    track: Track = iter,
) -> list[Finding]:
    """Each fault is planted in a float32 kernel and in a low-precision one, and runs until its first failure.

    All of them share a case's data and the judge's work. The baseline is given the float32 kernel only.
    """
    findings = [Finding(fault, style) for fault in faults for style in (FLOAT32, LOW_PRECISION)]
    ordered, twice = openers_first(_varied(cases)), repeated(cases)
    _search(findings, track(ordered), claims, twice, thrifty=True)
    if left := [each for each in findings if not each.case]:
        _search(left, track(ordered), claims, twice, thrifty=False)
    if baseline:
        _try_allclose(findings[::2], [case for case in ordered if is_usual_test(case)], claims)
    return findings


def _search(
    findings: Sequence[Finding], cases: Iterable[Case], claims: Claims, twice: Set[str], *, thrifty: bool
) -> None:
    """A ``thrifty`` search leaves out the calls that seldom catch anything.

    Unless a fault is one of state, it makes only each case's own call, and the low-precision kernel waits
    until the float32 one is caught.
    """
    waiting: dict[str, dict[str, list[tuple[Finding, FaultyBackend]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for each in findings:
        waiting[each.fault.kernel.op][each.fault.name].append((each, FaultyBackend(each.fault, each.style)))
    history = History()
    for case in cases:
        trial = _Trial(case, claims, history, repeat=case.id in twice)
        for planted in waiting[case.op].values():
            for each, backend in planted:
                if not each.case and trial.concerns(each.fault):
                    trial.check(each, backend, alone=thrifty and not backend.has_state)
                    if thrifty and not each.case and not backend.has_state:
                        break


def _try_allclose(findings: Sequence[Finding], cases: Sequence[Case], claims: Claims) -> None:
    backends = [FaultyBackend(each.fault) for each in findings]
    for case in cases:
        trial = _Trial(case, claims, History(), repeat=False)
        for each, backend in zip(findings, backends, strict=True):
            if each.fault.kernel.op == case.op and not each.caught_by_allclose and trial.concerns(each.fault):
                each.caught_by_allclose = trial.fails_allclose(backend)


def _varied(cases: Sequence[Case]) -> list[Case]:
    """Small cases first. Among those of a size, groups take turns, so that no fault waits behind hundreds.

    Edges differ more from each other than other cases do, and get more turns. Twins show nothing alone.
    A large case of precision is often the only one to show a fault, so it does not wait for its size.
    """
    turns: dict[str, count[int]] = defaultdict(count)

    def place(case: Case) -> tuple[int, int]:
        elements = sum(math.prod(shape) for rank in case.signatures() for _, shape in rank.values())
        size = max(elements.bit_length() // 2, 8)
        if case.kind == "precision":
            size = min(size, 9)
        turn = next(turns[f"{case.op} {case.kind} {case.group} {size}"])
        return size, 0 if case.group.endswith("twin") else turn * (1 if case.kind in _ODD_KINDS else 4)

    return sorted(cases, key=place)


class _Trial:
    """One case, whose work is done when a fault first needs it."""

    def __init__(self, case: Case, claims: Claims, history: History, *, repeat: bool) -> None:
        self.case, self._claims, self._history, self._repeat = case, claims, history, repeat
        self._conditions: dict[str, bool] = {}
        self._results: dict[object, Result] = {}

    def concerns(self, fault: Fault) -> bool:
        if fault.when not in self._conditions:
            self._conditions[fault.when] = fault.applies(self._signature, self.case.attrs)
        return self._conditions[fault.when]

    def check(self, finding: Finding, backend: CorrectBackend, *, alone: bool) -> None:
        steps = [Step(self._problem)] if alone else self._steps
        result = self._result(backend, steps)
        if result.status == "passed":
            return
        finding.case, finding.message = self.case.id, result.message
        if result.cause not in _CATCHES and PlantedCrash.__name__ not in result.message:
            finding.mistake = "the fault's own code failed"
        elif self._result(CorrectBackend(finding.style), steps).status != "passed":
            finding.mistake = "the kernel fails this case without the fault"

    def fails_allclose(self, backend: CorrectBackend) -> bool:
        # A test that a correct kernel fails would not have been kept.
        return not self._is_close(backend) and self._is_close(CorrectBackend())

    def _result(self, backend: CorrectBackend, steps: Sequence[Step]) -> Result:
        backend.refuses_invalid = bool(self.case.breaks)  # validating would take longer than computing
        made = attempt(steps, in_process(backend))
        # Where a fault does not strike, its outputs are those of many others.
        key = made.trouble, *(digest(outcome.outputs) for _, outcome in made.calls)
        if made.trouble or key not in self._results:
            self._results[key] = assess(self._problem, made, ()).result
        return self._results[key]

    def _is_close(self, backend: CorrectBackend) -> bool:
        outcome = in_process(backend)(replace(self._problem.call, layout="harmless"))
        # A usual test poisons no margins, and does not look at its inputs afterwards.
        if outcome.trouble:
            return outcome.trouble == "modified"
        return all_close(self.case, outcome.outputs, self._golden)

    @cached_property
    def _signature(self) -> dict[str, TensorInfo]:
        return {name: TensorInfo(*spec) for name, spec in self.case.signatures()[0].items()}

    @cached_property
    def _problem(self) -> Problem:
        return Problem.of(self.case)

    @cached_property
    def _steps(self) -> list[Step]:
        grow = self._history.may_grow(self._problem)
        return steps_for(self._problem, self._claims, repeat=self._repeat, grow=grow)

    @cached_property
    def _golden(self) -> list[Tensors]:
        return reference(self.case.op, self._problem.inputs, self.case.attrs)

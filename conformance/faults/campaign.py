"""Runs faulty backends through the suite, in this process and with the checks of `moespec certify`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from moespec.conformance.attempts import in_process, repeated
from moespec.conformance.cases import Case, Track
from moespec.conformance.checks import check
from moespec.conformance.problem import Problem
from moespec.conformance.results import Result
from moespec.spec.call import TensorInfo
from moespec.spec.reference import reference
from moespec.spec.tensors import Tensors
from .baseline import all_close, is_usual_test
from .fault import Fault, KernelBackend, PlantedCrash

_CATCHES = ("wrong", "stale", "modified", "accepted")


@dataclass
class Finding:
    """``case`` is the first that the fault failed. ``mistake`` says why that failure is no catch."""

    fault: Fault
    case: str = ""
    message: str = ""
    mistake: str = ""
    caught_by_allclose: bool = False

    @property
    def caught(self) -> bool:
        return bool(self.case) and not self.mistake


def hunt(
    faults: Sequence[Fault],
    cases: Sequence[Case],
    *,
    baseline: bool = True,
    track: Track = iter,
) -> list[Finding]:
    """Each fault runs until its first failure. All of them share a case's data and the judge's work."""
    findings = [Finding(fault) for fault in faults]
    by_operator: dict[str, list[tuple[Finding, KernelBackend, KernelBackend]]] = {}
    for finding in findings:
        # The two tests must not share a fault's stale state.
        backends = KernelBackend(finding.fault), KernelBackend(finding.fault)
        by_operator.setdefault(finding.fault.kernel.op, []).append((finding, *backends))
    twice = repeated(cases)
    for case in track(_varied(cases)):
        trial = _Trial(case, repeat=case.id in twice)
        for finding, backend, usual_backend in by_operator.get(case.op, ()):
            if not finding.case and trial.concerns(finding.fault):
                trial.check(finding, backend)
            if (
                baseline
                and not finding.caught_by_allclose
                and is_usual_test(case)
                and trial.concerns(finding.fault)
            ):
                finding.caught_by_allclose = trial.fails_allclose(usual_backend)
    return findings


def _varied(cases: Sequence[Case]) -> list[Case]:
    """Kinds of case take turns, so that no fault waits behind hundreds of one kind."""
    turns: dict[str, count[int]] = defaultdict(count)
    return sorted(cases, key=lambda case: next(turns[f"{case.op} {case.kind} {case.group}"]))


class _Trial:
    """One case, whose work is done when a fault first needs it."""

    def __init__(self, case: Case, *, repeat: bool) -> None:
        self.case, self.repeat = case, repeat
        self._conditions: dict[str, bool] = {}

    def concerns(self, fault: Fault) -> bool:
        if fault.when not in self._conditions:
            self._conditions[fault.when] = fault.applies(self._signature, self.case.attrs)
        return self._conditions[fault.when]

    def check(self, finding: Finding, backend: KernelBackend) -> None:
        result = self._result(backend)
        if result.status == "passed":
            return
        finding.case, finding.message = self.case.id, result.message
        if result.cause not in _CATCHES and PlantedCrash.__name__ not in result.message:
            finding.mistake = "the fault's own code failed"
        elif self._control.status != "passed":
            finding.mistake = "the kernel fails this case without the fault"

    def fails_allclose(self, backend: KernelBackend) -> bool:
        # A test that a correct kernel fails would not have been kept.
        return not self._is_close(backend) and self._is_close(KernelBackend())

    def _result(self, backend: KernelBackend) -> Result:
        backend.refuses_invalid = bool(self.case.breaks)  # validating would take longer than computing
        return check(self._problem, in_process(backend), repeat=self.repeat).result

    def _is_close(self, backend: KernelBackend) -> bool:
        backend.refuses_invalid = False
        outcome = in_process(backend)(self._problem.call)
        # A usual test does not look at its inputs afterwards.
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
    def _control(self) -> Result:
        return self._result(KernelBackend())

    @cached_property
    def _golden(self) -> list[Tensors]:
        return reference(self.case.op, self._problem.inputs, self.case.attrs)

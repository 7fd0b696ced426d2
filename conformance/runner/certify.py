"""A whole run: every selected case on an isolated backend, ending in a certificate."""

import contextlib
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from moespec.conformance.attempts import LOSSES, Attempt, repeated
from moespec.conformance.cases import Case
from moespec.conformance.certificate.evidence import Member, with_evidence
from moespec.conformance.certificate.report import Report
from moespec.conformance.certificate.waivers import Waiver, waive
from moespec.conformance.certificate.writer import prepare_folder, writing_certificate
from moespec.conformance.checks import assess
from moespec.conformance.problem import Problem
from moespec.conformance.results import CaseResult, Result
from moespec.conformance.selection import Selection
from .failures import save_failures
from .isolated import IsolatedBackend
from .journal import Journal, open_journal, remove_journal
from .observer import Observer
from .resume import resume
from .signals import uninterrupted
from .sources import Sources

# After so many losses in a row an operator is given up, since each hang costs the whole time limit.
_PATIENCE = {"crash": 20, "timeout": 3, "memory": 3}
_MAX_LOGS = 200
# Cases that have run and wait to be judged.
_BACKLOG = 8
_NO_MEMORY = Result("not_run", "unavailable", "the runner has too little memory for this case")
_UNREACHED = Result("not_run", "interrupted", "the run was interrupted")


def certify(
    backend: IsolatedBackend,
    sources: Sources,
    selection: Selection,
    out: Path,
    *,
    waivers: Sequence[Waiver] = (),
    shrink_seconds: float,
    observer: Observer | None = None,
) -> tuple[Report, str]:
    """Run the selection and write its certificate. Returns the report and the fingerprint.

    Ctrl-C ends the run early, with a report that says so. The same call then resumes it, as it does a run
    that was killed.
    """
    observer, started = observer or Observer(), time.monotonic()
    cases = selection.cases(backend.claims, observer.tracked)
    report = Report.blank(selection, backend.claims, out, waivers, backend.spec, backend.python.typed)
    theirs = {f"adapter's {name}": version for name, version in backend.python.versions.items()}
    report = replace(report, host={**report.host, **theirs})
    outside = {
        case.id: Result("outside", message=why) for case in cases if (why := backend.claims.excludes(case))
    }
    claimed = [case for case in cases if case.id not in outside]
    prepare_folder(out)
    with open_journal(out, sources) as journal:
        resumed = resume(backend, report, claimed, journal, sources, observer)
        results = journal.results
        saved: list[Member] = []

        def concluded() -> Report:
            found = {**results, **outside}
            listed = (CaseResult.of(case, found.get(case.id, _UNREACHED)) for case in cases)
            return report.with_results(cases, (waive(result, waivers, report.day) for result in listed))

        with contextlib.suppress(KeyboardInterrupt):
            observer.begin(backend.claims.name, len(claimed))
            _Run(backend, journal, observer).run(claimed)
            if any(result.status != "passed" for result in results.values()):
                for case, description, members in save_failures(
                    backend, concluded(), shrink_seconds, observer.begin
                ):
                    saved += members
                    results[case.id] = replace(results[case.id], shrunk=description)
                    observer.advance()
        with uninterrupted():
            backend.close()
            report = replace(
                concluded(),
                seconds=round(time.monotonic() - started, 1),
                host={**report.host, **backend.joined},
                resumed=resumed,
            )
            with writing_certificate(out) as writer:
                for member in (*journal.members(results), *saved):
                    writer.add(member)
                fingerprint = writer.finish(report)
            if not report.interrupted:
                remove_journal(out)
            return report, fingerprint


class _Run:
    """Runs cases one at a time, in order, while a second thread judges those that have run."""

    def __init__(self, backend: IsolatedBackend, journal: Journal, observer: Observer) -> None:
        self._backend = backend
        self._journal = journal
        self._observer = observer
        self._streaks: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
        self._pending: deque[Future[None]] = deque()
        self._logs = sum(bool(result.log) for result in journal.results.values())

    def run(self, cases: list[Case]) -> None:
        twice = repeated(cases)
        left = [case for case in cases if case.id not in self._journal.results]
        for result in self._journal.results.values():
            self._observer.advance(result)
        with _prompt_threads(), ThreadPoolExecutor(1) as judge:
            for case in self._backend.in_launch_order(left):
                try:
                    self._start(case, judge, repeat=case.id in twice)
                except MemoryError:
                    self._backend.restart()
                    self._record(case, _NO_MEMORY)
            self._catch_up(0)

    def _start(self, case: Case, judge: ThreadPoolExecutor, *, repeat: bool) -> None:
        streak = self._streaks[case.op, self._backend.processes_for(case.ranks)]
        if spent := next((loss for loss in LOSSES if streak.count(loss) >= _PATIENCE[loss]), None):
            message = f"given up after {len(streak)} cases of {case.op} in a row lost their worker ({spent})"
            self._record(case, Result("not_run", "abandoned", message))
            return
        problem = Problem.of(case)
        made = self._backend.attempt(problem, repeat=repeat)
        if made.trouble in LOSSES:
            streak.append(made.trouble)
        else:
            streak.clear()
        self._pending.append(judge.submit(self._judge, case, problem, made))
        self._catch_up(0 if problem.is_large else _BACKLOG)

    def _catch_up(self, backlog: int) -> None:
        while len(self._pending) > backlog:
            self._pending.popleft().result()

    def _judge(self, case: Case, problem: Problem, made: Attempt) -> None:
        try:
            checked = assess(problem, made, self._backend.claims.options)
            result, member = with_evidence(case, problem, checked)
        except MemoryError:
            result, member = _NO_MEMORY, None
        self._logs += bool(result.log)
        self._record(case, result if self._logs <= _MAX_LOGS else replace(result, log=""), member)

    def _record(self, case: Case, result: Result, member: Member | None = None) -> None:
        self._journal.add(case.id, result, member)
        self._observer.advance(result)


@contextlib.contextmanager
def _prompt_threads() -> Iterator[None]:
    """By default a thread waits 5 ms for the interpreter, which is longer than most calls take."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(2e-4)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)

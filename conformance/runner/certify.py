"""A whole run: every selected case on an isolated backend, ending in a certificate."""

import contextlib
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ..cases import Case
from ..certificate.folder import CertificateWriter
from ..certificate.report import Report
from ..certificate.waivers import Waiver, waive
from ..checks import LOSSES, Checked, Problem, repeated
from ..results import CaseResult, Result
from ..selection import Selection
from .failures import save_failures
from .isolated import IsolatedBackend

# After so many losses in a row an operator is given up, since each hang costs the whole time limit.
_PATIENCE = {"crash": 20, "timeout": 3, "memory": 3}
_MAX_LOGS = 200


class Observer:
    """Told what a run is doing. This one keeps quiet."""

    def begin(self, task: str, total: int) -> None: ...

    def advance(self, result: Result | None = None) -> None: ...


def certify(
    backend: IsolatedBackend,
    selection: Selection,
    out: Path,
    *,
    waivers: Sequence[Waiver] = (),
    shrink_seconds: float = 30.0,
    observer: Observer | None = None,
) -> tuple[Report, str]:
    """Run the selection and write its certificate. Returns the report and the fingerprint.

    Ctrl-C ends the run early, with a report that says so.
    """
    observer, started = observer or Observer(), time.monotonic()
    cases = selection.cases()
    report = Report(
        selection=selection,
        backend=backend.profile,
        adapter=backend.spec,
        folder=str(out),
        waivers=list(waivers),
    )
    results = {
        case.id: Result("outside", message=why) for case in cases if (why := backend.profile.excludes(case))
    }
    claimed = [case for case in cases if case.id not in results]
    writer = CertificateWriter(out)
    with contextlib.suppress(KeyboardInterrupt):
        observer.begin(backend.profile.name, len(claimed))
        for case, result in _run_cases(backend, claimed, writer):
            results[case.id] = result
            observer.advance(result)
        unwaived = [case for case in claimed if not any(each.covers(case.id, report.day) for each in waivers)]
        failed = [(case, results[case.id]) for case in unwaived if results[case.id].status == "failed"]
        for case, description in save_failures(backend, failed, writer, shrink_seconds, observer.begin):
            results[case.id] = replace(results[case.id], shrunk=description)
            observer.advance()
    with _uninterrupted():
        backend.close()
        unreached = Result("not_run", "interrupted", "the run was interrupted")
        listed = [CaseResult.of(case, results.get(case.id, unreached)) for case in cases]
        report = replace(
            report,
            seconds=round(time.monotonic() - started, 1),
            host={**report.host, **backend.joined},
            cases=[waive(result, waivers, report.day) for result in listed],
        )
        return report, writer.finish(report)


def _run_cases(
    backend: IsolatedBackend, cases: list[Case], writer: CertificateWriter
) -> Iterator[tuple[Case, Result]]:
    twice = repeated(cases)
    streaks: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
    logs = 0
    for case in backend.in_launch_order(cases):
        streak = streaks[case.op, backend.processes_for(case.ranks)]
        if spent := next((loss for loss in LOSSES if streak.count(loss) >= _PATIENCE[loss]), None):
            message = f"given up after {len(streak)} cases of {case.op} in a row lost their worker ({spent})"
            yield case, Result("not_run", "abandoned", message)
            continue
        try:
            checked = backend.check(Problem.of(case), repeat=case.id in twice)
        except MemoryError:
            backend.restart()
            checked = Checked(
                Result("not_run", "unavailable", "the runner has too little memory for this case")
            )
        result = checked.result
        if checked.outputs:
            writer.add_outputs(case.id, checked.outputs)
        if result.cause in LOSSES:
            streak.append(result.cause)
        else:
            streak.clear()
        logs += bool(result.log)
        yield case, result if logs <= _MAX_LOGS else replace(result, log="")


@contextlib.contextmanager
def _on_stop_signals(handler: Callable[..., None] | signal.Handlers) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # A signal that is ignored, as under nohup, stays so.
    stops = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN]
    previous = {each: signal.signal(each, handler) for each in (signal.SIGINT, *stops)}
    try:
        yield
    finally:
        for each, old in previous.items():
            signal.signal(each, old)


def interruptible() -> contextlib.AbstractContextManager[None]:
    """Treat a scheduler's SIGTERM and a closed terminal as Ctrl-C."""
    return _on_stop_signals(signal.default_int_handler)


def _uninterrupted() -> contextlib.AbstractContextManager[None]:
    """A second Ctrl-C must not cost the report."""
    return _on_stop_signals(signal.SIG_IGN)

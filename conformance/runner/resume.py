"""Deciding which results of an interrupted run still hold. docs/running.md has the rules."""

import hashlib
import json
import os
import random
import re
from collections.abc import Sequence

from moespec.conformance.cases import Case
from moespec.conformance.certificate.evidence import with_evidence
from moespec.conformance.certificate.report import Report
from moespec.conformance.problem import Problem
from moespec.conformance.results import Result, identity
from .isolated import IsolatedBackend
from .journal import JOURNAL, Journal
from .observer import Observer
from .sources import Sources

# What a new login, terminal or job sets anew. Any other variable might choose another kernel.
_INCIDENTAL = re.compile(
    r"_|OLDPWD|SHLVL|HOSTNAME|TMPDIR|COLUMNS|LINES|DISPLAY|STY|WINDOW(ID)?|INVOCATION_ID|JOURNAL_STREAM"
    r"|PYTEST_CURRENT_TEST|MOESPEC_(TOKEN|SOURCES)"
    r"|(SSH|TERM|TMUX|ITERM|VSCODE|GNOME_TERMINAL|XDG_SESSION|DBUS|SLURM|PBS|LSB).*"
)
# So many passes in a hundred are run again, and one of each operator and dtype.
_TRIED_PERCENT = 3


def resume(
    backend: IsolatedBackend,
    report: Report,
    cases: Sequence[Case],
    journal: Journal,
    sources: Sources,
    observer: Observer,
) -> int:
    """Leave in the journal only what may go into this run's certificate. Returns how many results that is."""
    this_run, earlier = _identity(backend, report, cases), dict(journal.results)
    if not journal.results and not journal.damaged:
        journal.start_afresh(this_run)
        return 0
    why = (
        _why_not(journal, this_run, sources)
        or _why_not_on_trial(backend, cases, journal, observer)
        # A backend may find or build its kernel only when it is called.
        or _why_not(journal, this_run, sources)
    )
    if why:
        observer.tell(f"Not resuming the interrupted run, but starting afresh: {why}.")
        journal.start_afresh(this_run)
        return 0
    kept = [result for case_id, result in earlier.items() if journal.results.get(case_id) is result]
    failed = sum(result.status == "failed" for result in kept)
    observer.tell(
        f"Resuming the interrupted run. Results kept: {len(kept):,}, of which {failed:,} failed. "
        f"To start afresh, delete {report.folder}/{JOURNAL}."
    )
    return len(kept)


def _identity(backend: IsolatedBackend, report: Report, cases: Sequence[Case]) -> dict[str, str]:
    """Digests, since the environment holds secrets."""
    parts = {
        "the adapter's Python": backend.python.typed and backend.python.executable,
        "the version of moespec, Python, NumPy or the system": [report.moespec_version, report.host],
        "the backend, its device or its claims": [report.adapter, backend.claims.to_json()],
        "the selection of cases": [report.selection.to_json(), [identity(case) for case in cases]],
        "the use of --listen": backend.meeting is not None,
        "the time or memory limit": vars(backend.limits),
        "an environment variable": {
            key: os.environ[key] for key in os.environ if not _INCIDENTAL.fullmatch(key)
        },
    }
    texts = {what: json.dumps(part, sort_keys=True) for what, part in parts.items()}
    return {what: hashlib.sha256(text.encode()).hexdigest() for what, text in texts.items()}


def _why_not(journal: Journal, this_run: dict[str, str], sources: Sources) -> str | None:
    if journal.damaged:
        return "its record is damaged"
    changed = next((what for what in this_run if journal.identity.get(what) != this_run[what]), None)
    if changed := changed or sources.changed_since(journal.files):
        return f"{changed} has changed"
    added = sources.added_since(journal.files)
    return added and f"the backend now uses {added}"


def _why_not_on_trial(
    backend: IsolatedBackend, cases: Sequence[Case], journal: Journal, observer: Observer
) -> str | None:
    """Run some passed cases again, for a change that no file shows, as in a device's firmware."""
    earlier = dict(journal.results)
    # The files of ranks that join from other hosts are out of sight.
    unseen = {case.id for case in cases if backend.meeting and case.ranks > 1}
    passed = [case for case in cases if case.id in earlier and earlier[case.id].status == "passed"]
    journal.forget([each for each in earlier if earlier[each].status == "not_run"])
    journal.forget(case.id for case in passed if case.id in unseen)
    sample = _sample([case for case in passed if case.id not in unseen and not case.breaks])
    observer.begin("comparing with the interrupted run", len(sample))
    for case in backend.in_launch_order(sample):
        problem = Problem.of(case)
        first = backend.check_alone(problem)
        observer.advance()
        if _same(first.result, earlier[case.id]):
            continue
        second = backend.check_alone(problem)
        if _same(first.result, second.result):
            return f"the backend now gives another result for {case.id}"
        # Nothing can show that such a backend is the same one. That it fails at times is still true.
        observer.tell(f"The backend's result for {case.id} varies, so the cases that passed are run again.")
        journal.forget(case.id for case in passed)
        for checked in (second, first):
            if checked.result.status == "failed":
                journal.add(case.id, *with_evidence(case, problem, checked))
        break
    backend.restart()
    return None


def _sample(cases: list[Case]) -> list[Case]:
    random.shuffle(cases)
    chosen = [
        *{(case.op, case.dtype): case for case in cases}.values(),
        *cases[: len(cases) * _TRIED_PERCENT // 100],
    ]
    return list({case.id: case for case in chosen}.values())


def _same(a: Result, b: Result) -> bool:
    return (a.status, a.cause, a.outputs) == (b.status, b.cause, b.outputs)

"""report.json: one run of the suite on one backend, and what it amounts to."""

import platform
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from moespec.conformance.cases import Case
from moespec.conformance.claims import Claims
from moespec.conformance.results import STATUSES, CaseResult
from moespec.conformance.selection import Selection
from moespec.conformance.sweep import scope
from moespec.documents import dump_json, read_json
from moespec.errors import FormatError
from .waivers import Waiver

EXIT_CODES = {"passed": 0, "failed": 1, "incomplete": 3}


def tally(results: Iterable[CaseResult]) -> dict[str, int]:
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in STATUSES}


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _host() -> dict[str, str]:
    return {"platform": platform.platform(), "python": platform.python_version(), "numpy": version("numpy")}


@dataclass(frozen=True, kw_only=True)
class Report:
    """``adapter`` and ``folder`` are the command line's words, and serve only to write replay commands."""

    moespec_version: str = field(default_factory=lambda: version("moespec"))
    created: str = field(default_factory=_now)
    seconds: float = 0.0
    selection: Selection
    backend: Claims
    host: Mapping[str, str] = field(default_factory=_host)
    adapter: str
    folder: str
    waivers: list[Waiver] = field(default_factory=list)
    cases: list[CaseResult] = field(default_factory=list)
    overturned: Mapping[str, str] = field(default_factory=dict)
    """The cases that passed and that a later suite's judge fails, with why. `verify` finds them."""

    def suite_cases(self) -> list[Case]:
        return self.selection.cases(self.backend)

    @property
    def day(self) -> date:
        return date.fromisoformat(self.created[:10])

    @property
    def interrupted(self) -> bool:
        return any(case.cause == "interrupted" for case in self.cases)

    @property
    def verdict(self) -> Literal["passed", "failed", "incomplete"]:
        counts = tally(self.cases)
        if counts["failed"]:
            return "failed"
        # Refusals alone show nothing: a backend that only raises would earn them all.
        computed = any(case.status == "passed" and case.kind != "negative" for case in self.cases)
        shown = computed or (counts["passed"] and (self.selection.patterns or self.selection.shard))
        return "passed" if shown and not counts["not_run"] and not self.overturned else "incomplete"

    @property
    def reservations(self) -> list[str]:
        """Why even a run that passes is no certificate."""
        shard = self.selection.shard
        reasons = {
            "The quick tier never certifies.": self.selection.tier == "quick",
            "Only some cases were selected.": bool(self.selection.patterns),
            "This is one shard; merge them all to certify.": shard is not None and shard[1] > 1,
            "A model's layer is not certified under a waiver.": bool(
                self.selection.layer and tally(self.cases)["waived"]
            ),
            "The device was simulated: this ran on the CPU, and certifies no GPU or other accelerator.": (
                self.backend.simulated
            ),
        }
        return [reason for reason, applies in reasons.items() if applies]

    @property
    def certifies(self) -> bool:
        return self.verdict == "passed" and not self.reservations

    @property
    def statement(self) -> str:
        """The verdict in words."""
        counts = tally(self.cases)
        claimed = len(self.cases) - counts["outside"]
        sentences = ["The run was interrupted, so this report is partial."] if self.interrupted else []
        if counts["failed"]:
            sentences.append(f"{counts['failed']:,} of {claimed:,} claimed cases failed.")
        if counts["not_run"]:
            sentences.append(f"{counts['not_run']:,} of {claimed:,} claimed cases did not run.")
        if self.overturned:
            sentences.append(
                f"{len(self.overturned):,} of {claimed:,} claimed cases passed by the rules of suite "
                f"{self.selection.suite_version}, and fail today's judge. Run the suite again."
            )
        if self.verdict == "passed":
            sentences.append(f"{counts['passed']:,} of {claimed:,} claimed cases passed.")
        elif not sentences:
            sentences.append("No result was checked, and that is not a pass.")
        if counts["waived"]:
            sentences.append(f"{counts['waived']:,} did not pass, under a waiver.")
        if self.certifies:
            sentences.append(self._conformance)
        return " ".join(sentences + self.reservations)

    @property
    def _conformance(self) -> str:
        """It names the operators, unless the run bears out everything that the backend claims."""
        if self.selection.layer:
            return scope.conformance(self.selection.layer, self.cases)
        shown = {case.op for case in self.cases if case.status == "passed" and case.kind != "negative"}
        claimed = [op for op, dtypes in self.backend.supports.items() if dtypes]
        unshown = ", ".join(op for op in claimed if op not in shown)
        if not unshown and not self.selection.ops:
            return "The backend conforms within its claims."
        caveat = f" No result of {unshown} passed, so that is not certified." if unshown else ""
        names = ", ".join(op for op in claimed if op in shown)
        return f"The backend conforms within its claims for {names}.{caveat}"

    @property
    def about_the_model(self) -> list[str]:
        return list(scope.describe(self.selection.layer)) if self.selection.layer else []

    @property
    def summary(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "certifies": self.certifies,
            "interrupted": self.interrupted,
            "statement": self.statement,
            "total": len(self.cases),
            **tally(self.cases),
        }

    def replay_command(self, case: CaseResult) -> str:
        saved = [f"{self.folder}/failures/{case.id}"] if case.shrunk else [self.folder, "--case", case.id]
        return shlex.join(["moespec", "replay", *saved, "--backend", self.adapter or "YOUR_ADAPTER"])

    def to_bytes(self) -> bytes:
        nested = {
            "selection": self.selection.to_json(),
            "backend": self.backend.to_json(),
            "waivers": [waiver.to_json() for waiver in self.waivers],
            "cases": [case.to_json() for case in self.cases],
        }
        stored = {key: value for key, value in vars(self).items() if key != "overturned"}
        return dump_json(
            "report", {"summary": self.summary, "opset_version": self.backend.opset, **stored, **nested}
        )


def read_report(path: Path) -> tuple[Report, dict[str, Any]]:
    """The report, and the summary that the file states, which only `verify` has a use for."""
    document = read_json(path, "report")
    del document["format"], document["version"]
    stated = document.pop("summary")
    try:
        datetime.fromisoformat(document["created"])
    except ValueError as error:
        raise FormatError(f"{path}, at created: {error}") from None
    document["selection"] = Selection.from_json(document["selection"])
    document["backend"] = Claims.from_json(document["backend"], f"{path}, at backend")
    if document.pop("opset_version") != document["backend"].opset:
        raise FormatError(f"{path}, at opset_version: it is not the opset of the backend's claims")
    document["waivers"] = [Waiver.from_json(entry, str(path)) for entry in document["waivers"]]
    document["cases"] = [CaseResult(**entry) for entry in document["cases"]]
    return Report(**document), stated

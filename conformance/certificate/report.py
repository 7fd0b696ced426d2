"""report.json: one run of the suite on one backend, and what it amounts to."""

import platform
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, date, datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from moespec.conformance.cases import Case
from moespec.conformance.claims import Claims
from moespec.conformance.coverage import Coverage, coverage
from moespec.conformance.diagnosis import Group, failure_groups
from moespec.conformance.results import STATUSES, CaseResult
from moespec.conformance.selection import Selection
from moespec.conformance.sweep import scope
from moespec.documents import dump_json, parse_json
from moespec.errors import FormatError
from moespec.text import without_own_folders
from .waivers import Waiver

EXIT_CODES = {"passed": 0, "failed": 1, "incomplete": 3}
_NOT_STORED = ("overturned", "listed")


def tally(results: Iterable[CaseResult]) -> dict[str, int]:
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in STATUSES}


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _host() -> dict[str, str]:
    return {"platform": platform.platform(), "python": platform.python_version(), "numpy": version("numpy")}


@dataclass(frozen=True, kw_only=True)
class Report:
    """``adapter``, ``python`` and ``folder`` are the command line's words, and serve only for replay."""

    moespec_version: str = field(default_factory=lambda: version("moespec"))
    created: str = field(default_factory=_now)
    seconds: float = 0.0
    selection: Selection
    backend: Claims
    host: Mapping[str, str] = field(default_factory=_host)
    adapter: str
    python: str = ""
    folder: str
    resumed: int = 0
    copied: int = 0
    waivers: list[Waiver] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    """Format 1 has none, and its summary is that of a run without gaps."""
    cases: list[CaseResult] = field(default_factory=list)
    overturned: Mapping[str, str] = field(default_factory=dict)
    """The cases that passed and that a later suite's judge fails, with why. `verify` finds them."""
    listed: Sequence[Case] = field(default=(), repr=False, compare=False)
    """The suite's cases, where they are at hand."""

    @staticmethod
    def blank(
        selection: Selection,
        claims: Claims,
        out: Path,
        waivers: Sequence[Waiver],
        adapter: str = "",
        python: str = "",
    ) -> "Report":
        """Of a run that begins now. It keeps only the claims that the selection can bear out."""
        return Report(
            selection=selection,
            backend=claims.only(selection.tested_ops),
            adapter=without_own_folders(adapter),
            python=without_own_folders(python),
            folder=without_own_folders(str(out)),
            waivers=list(waivers),
        )

    def suite_cases(self) -> list[Case]:
        return self.selection.cases(self.backend)

    def with_results(self, cases: Sequence[Case], results: Iterable[CaseResult]) -> "Report":
        """The report of these results, with what they cover."""
        report = replace(self, cases=list(results), listed=cases)
        telling = (each for each in report.cases if each.status == "passed" and each.outputs)
        shown = {each.id for each in telling if not each.trivial} - self.overturned.keys()
        if self.selection.model:
            found = _model_coverage(report, shown)
        else:
            lost = {each.id for each in report.cases if each.status not in ("passed", "outside")}
            found = coverage(self.backend, cases, shown, lost | self.overturned.keys())
        if self.backend.views:
            _add_views(found, [each for each in report.cases if each.id in shown], bool(self.selection.model))
        # Nobody expects a part of a run to reach the floor, and it never certifies.
        return replace(report, coverage=replace(found, gaps=[]) if self._narrowings else found)

    @cached_property
    def failure_groups(self) -> list[Group]:
        troubled = {case.op for case in self.cases if case.status not in ("passed", "outside")}
        if not (ops := tuple(op for op in self.backend.supports if op in troubled)):
            return []
        # Moving cases inside limits takes seconds, so those of other operators are not listed again.
        cases = self.listed or replace(self.selection, ops=ops, patterns=(), shard=None).cases(self.backend)
        return failure_groups(cases, self.cases, self.backend.opset)

    @property
    def subject(self) -> str:
        layer = self.selection.layer
        return f"a layer of {layer.name}" if layer else f"{self.selection.tier} tier"

    @property
    def models_by_claims(self) -> dict[str, list[str]]:
        """The real models that the claims admit, together where the same claims do."""
        alike: dict[str, list[str]] = {}
        for model, claims in self.coverage.models.items():
            alike.setdefault("; ".join(claims), []).append(model)
        return alike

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
        shown = self._has_result or (counts["passed"] and (self.selection.patterns or self.selection.shard))
        lacking = counts["not_run"] or self.overturned or self.coverage.gaps
        doubtful = self.copied and not self._narrowings
        return "passed" if shown and not lacking and not doubtful else "incomplete"

    @property
    def _has_result(self) -> bool:
        """Refusals alone show nothing: a backend that only raises would earn them all."""
        return any(case.status == "passed" and case.kind != "negative" for case in self.cases)

    @property
    def _narrowings(self) -> list[str]:
        shard = self.selection.shard
        reasons = {
            "The quick tier never certifies.": self.selection.tier == "quick",
            "Only some cases were selected.": bool(self.selection.patterns),
            "This is one shard; merge them all to certify.": shard is not None and shard[1] > 1,
        }
        return [reason for reason, applies in reasons.items() if applies]

    @property
    def reservations(self) -> list[str]:
        """Why even a run in which every case passes is no certificate."""
        reasons = {
            "The run is below the coverage floor, so it does not certify.": self.coverage.gaps,
            f"The files of {self.copied:,} cases may be copies of the golden outputs, so the run does not "
            "certify. Write the cases again, and the outputs to an empty folder.": self.copied,
            "The device was simulated: this ran on the CPU, and certifies no GPU or other accelerator.": (
                self.backend.simulated
            ),
        }
        return self._narrowings + [reason for reason, applies in reasons.items() if applies]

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
        if self.verdict == "passed" or (self._has_result and not sentences):
            sentences.append(f"{counts['passed']:,} of {claimed:,} claimed cases passed.")
        elif not sentences:
            sentences.append("No result was checked, and that is not a pass.")
        if counts["waived"]:
            sentences.append(f"{counts['waived']:,} did not pass, under a waiver.")
        if self.certifies:
            sentences.append(self._conformance)
        elif layer := self.selection.layer:
            sentences.append(f"This run is about a layer of {layer.name} alone.")
        return " ".join(sentences + self.reservations)

    @property
    def _conformance(self) -> str:
        """It names the operators, unless the run bears out everything that the backend claims."""
        if self.selection.layer:
            return scope.conformance(self.selection.layer, self.cases)
        names = ", ".join(op for op in self.selection.ops if self.backend.supports.get(op))
        ranks = f", {self.backend.rank_limit}" if self.ends_below_some_ranks else ""
        return f"The backend conforms within its claims{names and f' for {names}'}{ranks}."

    @property
    def ends_below_some_ranks(self) -> bool:
        most = self.backend.max_ranks
        return most is not None and any(case.ranks > most for case in self.cases)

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
        python = ["--python", self.python] if self.python else []
        return shlex.join(["moespec", "replay", *saved, "--backend", self.adapter or "YOUR_ADAPTER", *python])

    def to_bytes(self) -> bytes:
        nested = {
            "selection": self.selection.to_json(),
            "backend": self.backend.to_json(),
            "coverage": asdict(self.coverage),
            "waivers": [waiver.to_json() for waiver in self.waivers],
            "cases": [case.to_json() for case in self.cases],
        }
        stored = {
            each.name: getattr(self, each.name) for each in fields(self) if each.name not in _NOT_STORED
        }
        return dump_json(
            "report", {"summary": self.summary, "opset_version": self.backend.opset, **stored, **nested}
        )


def _model_coverage(report: Report, shown: set[str]) -> Coverage:
    """A model's floor is its whole sweep, as far as the claims go. A waiver excuses none of it."""
    sentences, gaps = [], [] if shown else ["No case of the model passed with a result that counts."]
    for op in dict.fromkeys(case.op for case in report.cases):
        counts = tally(case for case in report.cases if case.op == op)
        total = sum(counts.values())
        outside = f"; {counts['outside']:,} are outside the claims" if counts["outside"] else ""
        sentences.append(f"{op}: {counts['passed']:,} of the model's {total:,} cases passed{outside}.")
        if missing := total - counts["passed"] - counts["outside"]:
            gaps.append(f"{op}: {missing:,} of the model's cases are inside the claims and did not pass.")
    return Coverage(gaps, sentences)


def _add_views(found: Coverage, shown: list[CaseResult], is_model: bool) -> None:
    """A model's experts are too large to lay out again, so its run need not bear out this claim."""
    tried = Counter(case.op for case in shown if "views" in (case.extra_calls or ()))
    if tried:
        found.sentences.append(f"With strided rows too, {tried.total():,} of the cases passed.")
    for op in dict.fromkeys(case.op for case in shown if case.op not in tried):
        (found.sentences if is_model else found.gaps).append(f"{op}: views are claimed, and were not tried.")


def parse_report(data: bytes, path: Path, format_version: int) -> tuple[Report, dict[str, Any]]:
    """The report, and the summary that the file states, which only `verify` has a use for."""
    document = parse_json(data, path, "report")
    if (document["version"], "coverage" in document) != (format_version, format_version > 1):
        raise FormatError(f"{path} is not a report of format {format_version}")
    del document["format"], document["version"]
    if "coverage" in document:
        document["coverage"] = Coverage(**document["coverage"])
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

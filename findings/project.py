"""A project's findings.toml, and which of its findings explains each failure of a run."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from moespec.conformance.cases import Case, matches
from moespec.conformance.certificate.archive import open_certificate
from moespec.conformance.certificate.report import Report
from moespec.conformance.results import CaseResult

FOLDER = Path(__file__).parent


@dataclass(frozen=True, eq=False)
class Finding:
    """It explains a failure that meets all of ``backends``, ``when``, ``cases`` and ``message``."""

    title: str
    kind: Literal["fault", "difference"]
    """A difference is something that the project intends, and that the standard cannot say."""
    text: str
    when: Mapping[str, str]
    """For each operator, a condition in the language of `limits`."""
    backends: Sequence[str] = ()
    cases: Sequence[str] = ()
    message: str = ""
    program: str = ""
    """It shows the finding without moespec, and fails on an `assert` for as long as that stands."""
    shown_by: Sequence[str] = ()
    """Cases of the full tier at seed 0, where no case of the quick tier shows it."""

    def __post_init__(self) -> None:
        if self.kind != "difference" and not (self.kind == "fault" and self.program):
            raise ValueError(f"'{self.title}' is neither a difference nor a fault with a program")

    def concerns(self, backend: str) -> bool:
        return not self.backends or backend in self.backends

    def explains(self, case: Case, result: CaseResult) -> bool:
        return (
            case.op in self.when
            and (not self.cases or matches(case.id, tuple(self.cases)))
            and re.search(self.message, result.message) is not None
            and case.keeps_to(self.when[case.op])
        )


@dataclass(frozen=True)
class Run:
    """A failure counts under the first finding that explains it."""

    backend: str
    report: Report
    explained: dict[Finding, list[CaseResult]] = field(default_factory=dict)
    unexplained: list[CaseResult] = field(default_factory=list)


@dataclass(frozen=True)
class Project:
    folder: Path
    project: str
    url: str
    backends: Sequence[str]
    install: str
    about: str
    findings: Sequence[Finding]
    environment: Mapping[str, str] = field(default_factory=dict)
    weekly: Sequence[str] = ()
    """Backends without findings that CI checks only once a week, to save its time."""

    def explain(self, backend: str, report: Report) -> Run:
        run, known = Run(backend, report), [each for each in self.findings if each.concerns(backend)]
        failed = [result for result in report.cases if result.status not in ("passed", "outside")]
        ids, ops, chosen = [each.id for each in failed], {each.op for each in failed}, report.selection
        listed = report.backend.suite(chosen.tier, chosen.seed, [*ops], chosen.suite_version, wanted_ids=ids)
        cases = {case.id: case for case in listed}
        for result in failed:
            found = next((each for each in known if each.explains(cases[result.id], result)), None)
            (run.explained.setdefault(found, []) if found else run.unexplained).append(result)
        return run


def read_project(folder: Path) -> Project:
    document = tomllib.loads((folder / "findings.toml").read_text("utf-8"))
    findings = [Finding(**entry) for entry in document.pop("finding", ())]
    return Project(folder, findings=findings, **document)


def projects() -> dict[str, Project]:
    return {path.parent.name: read_project(path.parent) for path in sorted(FOLDER.glob("*/findings.toml"))}


def read_report(path: Path) -> Report:
    with open_certificate(path) as certificate:
        return certificate.report


def describe_unexplained(run: Run) -> list[str]:
    return [f"{run.backend}: no finding explains {each.id}: {each.message}" for each in run.unexplained]

"""Checking a certificate without the hardware: regenerate the inputs, and judge the outputs again.

Anybody can recompute the manifest's digests, so they catch accidents only. Everything that the report
states and that follows from the suite, the claims or the outputs is derived here anew.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...spec.registry import OPSET_VERSION
from ..cases import SUITE_VERSION, Case, digest
from ..checks import Problem, judged
from ..results import CaseResult, identity
from ..storage import MAX_JSON_BYTES, FormatError, inside, read_bytes, read_json
from ..tensorfile import MAX_HEADER_BYTES, TensorFileError, decode
from .folder import MANIFEST, RENDERINGS, REPORT, evidence_names, outputs_name, saved_names, sha256
from .report import Report, read_report
from .waivers import today, waive

_NOT_RUN = ("unsupported", "unavailable", "abandoned", "interrupted")


@dataclass(frozen=True)
class Verification:
    """The certificate is sound if it has no ``flaws``. Whether its run passed is the report's to say."""

    report: Report
    fingerprint: str
    flaws: list[str]


class Certificate:
    """A folder, whose files are read only within a limit and against the manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.report, self.stated_summary = read_report(inside(folder, REPORT))
        self.digests: dict[str, str] = read_json(inside(folder, MANIFEST), "manifest")["files"]
        self.fingerprint = sha256(read_bytes(folder / MANIFEST, MAX_JSON_BYTES))

    def read(self, name: str, limit: int = MAX_JSON_BYTES) -> bytes:
        data = read_bytes(inside(self.folder, name), limit)
        if sha256(data) != self.digests.get(name):
            raise FormatError(f"{self.folder / name} was changed: its digest is not the manifest's")
        return data


def verify(folder: Path, track: Callable[[Sequence[Case]], Iterable[Case]] = iter) -> Verification:
    """Raises `FormatError` if the folder cannot be read as a certificate at all."""
    certificate = Certificate(folder)
    report = certificate.report
    if (report.suite_version, report.opset_version) != (SUITE_VERSION, OPSET_VERSION):
        raise FormatError(
            f"{folder} is of suite {report.suite_version} and opset {report.opset_version}; "
            f"this moespec has suite {SUITE_VERSION} and opset {OPSET_VERSION}"
        )
    cases = report.selection.cases()
    flaws = list(_case_list_flaws(report, cases))
    if not flaws:
        results = {result.id: result for result in report.cases}
        for case in track(cases):
            try:
                flaw = _standing_flaw(report, case, results[case.id])
                flaw = flaw or _evidence_flaw(certificate, case, results[case.id])
            except FormatError as error:
                flaw = str(error)
            flaws += [f"{case.id}: {flaw}"] if flaw else []
    return Verification(report, certificate.fingerprint, [*flaws, *_document_flaws(certificate)])


def _case_list_flaws(report: Report, cases: list[Case]) -> Iterator[str]:
    expected, listed = [case.id for case in cases], [result.id for result in report.cases]
    yield from (
        f"{each}: the case is missing from the report" for each in Counter(expected) - Counter(listed)
    )
    yield from (
        f"{each}: the case is not in the suite, or is there twice"
        for each in Counter(listed) - Counter(expected)
    )
    if listed != expected and sorted(listed) == sorted(expected):
        yield "the cases are not in the suite's order"


def _standing_flaw(report: Report, case: Case, result: CaseResult) -> str | None:
    """Whether the case's entry agrees with the suite, the claims and the waivers."""
    for key, value in identity(case).items():
        if getattr(result, key) != value:
            return f"its {key} is not the suite's"
    exclusion = report.backend.excludes(case)
    if exclusion and result.status != "outside":
        return f"it is listed as {result.status}, but {exclusion}"
    if exclusion and result.message != exclusion:
        return f"the report gives another reason than the claims do: {exclusion}"
    if not exclusion and result.status == "outside":
        return "it is listed as outside the claim, but the claim covers it"
    if result.cause is None:
        return None if result.status in ("passed", "outside") else f"it is {result.status} without a cause"
    unwaived = replace(result, status="not_run" if result.cause in _NOT_RUN else "failed")
    due = waive(unwaived, report.waivers, report.day).status
    if due != result.status:
        return (
            f"it is listed as {result.status}, but its cause '{result.cause}' and the waivers make it {due}"
        )
    if due == "waived" and not any(waiver.covers(case.id, today()) for waiver in report.waivers):
        return "its waiver has expired"
    return None


def _evidence_flaw(certificate: Certificate, case: Case, result: CaseResult) -> str | None:
    needs_outputs = result.cause in ("wrong", "stale") or (result.status == "passed" and not case.breaks)
    if needs_outputs != bool(result.outputs):
        return f"it is listed as {result.status} {'without' if needs_outputs else 'with'} outputs"
    for name in saved_names(case.id) if result.shrunk else ():
        certificate.read(name)
    if result.status != "passed" and not result.inputs and not result.outputs:
        return None
    problem = Problem.of(case)
    if result.inputs != problem.digest:
        return "its inputs are not those that the suite generates"
    if not result.outputs:
        return None
    try:
        outputs = decode(certificate.read(outputs_name(case.id), problem.max_output_bytes + MAX_HEADER_BYTES))
    except TensorFileError as error:
        return f"its outputs cannot be read: {error}"
    if digest(outputs) != result.outputs or len(outputs) != case.ranks:
        return "its outputs are not those that the report names"
    again = judged(problem, outputs, certificate.report.backend.options)
    if (again.status == "passed") != (result.status == "passed"):
        return f"it is listed as {result.status}, but its outputs {again.status}. {again.message}".strip()
    if not _close(again.error_ratio, result.error_ratio) or not _close(
        again.statistic_ratio, result.statistic_ratio
    ):
        return "its error figures are not those of its outputs"
    return None


def _close(found: float | None, stated: float | None) -> bool:
    """Another BLAS sums the float64 reference in another order."""
    if found is None or stated is None:
        return found is stated
    return math.isclose(found, stated, rel_tol=0.01, abs_tol=1e-4)


def _document_flaws(certificate: Certificate) -> Iterator[str]:
    report = certificate.report
    for key, value in report.summary.items():
        if (stated := certificate.stated_summary[key]) != value:
            yield f"the summary gives {key} as {stated!r}, but the cases make it {value!r}"
    for op in report.backend.supports:
        if report.selection.ops and op not in report.selection.ops:
            yield f"{op} is claimed, but was not selected for the run"
    for name in sorted(set(certificate.digests) - {REPORT, *RENDERINGS, *evidence_names(report)}):
        yield f"the manifest lists {name}, which is no part of this report"
    for name in (REPORT, *RENDERINGS):
        try:
            data = certificate.read(name)
        except FormatError as error:
            yield str(error)
            continue
        if name in RENDERINGS and data != RENDERINGS[name](report):
            yield f"{name} does not show what {REPORT} holds"

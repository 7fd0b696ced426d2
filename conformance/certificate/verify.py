"""Checking a certificate without the hardware: regenerate the inputs, and judge the outputs again.

Anybody can recompute a checksum, so those catch accidents only. Everything that the report states and that
follows from the suite, the claims or the outputs is derived here anew.

Facts must agree whichever release wrote them. Wording, error figures and coverage must agree only within a
release, so that later ones are free to change them. A pass that today's judge rejects is a flaw only if the
rules of the certificate's own suite reject it too.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path

from packaging.version import InvalidVersion, Version

from moespec.conformance.cases import SUITE_VERSION, Case, Track
from moespec.conformance.checks import judged
from moespec.conformance.companions import companion
from moespec.conformance.problem import Problem
from moespec.conformance.results import CaseResult, Result, identity
from moespec.errors import FormatError
from .archive import JUNIT, PAGE, REPORT, Certificate, open_certificate
from .evidence import member_names, read_outputs, saved_names, weighed
from .report import Report
from .waivers import today, waive

MAX_FLAWS = 20
_FIRST_RELEASE = Version("0.1.0")
_NOT_RUN = ("unsupported", "unavailable", "abandoned", "interrupted")


@dataclass(frozen=True)
class Verification:
    """The certificate is sound if it has no ``flaws``. Whether it certifies is the report's to say.

    ``report`` has this release's wording, figures and coverage. The search ends at `MAX_FLAWS`.
    """

    report: Report
    flaws: list[str]
    fingerprint: str = ""


class _Flaw(Exception):
    """A case's entry is false."""


def verify(path: Path, track: Track = iter) -> Verification:
    """Raises `FormatError` if the file cannot be read as a certificate at all."""
    with open_certificate(path) as certificate:
        stated = certificate.report
        writer, reader = _release(stated), Version(version("moespec"))
        cases = stated.selection.cases(stated.backend, lambda _, groups: track(groups))
        # What needs no tensor comes first, so that most forgeries show at once.
        flaws = list(islice(_case_list_flaws(stated, cases), MAX_FLAWS)) or list(
            islice(chain(_standing_flaws(stated, cases), _document_flaws(certificate)), MAX_FLAWS)
        )
        if flaws:
            return Verification(stated, flaws)
        report, flaws, differences = _judged_anew(certificate, cases, track)
        if not flaws and differences and certificate.format_version > 1:
            if writer > reader:
                raise FormatError(
                    f"{certificate.path} is from moespec {writer}, whose figures are not those of {reader}; "
                    "upgrade moespec to verify it"
                )
            if not _FIRST_RELEASE <= writer < reader:
                flaws = differences[:MAX_FLAWS]
        return Verification(stated, flaws) if flaws else Verification(report, [], certificate.fingerprint())


def _judged_anew(
    certificate: Certificate, cases: list[Case], track: Track
) -> tuple[Report, list[str], list[str]]:
    """Today's report, the flaws, and where else today's report differs from the certificate's."""
    stated, flaws, differences, results, overturned = certificate.report, [], [], [], {}
    for case, result in zip(track(cases), stated.cases, strict=True):
        try:
            again = _derived(certificate, case, result)
        except (_Flaw, FormatError) as flaw:
            flaws.append(f"{case.id}: {flaw}")
            if len(flaws) == MAX_FLAWS:
                break
            continue
        if result.status == "passed" and again.status != "passed":
            overturned[case.id] = again.message
        elif difference := _difference(result, again):
            differences.append(f"{case.id}: {difference}")
            result = replace(result, error_ratio=again.error_ratio, statistic_ratio=again.statistic_ratio)
        message = again.message if result.status == "outside" else result.message
        results.append(replace(result, message=message, trivial=again.trivial, untrue=again.untrue))
    report = replace(stated, overturned=overturned).with_results(cases, results)
    if not overturned and report.coverage != stated.coverage:
        differences.append("the coverage that the report states is not that of its cases")
    if certificate.stated_summary["statement"] != stated.statement:
        differences.append(f"the summary's statement is not: {stated.statement}")
    return report, flaws, differences


def _release(report: Report) -> Version:
    try:
        return Version(report.moespec_version)
    except InvalidVersion:
        raise FormatError(
            f"the report's moespec_version is not a version: {report.moespec_version!r}"
        ) from None


def _case_list_flaws(report: Report, cases: list[Case]) -> Iterator[str]:
    expected, listed = [case.id for case in cases], [result.id for result in report.cases]
    for each in Counter(expected) - Counter(listed):
        yield f"{each}: the case is missing from the report"
    for each in Counter(listed) - Counter(expected):
        yield f"{each}: the case is not in the suite, or is there twice"
    if listed != expected and sorted(listed) == sorted(expected):
        yield "the cases are not in the suite's order"


def _standing_flaws(report: Report, cases: list[Case]) -> Iterator[str]:
    for case, result in zip(cases, report.cases, strict=True):
        try:
            _check_standing(report, case, result)
            _check_claim(report, case, result)
        except _Flaw as flaw:
            yield f"{case.id}: {flaw}"


def _check_standing(report: Report, case: Case, result: CaseResult) -> None:
    """The case's entry must agree with the suite, its own cause and the waivers."""
    for key, value in identity(case).items():
        if getattr(result, key) != value:
            raise _Flaw(f"its {key} is not the suite's")
    if result.cause is None:
        if result.failed_call:
            raise _Flaw(f"it is {result.status}, but its call '{result.failed_call}' failed")
        if result.status not in ("passed", "outside"):
            raise _Flaw(f"it is {result.status} without a cause")
        return
    unwaived = replace(result, status="not_run" if result.cause in _NOT_RUN else "failed")
    due = waive(unwaived, report.waivers, report.day).status
    if due != result.status:
        raise _Flaw(
            f"it is listed as {result.status}, but its cause '{result.cause}' and the waivers make it {due}"
        )
    if due == "waived" and not any(waiver.covers(case.id, today()) for waiver in report.waivers):
        raise _Flaw("its waiver has expired")


def _check_claim(report: Report, case: Case, result: CaseResult) -> None:
    exclusion = report.backend.excludes(case)
    if bool(exclusion) != (result.status == "outside"):
        raise _Flaw(f"it is listed as {result.status}, but {exclusion or 'the claim covers it'}")
    needs_outputs = result.cause in ("wrong", "stale") or (result.status == "passed" and not case.breaks)
    if needs_outputs != bool(result.outputs) or (result.outputs and case.breaks):
        raise _Flaw(f"it is listed as {result.status} {'with' if result.outputs else 'without'} outputs")


def _derived(certificate: Certificate, case: Case, result: CaseResult) -> Result:
    """What the claims and the stored outputs make of the case. Without outputs, the report's word stands."""
    claims, untrue = certificate.report.backend, None
    for name in saved_names(case.id) if result.shrunk else ():
        certificate.read(name)
    if result.status == "passed" or result.inputs or result.outputs:
        problem = Problem.of(case)
        if result.inputs != problem.digest:
            raise _Flaw("its inputs are not those that the suite generates")
        if not (called := companion(problem, result.failed_call, claims)):
            raise _Flaw(f"it has no call '{result.failed_call}'")
        untrue = called.untrue
        if result.outputs:
            return replace(_judged_again(certificate, called, result), untrue=untrue)
    exclusion = claims.excludes(case) if result.status == "outside" else None
    return Result(result.status, message=exclusion or result.message, untrue=untrue)


def _judged_again(certificate: Certificate, problem: Problem, result: CaseResult) -> Result:
    outputs = read_outputs(certificate, result, problem)
    options, suite = certificate.report.backend.options, certificate.report.selection.suite_version
    again = judged(problem, outputs, options)
    if result.status == "passed" and again.status != "passed":
        then = again if suite == SUITE_VERSION else judged(problem, outputs, options, suite)
        if then.status != "passed":
            raise _Flaw(f"it is listed as passed, but its outputs failed. {then.message}")
    return weighed(again, problem, outputs)


def _difference(stated: CaseResult, again: Result) -> str | None:
    if stated.status == "outside" and stated.message != again.message:
        return f"the report gives another reason than the claims do: {again.message}"
    if stated.status != "passed" and again.status == "passed":
        # A later judge may have lost a false alarm. The case stays as it is listed.
        return f"it is listed as {stated.status}, but its outputs passed"
    if stated.trivial != again.trivial:
        return f"its result is {'' if again.trivial else 'not '}trivial, and the report says otherwise"
    figures = ((stated.error_ratio, again.error_ratio), (stated.statistic_ratio, again.statistic_ratio))
    # Another BLAS sums the float64 reference in another order.
    if not all(math.isclose(a or 0, b or 0, rel_tol=0.01, abs_tol=1e-4) for a, b in figures):
        return "its error figures are not those of its outputs"
    return None


def _document_flaws(certificate: Certificate) -> Iterator[str]:
    report = certificate.report
    for key, value in report.summary.items():
        if key != "statement" and (stated := certificate.stated_summary[key]) != value:
            yield f"the summary gives {key} as {stated!r}, but the cases make it {value!r}"
    for op in report.backend.supports:
        if report.selection.tested_ops and op not in report.selection.tested_ops:
            yield f"{op} is claimed, but was not selected for the run"
    # In format 1 the pages are members, and the fingerprint vouches for them.
    documents = [REPORT, PAGE, JUNIT] if certificate.format_version == 1 else [REPORT]
    evidence = (name for result in report.cases for name in member_names(certificate, result))
    for name in sorted(set(certificate.names) - {*documents, *evidence}):
        yield f"the certificate holds {name}, which is no part of its report"
    for name in documents:
        try:
            certificate.read(name)
        except FormatError as error:
            yield str(error)

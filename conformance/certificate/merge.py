"""Joining the shards of one run into one certificate."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from moespec.conformance.cases import Case
from moespec.conformance.problem import Problem
from moespec.documents import MAX_JSON_BYTES
from moespec.errors import MoespecError
from moespec.text import shorten, without_own_folders
from .archive import CERTIFICATE, REPORT, locate, open_certificate
from .evidence import Member, member_limit, member_names, report_with_coverage
from .report import Report
from .waivers import waive
from .writer import CertificateWriter, writing_certificate


def merge(paths: Sequence[Path], out: Path) -> tuple[Report, str]:
    """Write the whole run's certificate. Returns its report and fingerprint. Nothing is judged again."""
    if any(locate(path).resolve() in (out.resolve(), (out / CERTIFICATE).resolve()) for path in paths):
        raise MoespecError(f"{out} holds one of the shards; merge into another folder")
    shards = _in_order([(path, _report_of(path)) for path in paths])
    reports = [report for _, report in shards]
    merged = replace(
        reports[0],
        created=min(report.created for report in reports),
        seconds=round(sum(report.seconds for report in reports), 1),
        selection=replace(reports[0].selection, shard=None),
        backend=replace(reports[0].backend, device=_united(report.backend.device for report in reports)),
        host=_united(report.host for report in reports),
        folder=without_own_folders(str(out)),
        resumed=sum(report.resumed for report in reports),
        copied=sum(report.copied for report in reports),
    )
    cases = merged.suite_cases()
    found = {result.id: result for report in reports for result in report.cases}
    for index, (path, report) in enumerate(shards):
        if [result.id for result in report.cases] != [case.id for case in cases[index :: len(shards)]]:
            raise MoespecError(f"{path} does not list the cases of its shard")
    merged = merged.with_results(cases, (waive(found[case.id], merged.waivers, merged.day) for case in cases))
    with writing_certificate(out) as writer:
        for index, (path, _) in enumerate(shards):
            _copy_evidence(path, cases[index :: len(shards)], writer)
        return merged, writer.finish(merged)


def _report_of(path: Path) -> Report:
    """One shard is open at a time, as there may be more of them than a process can open."""
    with open_certificate(path) as shard:
        shard.read(REPORT)
        return report_with_coverage(shard)


def _copy_evidence(path: Path, cases: Sequence[Case], writer: CertificateWriter) -> None:
    with open_certificate(path) as shard:
        for case, result in zip(cases, shard.report.cases, strict=True):
            for name in member_names(shard, result):
                # The case's own limit takes drawing its inputs, so only a large member is held to it.
                large = name in shard.names and shard.size(name) > MAX_JSON_BYTES
                limit = member_limit(Problem.of(case)) if large else MAX_JSON_BYTES
                writer.add(Member(name, [shard.read(name, limit)]))


def _in_order(shards: list[tuple[Path, Report]]) -> list[tuple[Path, Report]]:
    """Shards 1 to n of one run, each once."""
    by_index: dict[int, tuple[Path, Report]] = {}
    first, expected = shards[0][0], _shared(shards[0][1])
    for path, report in shards:
        if report.selection.shard is None:
            raise MoespecError(f"{path} is not a shard: it was made without --shard")
        if report.interrupted:
            raise MoespecError(f"{path} was interrupted; run its command again to finish it")
        for what, value in _shared(report).items():
            if value != expected[what]:
                raise MoespecError(f"{first} and {path} differ in their {what}")
        index, count = report.selection.shard
        if index in by_index:
            raise MoespecError(f"{by_index[index][0]} and {path} are both shard {index}/{count}")
        by_index[index] = path, report
    if missing := [f"{index}/{count}" for index in range(1, count + 1) if index not in by_index]:
        raise MoespecError(f"shards are missing: {shorten(', '.join(missing), 200)}")
    return [by_index[index] for index in sorted(by_index)]


def _shared(report: Report) -> dict[str, object]:
    return {
        "versions": (report.moespec_version, report.selection.suite_version),
        "tier, seed, model or selection": replace(report.selection, shard=None),
        "number of shards": report.selection.shard and report.selection.shard[1],
        "backend or its claims": replace(report.backend, device={}),
        "waivers": report.waivers,
    }


def _united(descriptions: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Shards may run on different machines. Show every value."""
    values: dict[str, dict[str, None]] = {}
    for description in descriptions:
        for key, value in description.items():
            values.setdefault(key, {})[value] = None
    return {key: shorten(" | ".join(seen)) for key, seen in values.items()}

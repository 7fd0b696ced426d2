"""Joining the shards of one run into one certificate."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from moespec.conformance.cases import Case
from moespec.conformance.problem import Problem
from moespec.conformance.results import CaseResult
from moespec.documents import MAX_JSON_BYTES
from moespec.errors import MoespecError
from moespec.text import shorten
from .folder import REPORT, Certificate, CertificateWriter, outputs_name, saved_names
from .report import Report
from .waivers import waive


def merge(folders: Sequence[Path], out: Path) -> tuple[Report, str]:
    """Write the whole run's certificate. Returns its report and fingerprint. Nothing is judged again."""
    if any(out.resolve() == folder.resolve() for folder in folders):
        raise MoespecError(f"{out} is one of the shards; merge into another folder")
    shards = _in_order([Certificate(folder) for folder in folders])
    reports = [shard.report for shard in shards]
    found: dict[str, tuple[Certificate, CaseResult]] = {}
    for shard in shards:
        shard.read(REPORT)
        if [case.id for case in shard.report.cases] != [case.id for case in shard.report.suite_cases()]:
            raise MoespecError(f"{shard.folder} does not list the cases of its shard")
        found |= {result.id: (shard, result) for result in shard.report.cases}
    selection = replace(reports[0].selection, shard=None)
    merged = replace(
        reports[0],
        created=min(report.created for report in reports),
        seconds=round(sum(report.seconds for report in reports), 1),
        selection=selection,
        backend=replace(reports[0].backend, device=_united(report.backend.device for report in reports)),
        host=_united(report.host for report in reports),
        folder=str(out),
    )
    cases = merged.suite_cases()
    merged = replace(merged, cases=[waive(found[case.id][1], merged.waivers, merged.day) for case in cases])
    writer = CertificateWriter(out)
    for case in cases:
        _copy_evidence(case, *found[case.id], writer)
    return merged, writer.finish(merged)


def _copy_evidence(case: Case, shard: Certificate, result: CaseResult, writer: CertificateWriter) -> None:
    for name in saved_names(case.id) if result.shrunk else ():
        writer.add(name, [shard.read(name)])
    if result.outputs:
        name = outputs_name(case.id)
        # The case's own limit takes drawing its inputs, so only a large file is held to it.
        large = (path := shard.folder / name).is_file() and path.stat().st_size > MAX_JSON_BYTES
        writer.add(name, [shard.read_outputs(case.id, Problem.of(case)) if large else shard.read(name)])


def _in_order(shards: list[Certificate]) -> list[Certificate]:
    """Shards 1 to n of one run, each once."""
    by_index: dict[int, Certificate] = {}
    for shard in shards:
        if shard.report.selection.shard is None:
            raise MoespecError(f"{shard.folder} is not a shard: it was made without --shard")
        for what, value in _shared(shard.report).items():
            if value != _shared(shards[0].report)[what]:
                raise MoespecError(f"{shards[0].folder} and {shard.folder} differ in their {what}")
        index, count = shard.report.selection.shard
        if index in by_index:
            raise MoespecError(f"{by_index[index].folder} and {shard.folder} are both shard {index}/{count}")
        by_index[index] = shard
    if missing := [f"{index}/{count}" for index in range(1, count + 1) if index not in by_index]:
        raise MoespecError(f"shards are missing: {shorten(', '.join(missing), 200)}")
    return [by_index[index] for index in sorted(by_index)]


def _shared(report: Report) -> dict[str, object]:
    return {
        "versions": (report.moespec_version, report.selection.suite_version),
        "tier, seed or selection": replace(report.selection, shard=None),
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

"""A report in the terminal."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from moespec.conformance.cases import matches
from moespec.conformance.certificate.archive import CERTIFICATE, PAGE
from moespec.conformance.certificate.report import EXIT_CODES, Report, tally
from moespec.conformance.claims import Claims
from moespec.conformance.results import CaseResult, format_ratio
from moespec.text import plain_text
from .progress import one_line

INTERRUPTED = 130

_COLUMNS = {
    "passed": "green",
    "failed": "bold red",
    "not_run": "yellow",
    "waived": "yellow",
    "outside": "dim",
}
_VERDICTS = {"passed": "bold green", "failed": "bold red", "incomplete": "bold yellow"}
_SHOWN = 5
_SHOWN_GROUPS = 12


def make_console() -> Console:
    """It takes no text for markup, and never breaks a line, so that commands can be copied."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    return console


def indented(text: str) -> str:
    return textwrap.indent(plain_text(text), "    ")


def conclude(report: Report, folder: Path, fingerprint: str) -> NoReturn:
    """Print the report, and exit as its verdict says."""
    console = make_console()
    print_coverage(console, report)
    _print_table(console, report)
    _print_failures(console, report)
    for status, title in (("not_run", "Claimed, but not run"), ("outside", "Outside the claim")):
        _print_reasons(console, title, report, status)
    if report.ends_below_some_ranks:
        console.print(one_line(_rank_line(report.backend)), style="yellow")
    print_waivers(console, report)
    print_verdict(console, report)
    if report.interrupted:
        console.print("Run the same command again to resume.")
    console.print(plain_text(f"Report: {folder / PAGE}\nCertificate: {folder / CERTIFICATE}"))
    console.print(f"Fingerprint: {fingerprint}", style="dim")
    raise typer.Exit(INTERRUPTED if report.interrupted else EXIT_CODES[report.verdict])


def print_verdict(console: Console, report: Report) -> None:
    _print_list(console, "Missing for the coverage floor", report.coverage.gaps)
    for line in report.about_the_model:
        console.print(one_line(line))
    console.print(
        Text.assemble((f"{report.verdict.upper()} ", _VERDICTS[report.verdict]), one_line(report.statement))
    )


def print_coverage(console: Console, report: Report) -> None:
    _print_list(console, "Covered", report.coverage.sentences)
    if not report.selection.model:
        models = [f"{', '.join(names)}: {claims}" for claims, names in report.models_by_claims.items()]
        _print_list(console, "Real models that the claims admit", models or ["None."])


def _print_list(console: Console, title: str, lines: list[str]) -> None:
    if lines:
        console.print(f"{title}:", style="bold")
        console.print(indented("\n".join(map(one_line, lines))) + "\n")


def print_waivers(console: Console, report: Report) -> None:
    for waiver in report.waivers:
        state = "expired on" if waiver.expires < report.day else "until"
        console.print(
            one_line(f"Waiver {state} {waiver.expires}: {', '.join(waiver.cases)}: {waiver.reason}")
        )
        if not any(matches(case.id, waiver.cases) for case in report.cases):
            console.print(indented("It names no case of this run."), style="yellow")


def print_claims(console: Console, claims: Claims) -> None:
    for line in _claim_lines(claims):
        console.print(indented(one_line(line)))


def _claim_lines(claims: Claims) -> Iterator[str]:
    if claims.device:
        yield "; ".join(f"{key}: {value}" for key, value in claims.device.items())
    if claims.simulated:
        yield "Simulated: it runs on the CPU, and certifies no GPU or other accelerator."
    alike: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = {}
    for op, dtypes in claims.supports.items():
        alike.setdefault((tuple(dtypes), tuple(claims.limits.get(op, ()))), []).append(op)
    for (claimed, limits), ops in alike.items():
        where = f" where {'; '.join(limits)}" if limits else ""
        yield f"{', '.join(ops)}: {' '.join(claimed) or 'no dtype'}{where}"
    if claims.options:
        yield f"Declared arithmetic: {', '.join(claims.options)}"
    if claims.refuses_invalid:
        yield "Refuses invalid input."
    if claims.views:
        yield "Takes strided rows."
    if claims.max_ranks:
        yield _rank_line(claims)


def _rank_line(claims: Claims) -> str:
    why = f": {claims.max_ranks_reason}" if claims.max_ranks_reason else "."
    return f"Claimed {claims.rank_limit}{why}"


def _print_table(console: Console, report: Report) -> None:
    name, selection, totals = report.backend.name, report.selection, tally(report.cases)
    console.print(
        one_line(f"{name}: {report.subject}, seed {selection.seed}, {report.seconds:g} s"),
        style="bold",
    )
    shown = [status for status in _COLUMNS if totals[status] or status in ("passed", "failed")]
    table = Table(box=box.SIMPLE, show_footer=True, pad_edge=False, collapse_padding=True)
    table.add_column("Operator", "Total")
    for status in shown:
        table.add_column(status.replace("_", " ").capitalize(), f"{totals[status]:,}", justify="right")
    table.add_column("Error/bound", justify="right")
    rows: dict[str, list[CaseResult]] = {}
    for case in sorted(report.cases, key=lambda case: not report.backend.supports.get(case.op)):
        rows.setdefault(case.op if report.backend.supports.get(case.op) else "(not claimed)", []).append(case)
    for op, cases in rows.items():
        counts = tally(cases)
        worst = max((case.error_ratio for case in cases if case.error_ratio is not None), default=None)
        cells = [Text(f"{counts[each]:,}", _COLUMNS[each] if counts[each] else "dim") for each in shown]
        table.add_row(Text(one_line(op)), *cells, "" if worst is None else format_ratio(worst))
    console.print(table)


def _print_failures(console: Console, report: Report) -> None:
    groups = [group for group in report.failure_groups if group.status != "waived"]
    for group in groups[:_SHOWN_GROUPS]:
        heading, example = group.status.replace("_", " ").upper(), group.example
        console.print(Text.assemble((f"{heading} ", _COLUMNS[group.status]), (one_line(group.title), "bold")))
        console.print(_with_code(group.finding))
        if group.advice:
            console.print(_with_code(group.advice))
        console.print(indented(f"For example, {example.id}{', shrunk' * bool(example.shrunk)}:"))
        console.print(indented(indented(example.shrunk or example.message)))
        if report.adapter:
            console.print(indented(indented(report.replay_command(example))), style="cyan")
        console.print()
    if rest := groups[_SHOWN_GROUPS:]:
        cases = sum(len(group.cases) for group in rest)
        console.print(f"... and {len(rest):,} more groups, of {cases:,} cases, in the report.\n")


def _with_code(sentences: str) -> Text:
    parts = indented(sentences).split("`")
    return Text.assemble(*((part, "bold cyan" if place % 2 else "") for place, part in enumerate(parts)))


def _print_reasons(console: Console, title: str, report: Report, status: str) -> None:
    # The table's last row is enough for operators that were neither claimed nor asked for.
    ops = report.selection.ops or [op for op, dtypes in report.backend.supports.items() if dtypes]
    own = (case for case in report.cases if case.status == status and case.op in ops)
    reasons = Counter(case.message for case in own if case.cause != "unsupported").most_common()
    if reasons:
        console.print(f"{title}:", style="bold")
        for reason, count in reasons[:_SHOWN]:
            console.print(f"{count:>7,}  {one_line(reason)}")
        console.print(
            f"... and {len(reasons) - _SHOWN:,} more reasons in the report.\n"
            if len(reasons) > _SHOWN
            else ""
        )

"""moespec faults"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from moespec.cli import options
from moespec.errors import MoespecError

if TYPE_CHECKING:
    from rich.console import Console

    from moespec.conformance.calibration import Score
    from moespec.conformance.faults import Finding

_ALARMS_SHOWN = 5


def command(
    op: options.OpOption = None,
    fault: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT", help="Only faults with this in their names, explained. May be repeated."
        ),
    ] = None,
    tier: options.TierOption = options.Tier.full,
    seed: options.SeedOption = 0,
    seeds: Annotated[
        int,
        typer.Option(metavar="N", min=0, help="Run the correct backends on this many seeds, from --seed on."),
    ] = 1,
) -> None:
    """Score the suite itself: it must fail every faulty backend, and pass every correct one.

    Exits 1 if a fault survives or a correct backend fails.
    """
    from moespec import OPSET_VERSION
    from moespec.cli.progress import tracked
    from moespec.cli.summary import make_console
    from moespec.conformance.calibration import calibrate
    from moespec.conformance.cases import suite
    from moespec.conformance.faults import catalogue, hunt

    cases = suite(tier.value, seed, op, opset=OPSET_VERSION)
    operators = {case.op for case in cases}
    chosen = [
        each
        for each in catalogue()
        if each.kernel.op in operators and (not fault or any(text in each.name for text in fault))
    ]
    if not chosen:
        raise MoespecError(f"no fault's name has {' or '.join(map(repr, fault or ()))} in it")
    too_large = [each for each in chosen if each.tier == "large" and tier != options.Tier.large]
    runnable = [each for each in chosen if each not in too_large]

    console = make_console()
    findings = hunt(runnable, cases, track=lambda items: tracked("Faults", items))
    _print_findings(console, findings, explain=bool(fault))
    for each in too_large:
        console.print(f"Not run: {each.name} shows only with --tier large.", style="yellow")

    scores: list[Score] = []
    if seeds and not fault:
        drawn = [
            case
            for number in range(seed, seed + seeds)
            for case in suite(tier.value, number, op, opset=OPSET_VERSION)
        ]
        scores = calibrate(tracked("Correct backends", drawn))
        _print_scores(console, scores, seeds)
    if not findings or not all(each.caught for each in findings) or any(each.false_alarms for each in scores):
        raise typer.Exit(1)


def _print_findings(console: "Console", findings: Sequence["Finding"], *, explain: bool) -> None:
    from moespec.cli.summary import indented

    # A fault counts as caught only in both of its kernels, so the worse finding speaks for it.
    pairs = list(zip(findings[::2], findings[1::2], strict=True))
    rows = [(min(pair, key=lambda each: each.caught), pair[0].caught_by_allclose) for pair in pairs]
    width = max((len(each.fault.name) for each in findings), default=0)
    console.print(f"{'Fault':{width}}  allclose  Caught by", style="bold")
    # What needs attention comes last, where it stays on the screen.
    for each, by_allclose in sorted(rows, key=lambda row: not row[0].caught):
        outcome = f"NO CATCH: {each.mistake} ({each.case})" if each.mistake else each.case
        usual = "caught" if by_allclose else "missed"
        line = f"{each.fault.name:{width}}  {usual:8}  {outcome or f'SURVIVED in {each.style.name}'}"
        console.print(line, style="" if each.caught else "red")
        if explain or not each.caught:
            source = each.fault.source and f"Seen in: {each.fault.source}"
            only = each.fault.when and f"Only when {each.fault.when}."
            console.print(indented("\n".join(filter(None, (each.fault.what, only, source, each.message)))))
    caught, usually = sum(each.caught for each, _ in rows), sum(by_allclose for _, by_allclose in rows)
    console.print(
        f"\nThe suite caught {caught} of {len(rows)} faults; allclose on random data, {usually}.",
        style="bold",
    )


def _print_scores(console: "Console", scores: Sequence["Score"], seeds: int) -> None:
    from rich import box
    from rich.table import Table

    from moespec.cli.summary import indented

    table = Table("Correct backend", box=box.SIMPLE_HEAD)
    for heading in ("Cases", "False alarms", "Error / bound", "Statistic / limit"):
        table.add_column(heading, justify="right")
    for each in scores:
        ratios = (f"{ratio:.3f}" for ratio in (each.error_over_bound, each.statistic_over_limit))
        table.add_row(each.backend, str(each.cases), str(len(each.false_alarms)), *ratios)
    console.print(table)
    for each in scores:
        for alarm in each.false_alarms[:_ALARMS_SHOWN]:
            console.print(indented(f"{each.backend}: {alarm}"), style="red")
    alarms = sum(len(each.false_alarms) for each in scores)
    span = "1 seed" if seeds == 1 else f"{seeds} seeds"
    console.print(f"False alarms on {len(scores)} correct backends and {span}: {alarms}.", style="bold")

"""moespec faults"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from moespec.cli import options
from moespec.errors import MoespecError

if TYPE_CHECKING:
    from rich.console import Console

    from moespec.conformance.calibration import Score
    from moespec.conformance.cases import Case
    from moespec.conformance.claims import Claims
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
    claims: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Only inside these claims: 'any', or a realistic one. May be repeated."
        ),
    ] = None,
) -> None:
    """Score the suite itself: it must fail every faulty backend, and pass every correct one.

    Exits 1 if a fault survives or a correct backend fails.
    """
    from moespec.cli.progress import tracked
    from moespec.cli.summary import make_console
    from moespec.conformance.calibration import calibrate
    from moespec.conformance.faults import catalogue, hunt, possible
    from moespec.conformance.faults.realistic import UNLIMITED, realistic_claims
    from moespec.spec.registry import operator

    if unknown := [name for name in claims or () if name not in realistic_claims()]:
        raise MoespecError(f"no claims are called {unknown[0]!r}; there are {', '.join(realistic_claims())}")
    operators = [operator(name).name for name in op or ()]
    chosen = [
        each
        for each in catalogue()
        if (not op or each.kernel.op in operators) and (not fault or any(text in each.name for text in fault))
    ]
    if not chosen:
        raise MoespecError(f"no fault's name has {' or '.join(map(repr, fault or ()))} in it")
    too_large = [each for each in chosen if each.tier == "large" and tier != options.Tier.large]
    runnable = [each for each in chosen if each not in too_large]
    selected = [realistic_claims()[name].only(operators) for name in claims or realistic_claims()]

    console, findings = make_console(), list["Finding"]()
    for claim in selected:
        if faults := possible(runnable, claim):
            cases, unlimited = (
                _inside(claim, tier.value, seed, {each.kernel.op for each in faults}),
                claim.name == UNLIMITED,
            )
            found = hunt(
                faults, cases, claim, baseline=unlimited, track=partial(tracked, f"Faults in {claim.name}")
            )
            _print_findings(console, found, "" if unlimited else claim.name, explain=bool(fault))
            findings += found
    for each in (each for each in too_large if any(possible([each], claim) for claim in selected)):
        console.print(f"Not run: {each.name} shows only with --tier large.", style="yellow")

    scores: list[Score] = []
    if seeds and not fault:
        numbers = range(seed, seed + seeds)
        scores = calibrate(case for number in numbers for case in _shown_cases(selected, tier.value, number))
        _print_scores(console, scores, seeds)
    if not findings or not all(each.caught for each in findings) or any(each.false_alarms for each in scores):
        raise typer.Exit(1)


def _shown_cases(selected: Sequence["Claims"], tier: str, seed: int) -> Iterable["Case"]:
    """Each case once, though most lie inside several of the claims."""
    from moespec.cli.progress import tracked

    listed = tracked(f"Listing the cases of seed {seed}", selected)
    cases = {repr(case): case for claims in listed for case in _inside(claims, tier, seed, claims.supports)}
    return tracked(f"Correct backends on seed {seed}", list(cases.values()))


def _inside(claims: "Claims", tier: str, seed: int, ops: Iterable[str]) -> list["Case"]:
    from moespec.conformance.cases import SUITE_VERSION

    return [case for case in claims.suite(tier, seed, list(ops), SUITE_VERSION) if not claims.excludes(case)]


def _print_findings(console: "Console", findings: Sequence["Finding"], within: str, *, explain: bool) -> None:
    """Inside limited claims, the faults that were caught are only counted."""
    from moespec.cli.summary import indented

    # A fault counts as caught only in both of its kernels, so the worse finding speaks for it.
    pairs = list(zip(findings[::2], findings[1::2], strict=True))
    rows = [(min(pair, key=lambda each: each.caught), pair[0].caught_by_allclose) for pair in pairs]
    width = max((len(each.fault.name) for each in findings), default=0)
    if not within:
        console.print(f"{'Fault':{width}}  allclose  Caught by", style="bold")
    # What needs attention comes last, where it stays on the screen.
    for each, by_allclose in sorted(rows, key=lambda row: not row[0].caught):
        if within and each.caught and not explain:
            continue
        outcome = f"NO CATCH: {each.mistake} ({each.case})" if each.mistake else each.case
        usual = "" if within else "caught" if by_allclose else "missed"
        line = f"{each.fault.name:{width}}  {usual:8}  {outcome or f'SURVIVED in {each.style.name}'}"
        console.print(line, style="" if each.caught else "red")
        if explain or not each.caught:
            source = each.fault.source and f"Seen in: {each.fault.source}"
            only = each.fault.when and f"Only when {each.fault.when}."
            console.print(indented("\n".join(filter(None, (each.fault.what, only, source, each.message)))))
    caught, usually = sum(each.caught for each, _ in rows), sum(by_allclose for _, by_allclose in rows)
    unlimited = f"\nThe suite caught {caught} of {len(rows)} faults; allclose on random data, {usually}."
    limited = f"Inside {within}, it caught {caught} of the {len(rows)} faults that can occur."
    console.print(limited if within else unlimited, style="bold")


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

"""moespec verify"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

_SHOWN = 20


def command(
    certificate: Annotated[Path, typer.Argument(help="The certificate's folder.")],
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw a page of what was verified.")
    ] = None,
) -> None:
    """Check a certificate without the hardware: regenerate the inputs and judge the outputs again.

    Exit 0: intact, and its run passed. 1: changed, or some cases failed.
    2: not readable. 3: intact, but some claimed cases did not run, or passed then and fail today's judge.
    """
    from moespec.cli.progress import one_line, tracked
    from moespec.cli.summary import make_console, print_claims, print_verdict, print_waivers
    from moespec.conformance.cases import SUITE_VERSION
    from moespec.conformance.certificate.folder import folder_of, write_page
    from moespec.conformance.certificate.report import EXIT_CODES
    from moespec.conformance.certificate.verify import verify

    folder = folder_of(certificate)
    found = verify(folder, partial(tracked, "verifying"))
    console, report, selection = make_console(), found.report, found.report.selection
    if found.flaws:
        for flaw in found.flaws[:_SHOWN]:
            console.print(one_line(flaw))
        more = f"; the first {_SHOWN} are above" if len(found.flaws) > _SHOWN else ""
        console.print(f"NOT VERIFIED Flaws in the certificate: {len(found.flaws):,}{more}.", style="bold red")
        raise typer.Exit(1)
    if html:
        write_page(html, [report], [folder])
    run = f"{selection.tier} tier, seed {selection.seed}, suite {selection.suite_version}, {report.day}"
    console.print(one_line(f"{report.backend.name}: {run}"), style="bold")
    print_claims(console, report.backend)
    print_waivers(console, report)
    judged = sum(bool(case.outputs) for case in report.cases)
    console.print(f"The certificate is intact. Cases whose outputs were judged again: {judged:,}.")
    if refused := sum(case.status == "passed" and not case.outputs for case in report.cases):
        console.print(f"Refusals of invalid input, which rest on the report's word: {refused:,}.")
    console.print("This shows whether the outputs conform, not where they were computed.")
    if selection.suite_version < SUITE_VERSION:
        console.print(f"Suite {SUITE_VERSION} has more cases, on which this certificate is silent.")
    if found.outdated:
        console.print(
            one_line(
                f"PAGES NOT VERIFIED They are from moespec {report.moespec_version}, and differ from this "
                "release's. Do not rely on report.html or junit.xml: --html FILE draws what was verified."
            ),
            style="bold yellow",
        )
    for case, why in list(report.overturned.items())[:_SHOWN]:
        console.print(one_line(f"{case} passed then, and fails today's judge: {why}"))
    print_verdict(console, report)
    console.print(f"Fingerprint: {found.fingerprint}", style="dim")
    raise typer.Exit(EXIT_CODES[report.verdict])

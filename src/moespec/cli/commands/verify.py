"""moespec verify"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer


def command(
    certificate: Annotated[Path, typer.Argument(help="The certificate's file, or the folder that holds it.")],
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw a page of what was verified.")
    ] = None,
) -> None:
    """Check a certificate without the hardware: regenerate the inputs and judge the outputs again.

    Exit 0: it certifies. 1: it was changed, or some cases failed. 2: it cannot be read.
    3: it is intact but does not certify, as with a shard, a quick run or a simulated device.
    """
    from moespec.cli.progress import one_line, tracked
    from moespec.cli.summary import make_console, print_claims, print_coverage, print_verdict, print_waivers
    from moespec.conformance.cases import SUITE_VERSION
    from moespec.conformance.certificate.verify import MAX_FLAWS, verify
    from moespec.conformance.certificate.writer import check_page, write_page

    if html:
        check_page(html)
    found = verify(certificate, partial(tracked, "verifying"))
    console, report, selection = make_console(), found.report, found.report.selection
    if found.flaws:
        for flaw in found.flaws:
            console.print(one_line(flaw))
        count = f"{len(found.flaws)}{' or more' if len(found.flaws) == MAX_FLAWS else ''}"
        console.print(f"NOT VERIFIED Flaws in the certificate: {count}.", style="bold red")
        raise typer.Exit(1)
    if html:
        write_page(html, [report])
    versions = f"opset {report.backend.opset}, suite {selection.suite_version}"
    run = f"{report.subject}, seed {selection.seed}, {versions}, {report.day}"
    console.print(one_line(f"{report.backend.name}: {run}"), style="bold")
    print_claims(console, report.backend)
    print_waivers(console, report)
    print_coverage(console, report)
    judged = sum(bool(case.outputs) for case in report.cases)
    console.print(f"The certificate is intact. Cases whose outputs were judged again: {judged:,}.")
    if refused := sum(case.status == "passed" and not case.outputs for case in report.cases):
        console.print(f"Refusals of invalid input, which rest on the report's word: {refused:,}.")
    if report.resumed:
        console.print(f"Results from before an interruption of the run: {report.resumed:,}.")
    console.print("This shows whether the outputs conform, not where they were computed.")
    console.print("The pages beside a certificate are no evidence. --html FILE draws what was verified.")
    if selection.suite_version < SUITE_VERSION:
        console.print(f"Suite {SUITE_VERSION} has more cases, on which this certificate is silent.")
    for case, why in list(report.overturned.items())[:MAX_FLAWS]:
        console.print(one_line(f"{case} passed then, and fails today's judge: {why}"))
    print_verdict(console, report)
    console.print(f"Fingerprint: {found.fingerprint}", style="dim")
    raise typer.Exit(0 if report.certifies else 1 if report.verdict == "failed" else 3)

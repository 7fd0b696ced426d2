"""moespec verify"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

_SHOWN = 20


def command(certificate: Annotated[Path, typer.Argument(help="The certificate's folder.")]) -> None:
    """Check a certificate without the hardware: regenerate the inputs and judge the outputs again.

    Exit 0: intact, and its run passed. 1: changed, or some cases failed.
    2: not readable. 3: intact, but some claimed cases did not run.
    """
    from ...conformance.certificate.folder import folder_of
    from ...conformance.certificate.report import EXIT_CODES
    from ...conformance.certificate.verify import verify
    from ..progress import one_line, tracked
    from ..summary import make_console, print_verdict

    found = verify(folder_of(certificate), partial(tracked, "verifying"))
    console, report = make_console(), found.report
    if found.flaws:
        for flaw in found.flaws[:_SHOWN]:
            console.print(one_line(flaw))
        more = f"; the first {_SHOWN} are above" if len(found.flaws) > _SHOWN else ""
        console.print(
            f"NOT VERIFIED The certificate has {len(found.flaws):,} flaw(s){more}.", style="bold red"
        )
        raise typer.Exit(1)
    claimed = dict.fromkeys(case.op for case in report.cases if case.status != "outside")
    judged = sum(bool(case.outputs) for case in report.cases)
    refused = sum(case.status == "passed" and not case.outputs for case in report.cases)
    console.print(
        one_line(f"{report.backend.name}: {report.selection.tier} tier, seed {report.selection.seed}"),
        style="bold",
    )
    console.print(f"Operators: {', '.join(claimed) or 'none'}")
    console.print(f"The certificate is intact. The outputs of {judged:,} cases were judged again.")
    if refused:
        console.print(
            f"{refused:,} refusals of invalid input leave no outputs, and rest on the report's word."
        )
    console.print("This shows whether the outputs conform, not where they were computed.")
    print_verdict(console, report)
    console.print(f"Fingerprint: {found.fingerprint}", style="dim")
    raise typer.Exit(EXIT_CODES[report.verdict])

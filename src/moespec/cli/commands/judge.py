"""moespec judge"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from moespec.cli import options


def command(
    cases: Annotated[Path, typer.Argument(help="The folder that `moespec cases` wrote.")],
    outputs: Annotated[Path, typer.Argument(help="Your output_N.pb files, at the same paths.")],
    out: options.OutOption = options.DEFAULT_OUT,
    waivers: options.WaiversOption = None,
) -> None:
    """Judge outputs that were written to files, and write a certificate. Exits as certify does."""
    from moespec.cli.progress import tracked
    from moespec.cli.summary import conclude
    from moespec.conformance.case_folder import judge_files
    from moespec.conformance.certificate.waivers import read_waivers

    granted = read_waivers(waivers) if waivers else []
    report, fingerprint = judge_files(cases, outputs, out, granted, partial(tracked, "judging"))
    conclude(report, out, fingerprint)

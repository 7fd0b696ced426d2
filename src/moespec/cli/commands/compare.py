"""moespec compare"""

from pathlib import Path
from typing import Annotated

import typer

from moespec.text import plain_text


def command(
    certificates: Annotated[list[Path], typer.Argument(help="The certificates' folders.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("comparison.html"),
) -> None:
    """Show several reports side by side, in one HTML page. They are not verified."""
    from moespec.conformance.certificate.folder import REPORT, folder_of, write_page
    from moespec.conformance.certificate.report import read_report
    from moespec.files import inside

    folders = [folder_of(certificate) for certificate in certificates]
    write_page(out, [read_report(inside(folder, REPORT))[0] for folder in folders], folders)
    print(plain_text(f"Wrote {out}"))

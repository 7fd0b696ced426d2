"""moespec compare"""

from pathlib import Path
from typing import Annotated

import typer

from ...spec.errors import MoespecError
from ...spec.text import plain_text


def command(
    certificates: Annotated[list[Path], typer.Argument(help="The certificates' folders.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("comparison.html"),
) -> None:
    """Show several reports side by side, in one HTML page. They are not verified."""
    from ...conformance.certificate.folder import RENDERINGS, REPORT, folder_of
    from ...conformance.certificate.html import render_html
    from ...conformance.certificate.report import read_report
    from ...conformance.storage import inside, write_bytes

    folders = [folder_of(certificate) for certificate in certificates]
    if out.is_dir() or any(
        out.resolve() == (each / name).resolve() for each in folders for name in (REPORT, *RENDERINGS)
    ):
        raise MoespecError(f"{out} is a folder or part of a certificate; name a new .html file")
    write_bytes(out, [render_html(*(read_report(inside(folder, REPORT))[0] for folder in folders))])
    print(plain_text(f"Wrote {out}"))

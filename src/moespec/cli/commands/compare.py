"""moespec compare"""

from pathlib import Path
from typing import Annotated

import typer

from moespec.text import plain_text


def command(
    certificates: Annotated[list[Path], typer.Argument(help="The certificates' files or folders.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("comparison.html"),
) -> None:
    """Show several reports side by side, in one HTML page. They are not verified."""
    from moespec.conformance.certificate.archive import open_certificate
    from moespec.conformance.certificate.evidence import report_with_coverage
    from moespec.conformance.certificate.writer import check_page, write_page

    check_page(out)
    reports = []
    for path in certificates:
        with open_certificate(path) as certificate:
            reports.append(report_with_coverage(certificate))
    write_page(out, reports)
    print(plain_text(f"Wrote {out}"))

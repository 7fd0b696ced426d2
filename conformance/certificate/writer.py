"""Writing a certificate and its pages: whole or not at all, and never over a file that is not ours."""

import contextlib
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from moespec.documents import read_json
from moespec.errors import FormatError
from moespec.files import file_digest, inside, make_folder, refuse_foreign, staged, write_bytes
from .archive import CERTIFICATE, JUNIT, MANIFEST, PAGE, REPORT
from .evidence import SAVED_CASE, Member
from .html import render_html
from .junit import render_junit
from .report import Report

# How each file begins, in every release.
_OURS = {
    CERTIFICATE: rb"(?s)PK\x03\x04.{26}(report\.json|outputs/|differences/|failures/)",
    REPORT: rb'\s*\{\s*"format":\s*"moespec-report"',
    PAGE: rb"\s*<!DOCTYPE html>\s*(<(html|head|meta)\b[^>]*>\s*)*<title>[^<]*: moespec conformance<",
    JUNIT: rb'<\?xml [^>]*>\s*<testsuites name="moespec: ',
}


class CertificateWriter:
    """Takes members one by one, so that no run holds its outputs in memory, and the report last."""

    def __init__(self, stage: Path, archive: zipfile.ZipFile) -> None:
        self._stage = stage
        self._archive = archive

    def add(self, member: Member) -> None:
        entry = zipfile.ZipInfo(member.name)
        entry.compress_type, entry.external_attr = zipfile.ZIP_DEFLATED, 0o644 << 16
        with self._archive.open(entry, "w", force_zip64=True) as file:
            for piece in member.pieces:
                file.write(piece)

    def finish(self, report: Report) -> str:
        """Returns the fingerprint, which is the SHA-256 of the file."""
        data = report.to_bytes()
        self.add(Member(REPORT, [data]))
        self._archive.close()
        for name, view in ((REPORT, data), (PAGE, render_html(report)), (JUNIT, render_junit(report))):
            (self._stage / name).write_bytes(view)
        return file_digest(self._stage / CERTIFICATE)


def prepare_folder(out: Path) -> None:
    """Find out before any work whether the certificate could be written."""
    make_folder(out)
    for name, beginning in _OURS.items():
        refuse_foreign(out / name, beginning)


@contextlib.contextmanager
def writing_certificate(out: Path) -> Iterator[CertificateWriter]:
    """What the folder held stays as it is until the block has finished the new certificate."""
    prepare_folder(out)
    try:
        with staged(out) as stage:
            with (stage / CERTIFICATE).open("wb") as file:
                with zipfile.ZipFile(file, "w") as archive:
                    yield CertificateWriter(stage, archive)
                file.flush()
                os.fsync(file.fileno())
            prepare_folder(out)
            # It goes before the pages, which are part of an earlier certificate in format 1.
            (stage / CERTIFICATE).replace(out / CERTIFICATE)
    except OSError as error:
        raise FormatError(f"{out / CERTIFICATE} cannot be written: {error.strerror}") from None
    _remove_format_1(out)


def check_page(out: Path) -> None:
    if out.name == PAGE and any((out.parent / name).exists() for name in (CERTIFICATE, MANIFEST)):
        raise FormatError(f"{out} belongs to the certificate beside it; name another file")
    refuse_foreign(out, _OURS[PAGE])


def write_page(out: Path, reports: Sequence[Report]) -> None:
    check_page(out)
    write_bytes(out, [render_html(*reports)])


def _remove_format_1(folder: Path) -> None:
    """Remove what is left of an earlier certificate, where nobody has changed it. Every other file stays."""
    try:
        listed = read_json(inside(folder, MANIFEST), "manifest")["files"]
    except FormatError:
        return
    for name, digest in listed.items():
        ours = re.fullmatch(rf"(outputs|failures)/.*(\.safetensors|/{SAVED_CASE})", name)
        with contextlib.suppress(FormatError, OSError):
            if ours and (path := inside(folder, name)).is_file() and file_digest(path) == digest:
                path.unlink()
                for parent in path.relative_to(folder).parents[:-1]:
                    (folder / parent).rmdir()
    (folder / MANIFEST).unlink()

"""The certificate folder: where its files lie, and reading and writing them."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from moespec.conformance.problem import Problem
from moespec.conformance.tensorfile import MAX_HEADER_BYTES, encode
from moespec.documents import MAX_JSON_BYTES, dump_json, read_json
from moespec.errors import FormatError
from moespec.files import inside, make_folder, read_bytes, write_bytes
from moespec.spec.tensors import Tensors
from .html import render_html
from .junit import render_junit
from .report import Report, read_report

REPORT = "report.json"
MANIFEST = "moespec-manifest.json"
# `verify` draws these again and compares, so they must not depend on the machine or the Python version.
RENDERINGS: dict[str, Callable[[Report], bytes]] = {"report.html": render_html, "junit.xml": render_junit}
SAVED_CASE = "case.json"
SAVED_INPUTS = "inputs.safetensors"


def outputs_name(case_id: str) -> str:
    return f"outputs/{case_id}.safetensors"


def saved_names(case_id: str) -> tuple[str, str]:
    return f"failures/{case_id}/{SAVED_CASE}", f"failures/{case_id}/{SAVED_INPUTS}"


def evidence_names(report: Report) -> list[str]:
    names = [outputs_name(case.id) for case in report.cases if case.outputs]
    return names + [name for case in report.cases if case.shrunk for name in saved_names(case.id)]


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def folder_of(path: Path) -> Path:
    """People give the folder or its report.json."""
    if not path.exists():
        raise FormatError(f"{path} does not exist")
    if not path.is_dir() and path.name != REPORT:
        raise FormatError(f"{path} is not a certificate's folder")
    folder = path if path.is_dir() else path.parent
    if not (folder / REPORT).exists():
        raise FormatError(f"{folder.absolute()} is no certificate: its {REPORT} is missing")
    return folder


def write_page(out: Path, reports: Sequence[Report], folders: Sequence[Path]) -> None:
    """Draw the reports in a file that is no part of the certificates in ``folders``."""
    taken = {(folder / name).resolve() for folder in folders for name in (REPORT, MANIFEST, *RENDERINGS)}
    if out.is_dir() or out.resolve() in taken:
        raise FormatError(f"{out} is a folder or part of a certificate; name a new .html file")
    write_bytes(out, [render_html(*reports)])


class Certificate:
    """A folder, whose files are read only within a limit and against the manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.report, self.stated_summary = read_report(inside(folder, REPORT))
        self.digests: dict[str, str] = read_json(inside(folder, MANIFEST), "manifest")["files"]
        self.fingerprint = sha256(read_bytes(folder / MANIFEST, MAX_JSON_BYTES))

    def read(self, name: str, limit: int = MAX_JSON_BYTES) -> bytes:
        data = read_bytes(inside(self.folder, name), limit)
        if sha256(data) != self.digests.get(name):
            raise FormatError(f"{self.folder / name} was changed: its digest is not the manifest's")
        return data

    def read_outputs(self, case_id: str, problem: Problem) -> bytes:
        return self.read(outputs_name(case_id), problem.max_output_bytes + MAX_HEADER_BYTES)


class CertificateWriter:
    """Takes evidence case by case, so that no run holds its outputs in memory, and the report last."""

    def __init__(self, folder: Path) -> None:
        make_folder(folder)
        self.folder = folder
        self._digests: dict[str, str] = {}
        self._remove_earlier_run()

    def add(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        pieces, total = list(pieces), hashlib.sha256()
        for piece in pieces:
            total.update(piece)
        write_bytes(inside(self.folder, name), pieces)
        self._digests[name] = total.hexdigest()

    def add_outputs(self, case_id: str, outputs: list[Tensors]) -> None:
        self.add(outputs_name(case_id), encode(outputs))

    def finish(self, report: Report) -> str:
        """Write the report and the manifest. Returns the fingerprint, the manifest's own SHA-256."""
        self.add(REPORT, [report.to_bytes()])
        for name, render in RENDERINGS.items():
            self.add(name, [render(report)])
        names = [REPORT, *RENDERINGS, *evidence_names(report)]
        self.add(MANIFEST, [dump_json("manifest", {"files": {name: self._digests[name] for name in names}})])
        return self._digests[MANIFEST]

    def _remove_earlier_run(self) -> None:
        """Remove what an earlier run wrote here and nobody has changed since. Every other file stays."""
        replaced = [inside(self.folder, name) for name in (REPORT, *RENDERINGS, MANIFEST)]
        folders = [inside(self.folder, name) for name in ("outputs", "failures")]
        for path in (*replaced, *folders):
            if path.exists() and path.is_dir() != (path in folders):
                raise FormatError(f"{path} is in the way; choose another folder")
        listed: dict[str, str] = {}
        with contextlib.suppress(FormatError):
            listed = read_json(self.folder / MANIFEST, "manifest")["files"]
        for name, digest in listed.items():
            ours = name.startswith(("outputs/", "failures/")) and name.endswith(
                (".safetensors", f"/{SAVED_CASE}")
            )
            with contextlib.suppress(FormatError, OSError):
                if ours and _file_digest(path := inside(self.folder, name)) == digest:
                    path.unlink()
                    for parent in path.relative_to(self.folder).parents[:-1]:
                        (self.folder / parent).rmdir()
        # Should this run be killed, the folder must not go on showing the last one's verdict.
        for path in replaced:
            path.unlink(missing_ok=True)


def _file_digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""Reading a certificate: one zip file, or the folder of format 1. Either may be a stranger's."""

import contextlib
import hashlib
import io
import struct
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from moespec.documents import MAX_JSON_BYTES, parse_json, read_json
from moespec.errors import FormatError
from moespec.files import file_digest, inside, read_bytes
from moespec.text import shorten
from .report import parse_report

CERTIFICATE = "certificate.moespec"
REPORT = "report.json"
PAGE = "report.html"
JUNIT = "junit.xml"
MANIFEST = "moespec-manifest.json"

_MAX_DIRECTORY_BYTES = 8 << 20
# A zip file keeps a member's name twice, and less than this besides.
_MEMBER_OVERHEAD = 200
_CHECKED_AT_ONCE = 1 << 30
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    RuntimeError,
    ValueError,
    OverflowError,
    OSError,
)


class Certificate(ABC):
    """A report, and the named members that bear it out. A member is read only within a limit."""

    format_version: int

    def __init__(self, path: Path, report: bytes) -> None:
        self.path = path
        self.report, self.stated_summary = parse_report(report, path / REPORT, self.format_version)

    @property
    @abstractmethod
    def names(self) -> Collection[str]: ...

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def read(self, name: str, limit: int = MAX_JSON_BYTES) -> bytes: ...

    @abstractmethod
    def fingerprint(self) -> str: ...


def locate(path: Path) -> Path:
    """The file, or the folder of format 1. People also give the folder that holds it, or its report.json."""
    if not path.exists():
        raise FormatError(f"{path} does not exist")
    if path.name == REPORT and not path.is_dir():
        path = path.parent
    if not path.is_dir():
        return path
    if inside(path, CERTIFICATE).exists():
        return path / CERTIFICATE
    if not inside(path, REPORT).exists():
        raise FormatError(f"{path.absolute()} holds no certificate: its {CERTIFICATE} is missing")
    return path


@contextlib.contextmanager
def open_certificate(path: Path) -> Iterator[Certificate]:
    named, path = path, locate(path)
    if path.is_dir():
        yield _Folder(path)
    elif not path.is_file():
        raise FormatError(f"{path} is not a regular file")
    else:
        with contextlib.ExitStack() as opened:
            with _as_damage(path):
                file = opened.enter_context(_ModestReader(path.open("rb", buffering=0)))
                archive = opened.enter_context(zipfile.ZipFile(file))
            file.limit = None
            certificate = _File(path, archive)
            is_view = named.name == REPORT and named.is_file()
            if is_view and file_digest(named) != hashlib.sha256(certificate.read(REPORT)).hexdigest():
                raise FormatError(f"{named} is not the report of the certificate beside it, {path}")
            yield certificate


class _ModestReader(io.BufferedReader):
    """`zipfile` reads its directory in one piece, however large the file says that is."""

    limit: int | None = _MAX_DIRECTORY_BYTES

    def read(self, size: int | None = -1, /) -> bytes:
        if self.limit and size and size > self.limit:
            raise ValueError(f"its directory has {size:,} bytes, more than its limit of {self.limit:,}")
        return super().read(size)


@contextlib.contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise FormatError(f"{path} cannot be read: {error.strerror}") from None
    except _DAMAGE as error:
        why = shorten(getattr(error, "strerror", None) or str(error) or "it ends too soon", 300)
        raise FormatError(f"{path} is damaged, cut short, or no certificate: {why}") from None


class _File(Certificate):
    format_version = 2

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path, self._archive = path, archive
        self._members = {member.filename: member for member in archive.infolist()}
        with _as_damage(path):
            self._check_layout()
        super().__init__(path, self.read(REPORT))
        # Damage should show at once, and not after minutes of judging. The large tier is not read twice.
        budget = _CHECKED_AT_ONCE
        for name, member in self._members.items():
            if member.file_size <= min(budget, MAX_JSON_BYTES):
                budget -= len(self.read(name))

    def _check_layout(self) -> None:
        """The members' limits then bound the whole file, and it hides nothing of any size."""
        if len(self._members) != len(self._archive.infolist()):
            raise ValueError("two members have one name")
        room = _MEMBER_OVERHEAD
        for name, member in self._members.items():
            # The other methods decompress without a limit.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{name} is not compressed by deflate")
            room += min(member.compress_size, 2 * member.file_size) + 2 * len(name) + _MEMBER_OVERHEAD
        if self.path.stat().st_size > room:
            raise ValueError("it has bytes that belong to no member")

    @property
    def names(self) -> Collection[str]:
        return self._members.keys()

    def size(self, name: str) -> int:
        return self._members[name].file_size

    def read(self, name: str, limit: int = MAX_JSON_BYTES) -> bytes:
        if name not in self._members:
            raise FormatError(f"{self.path / name} is missing")
        if (size := self.size(name)) > limit:
            raise FormatError(f"{self.path / name} has {size:,} bytes, more than its limit of {limit:,}")
        with _as_damage(self.path), self._archive.open(self._members[name]) as member:
            if len(data := member.read(size + 1)) != size:
                raise EOFError(f"{name} ends too soon")
            return data

    def fingerprint(self) -> str:
        return file_digest(self.path)


class _Folder(Certificate):
    """Its members are files, which are read against the manifest. The report alone needs no manifest."""

    format_version = 1

    def __init__(self, path: Path) -> None:
        report = read_bytes(inside(path, REPORT), MAX_JSON_BYTES)
        if not (path / MANIFEST).exists() and parse_json(report, path / REPORT, "report")["version"] > 1:
            raise FormatError(f"{path.absolute()} holds no certificate: its {CERTIFICATE} is missing")
        super().__init__(path, report)

    @cached_property
    def names(self) -> dict[str, str]:
        return dict(read_json(inside(self.path, MANIFEST), "manifest")["files"])

    def size(self, name: str) -> int:
        return path.stat().st_size if (path := inside(self.path, name)).is_file() else 0

    def read(self, name: str, limit: int = MAX_JSON_BYTES) -> bytes:
        data = read_bytes(inside(self.path, name), limit)
        if hashlib.sha256(data).hexdigest() != self.names.get(name):
            raise FormatError(f"{self.path / name} was changed: its digest is not the manifest's")
        return data

    def fingerprint(self) -> str:
        return file_digest(self.path / MANIFEST)

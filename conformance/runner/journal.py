"""What a run has found so far, kept on disk so that the same command can go on from there.

results.jsonl has a line for each event: the run's identity, the files that its backend is made of, a result,
or results to forget. evidence.bin has the results' members, end to end. Both are only ever appended to.
"""

import contextlib
import fcntl
import json
import os
import shutil
import threading
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, NamedTuple

from moespec.conformance.certificate.evidence import Member
from moespec.conformance.results import Result
from moespec.errors import FormatError, MoespecError
from moespec.files import inside, make_folder
from .sources import Sources, absorb

JOURNAL = ".moespec-unfinished"
_PIECE_BYTES = 16 << 20
# The longest line lists the backend's files, some ten thousand for a large framework.
_MAX_LINE_BYTES = 32 << 20


class _Place(NamedTuple):
    name: str
    start: int
    end: int
    checksum: int


class Journal:
    """``identity`` and ``files`` are those of the run that it was opened with, if there was one."""

    def __init__(self, lines: IO[bytes], evidence: IO[bytes], sources: Sources) -> None:
        self._lines = lines
        self._evidence = evidence
        self._sources = sources
        self._lock = threading.Lock()
        self._places: dict[str, _Place] = {}
        self.results: dict[str, Result] = {}
        self.identity: dict[str, str] = {}
        self.files: dict[str, str] = {}
        self.damaged = False
        try:
            self._load()
        except (ValueError, LookupError, TypeError):
            self.damaged = True

    def start_afresh(self, identity: dict[str, str]) -> None:
        self._lines.truncate(0)
        self._evidence.truncate(0)
        self.results.clear()
        self._places.clear()
        self._append({"identity": identity, "files": self._sources.states})

    def add(self, case_id: str, result: Result, member: Member | None = None) -> None:
        with self._lock:
            place = member and self._store(member)
            self._append(
                {"files": self._sources.news(), "id": case_id, "result": asdict(result), "at": place}
            )
            if result.status == "failed":
                # A pass that a power cut takes is earned again. A rare failure may not come back.
                os.fsync(self._evidence.fileno())
                os.fsync(self._lines.fileno())

    def forget(self, case_ids: Iterable[str]) -> None:
        self._append({"forget": list(case_ids), "files": self._sources.states})

    def members(self, case_ids: Iterable[str]) -> Iterator[Member]:
        places = (self._places[each] for each in case_ids if each in self._places)
        return (Member(place.name, self._pieces(place)) for place in places)

    def _store(self, member: Member) -> _Place:
        start, checksum = self._evidence.seek(0, os.SEEK_END), 0
        for piece in member.pieces:
            self._evidence.write(piece)
            checksum = zlib.crc32(piece, checksum)
        self._evidence.flush()
        return _Place(member.name, start, self._evidence.tell(), checksum)

    def _pieces(self, place: _Place) -> Iterator[bytes]:
        for start in range(place.start, place.end, _PIECE_BYTES):
            yield os.pread(self._evidence.fileno(), min(_PIECE_BYTES, place.end - start), start)

    def _append(self, event: dict[str, Any]) -> None:
        text = json.dumps(event).encode()
        self._lines.write(b"%08x %s\n" % (zlib.crc32(text), text))
        self._lines.flush()
        self._apply(event)

    def _apply(self, event: dict[str, Any]) -> None:
        for case_id in event.get("forget", [event.get("id")]):
            self.results.pop(case_id, None)
            self._places.pop(case_id, None)
        if event.get("at"):
            self._places[event["id"]] = _Place(*event["at"])
        if "id" in event:
            self.results[event["id"]] = Result(**event["result"])

    def _load(self) -> None:
        self._lines.seek(0)
        while line := self._lines.readline(_MAX_LINE_BYTES):
            if len(line) < _MAX_LINE_BYTES and not line.endswith(b"\n"):
                # A kill cut the last line short.
                self._lines.truncate(self._lines.tell() - len(line))
                break
            if int(line[:8], 16) != zlib.crc32(line[9:-1]):
                raise ValueError("a line is damaged")
            self._apply(event := json.loads(line[9:]))
            self.identity = event.get("identity", self.identity)
            absorb(self.files, event["files"].items())
        for case_id in [each for each, place in self._places.items() if not self._is_whole(place)]:
            self._apply({"forget": [case_id]})

    def _is_whole(self, place: _Place) -> bool:
        if not 0 <= place.start <= place.end <= os.fstat(self._evidence.fileno()).st_size:
            return False
        checksum = 0
        for piece in self._pieces(place):
            checksum = zlib.crc32(piece, checksum)
        return checksum == place.checksum


@contextlib.contextmanager
def open_journal(out: Path, sources: Sources) -> Iterator[Journal]:
    make_folder(folder := inside(out, JOURNAL))
    try:
        with _open(folder, "results.jsonl") as lines, _open(folder, "evidence.bin") as evidence:
            try:
                fcntl.flock(lines, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise MoespecError(f"another run is writing to {out}; give each its own --out") from None
            except OSError:
                pass  # Some clusters' file systems have no locks.
            yield Journal(lines, evidence, sources)
    except OSError as error:
        raise FormatError(f"{folder} cannot be written: {error.strerror}") from None


def _open(folder: Path, name: str) -> IO[bytes]:
    if (path := inside(folder, name)).exists() and not path.is_file():
        raise FormatError(f"{path} is not a regular file")
    return path.open("a+b")


def remove_journal(out: Path) -> None:
    shutil.rmtree(out / JOURNAL, ignore_errors=True)

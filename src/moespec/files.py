"""Reading files that may be a stranger's, and writing files whole or not at all."""

import fcntl
import hashlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from moespec.errors import FormatError

STAGE_PREFIX = ".unfinished-"


def inside(folder: Path, name: str) -> Path:
    """The path of a folder's file. No name or link may lead out of the folder."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or "\\" in name or "\0" in name:
        raise FormatError(f"{name!r} is not a path inside {folder}")
    path = folder
    for part in relative.parts:
        path = path / part
        if path.is_symlink():
            raise FormatError(f"{path} is a symbolic link, which is not followed here")
    return path


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{path} is not a regular file")
        if status.st_size > limit:
            raise FormatError(f"{path} has {status.st_size:,} bytes, more than its limit of {limit:,}")
        return path.read_bytes()
    except FileNotFoundError:
        raise FormatError(f"{path} is missing") from None
    except OSError as error:
        raise FormatError(f"{path} cannot be read: {error.strerror}") from None


def refuse_foreign(path: Path, beginning: bytes | None = None) -> None:
    """Raise unless nothing would be lost with ``path``: it is absent, empty, or begins as ours do."""
    if path.is_symlink() or path.exists():
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                if not (head := file.read(1 << 20)) or (beginning and re.match(beginning, head)):
                    return
        raise FormatError(f"{path} is in the way, and moespec did not write it; move it, or write elsewhere")


def file_digest(path: Path) -> str:
    """Its SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_lfs_pointer(path: Path) -> bool:
    """Whether it is the note that git leaves in place of a large file that was not fetched."""
    start = b"version https://git-lfs"
    with path.open("rb") as file:
        return file.read(len(start)) == start


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise FormatError(f"{path} is a file, and a folder is needed there") from None
    except OSError as error:
        raise FormatError(f"the folder {path} cannot be made: {error.strerror}") from None


def require_space(folder: Path, size: int) -> None:
    """The folder need not exist yet."""
    if size > (free := shutil.disk_usage(nearest_existing(folder)).free):
        raise FormatError(f"{folder} needs {size / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free")


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())


def append_file(source: Path, target: BinaryIO, advance: Callable[[int], object]) -> None:
    """``advance`` is told each number of bytes copied."""
    with source.open("rb") as file:
        while block := file.read(1 << 24):
            target.write(block)
            advance(len(block))


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it. It goes again if it is new and stays empty."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    make_folder(folder)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FormatError(f"another run of moespec is writing to {folder}") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        # A run that was killed leaves its stage, which may hold gigabytes.
        for left in folder.glob(f"{STAGE_PREFIX}*"):
            shutil.rmtree(left, ignore_errors=True)
        yield
    finally:
        os.close(descriptor)
        for path in created:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def staged(folder: Path, seals: Sequence[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, whose files replace those of ``folder`` if the block succeeds.

    ``seals`` are the files that make the others look finished. They leave first and arrive last.
    """
    make_folder(folder)
    with tempfile.TemporaryDirectory(prefix=STAGE_PREFIX, dir=folder, ignore_cleanup_errors=True) as stage:
        yield Path(stage)
        for name in reversed(seals):
            (folder / name).unlink(missing_ok=True)
        names = [path.relative_to(stage).as_posix() for path in sorted(Path(stage).rglob("*"))]
        for name in (*(name for name in names if name not in seals), *seals):
            if Path(stage, name).is_dir():
                (folder / name).mkdir(exist_ok=True)
            else:
                Path(stage, name).replace(folder / name)


def write_bytes(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    try:
        with staged(path.parent) as stage, (stage / path.name).open("wb") as file:
            file.writelines(pieces)
    except OSError as error:
        raise FormatError(f"{path} cannot be written: {error.strerror}") from None

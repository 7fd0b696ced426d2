"""Reading files that may be a stranger's, and writing files whole or not at all."""

import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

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


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise FormatError(f"{path} is a file, and a folder is needed there") from None
    except OSError as error:
        raise FormatError(f"the folder {path} cannot be made: {error.strerror}") from None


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
        others = [path for path in Path(stage).iterdir() if path.name not in seals]
        for path in (*others, *(Path(stage, name) for name in seals)):
            if path.is_dir():
                shutil.copytree(path, folder / path.name, dirs_exist_ok=True)
            else:
                path.replace(folder / path.name)


def write_bytes(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    try:
        with staged(path.parent) as stage, (stage / path.name).open("wb") as file:
            file.writelines(pieces)
    except OSError as error:
        raise FormatError(f"{path} cannot be written: {error.strerror}") from None

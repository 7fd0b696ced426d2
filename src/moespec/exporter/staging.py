"""Writing a folder so that it is either finished or not there."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moespec import files
from moespec.errors import MoespecError
from moespec.generation.folder import DATA_FILE, MANIFEST_FILE, MODEL_FILE, read_manifest
from .errors import ExportError

_SEALS = (MODEL_FILE, MANIFEST_FILE)


def _refuse_to_overwrite(folder: Path, names: list[str]) -> None:
    if taken := [name for name in names if (folder / name).exists()]:
        raise ExportError(f"{folder} already has {taken[0]}; pass --overwrite (overwrite=True) to replace it")


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder whose files move into `folder` if the block succeeds.

    Until then, an earlier export stays whole. Files that belong to neither export are never touched.
    """
    if folder.exists() and not folder.is_dir():
        raise ExportError(f"{folder} is a file, not a folder")
    if not overwrite:
        _refuse_to_overwrite(folder, [*_SEALS, DATA_FILE, "config.json"])
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            # An export that was killed leaves its stage, which may hold gigabytes.
            for left in folder.glob(f"{files.STAGE_PREFIX}*"):
                shutil.rmtree(left, ignore_errors=True)
            with files.staged(folder, _SEALS) as stage:
                yield stage
                _make_room(stage, folder, overwrite)
    except OSError as error:
        raise ExportError(f"cannot write {folder}: {error.strerror or error}") from error
    finally:
        for path in created:
            with suppress(OSError):  # it is not empty: the export succeeded
                path.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ExportError(f"another export is writing to {folder}") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        yield
    finally:
        os.close(descriptor)


def _make_room(stage: Path, folder: Path, overwrite: bool) -> None:
    if not overwrite:
        _refuse_to_overwrite(folder, [*_SEALS, *(path.name for path in stage.iterdir())])
    with suppress(MoespecError):
        for name in (*reversed(_SEALS), *read_manifest(folder).files):
            (folder / name).unlink(missing_ok=True)

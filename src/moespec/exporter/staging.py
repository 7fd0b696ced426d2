"""Writing a folder so that it is either finished or not there."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..generation.folder import DATA_FILE, MANIFEST_FILE, MODEL_FILE, read_manifest
from ..spec.errors import MoespecError
from .errors import ExportError

# A folder looks finished once it has these, so they arrive last and leave first.
_SEALS = (MODEL_FILE, MANIFEST_FILE)


def refuse_to_overwrite(folder: Path, names: list[str]) -> None:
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
        refuse_to_overwrite(folder, [*_SEALS, DATA_FILE, "config.json"])
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    stage = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=folder))
        yield stage
        _publish(stage, folder, overwrite)
    except OSError as error:
        raise ExportError(f"cannot write {folder}: {error.strerror or error}") from error
    finally:
        if stage is not None:
            shutil.rmtree(stage, ignore_errors=True)
        for path in created:
            with suppress(OSError):  # it is not empty: the export succeeded
                path.rmdir()


def _publish(stage: Path, folder: Path, overwrite: bool) -> None:
    names = [path.name for path in stage.iterdir() if path.name not in _SEALS]
    if not overwrite:
        refuse_to_overwrite(folder, [*_SEALS, *names])
    earlier: list[str] = []
    with suppress(MoespecError):
        earlier = read_manifest(folder).files
    for name in (*reversed(_SEALS), *earlier):
        (folder / name).unlink(missing_ok=True)
    for name in (*names, *_SEALS):
        (stage / name).replace(folder / name)

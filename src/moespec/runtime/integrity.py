"""Telling whether the files of a folder are still those that were exported."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

from moespec.errors import MoespecError
from .folder import DATA_FILE, MODEL_FILE, README_FILE, Digest, Manifest, export_of, read_manifest

_SPOTS, _SPOT_BYTES = 256, 4096
_READ_BYTES = 1 << 24

Advance = Callable[[int], object]


def digest(path: Path, advance: Advance = lambda _: None) -> Digest:
    """`advance` is told each number of bytes read."""
    whole = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            whole.update(block)
            advance(len(block))
    return Digest(path.stat().st_size, whole.hexdigest(), spot_sha256(path))


def differences(folder: Path, manifest: Manifest, advance: Advance) -> Iterator[str]:
    """Reads every byte. The README is left out, since a published model has a card in its place."""
    for name in manifest.files:
        if name != README_FILE and (fault := _fault(folder / name, manifest.digests.get(name), advance)):
            yield f"{folder / name} {fault}"


def spot_check(model: Path) -> None:
    """Raise if an export's weights are cut short, or a 255th of them or more was lost in one piece."""
    if (folder := export_of(model)) is None:
        return
    manifest = read_manifest(folder)
    for name in (MODEL_FILE, DATA_FILE):
        if not (folder / name).is_file():
            raise MoespecError(f"{folder} has lost its {name}")
    if fault := _fault(folder / DATA_FILE, manifest.digests.get(DATA_FILE), None):
        raise MoespecError(f"cannot load {folder}: its {DATA_FILE} {fault}; copy or export it again")


def _fault(path: Path, expected: Digest | None, advance: Advance | None) -> str | None:
    """Without `advance`, only the spots are read."""
    if not path.is_file():
        return "is missing"
    if expected is None:
        return None
    if (size := path.stat().st_size) != expected.size:
        return f"has {size:,} bytes, and was exported with {expected.size:,}"
    same = digest(path, advance) == expected if advance else spot_sha256(path) == expected.spot_sha256
    return None if same else "is damaged or was edited: its digest differs from the manifest's"


def spot_sha256(path: Path) -> str:
    last, spots = max(path.stat().st_size - _SPOT_BYTES, 0), hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for index in range(_SPOTS):
            file.seek(index * last // (_SPOTS - 1))
            spots.update(file.read(_SPOT_BYTES))
    return spots.hexdigest()

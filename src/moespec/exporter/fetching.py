"""Finding the files of a checkpoint, in a folder or on the Hugging Face Hub."""

import io
import json
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from tqdm import tqdm
from transformers.utils.hub import cached_file, has_file

from moespec.documents import MAX_JSON_BYTES, parse_json, read_json
from moespec.files import read_bytes
from moespec.text import shorten
from .errors import ExportError
from .matrices import Matrix
from .meter import Meter, Progress
from .shards import read_shard

# In transformers' order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_MAX_INDEX_BYTES = 256 << 20
_MAX_SHARDS = 10_000
_MAX_TENSORS = 1_000_000

BeforeDownload = Callable[[int, Path], None]
"""Told how many bytes are about to be fetched, and to where."""


def find(source: str, name: str, offline: bool) -> Path | None:
    """A file of a checkpoint. `source` is a folder, a model id, or whatever a loaded model calls itself."""
    if not source:
        return None
    if Path(source).is_dir():
        return Path(source, name) if os.path.lexists(Path(source, name)) else None
    if not offline:
        found = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None
    with suppress(ValueError):  # it is no model id either
        if isinstance(cached := try_to_load_from_cache(source, name), str):
            return Path(cached)
    return None


def read_for_transformers(path: Path, limit: int = MAX_JSON_BYTES) -> dict[str, Any]:
    """A JSON file that transformers reads next. It has no limit, and its errors name no file or place."""
    document = parse_json(data := read_bytes(path, limit), path, None)
    if json.detect_encoding(data) != "utf-8":
        raise ExportError(
            f"{path} has a byte order mark or is UTF-16, and transformers reads neither; "
            "save it as plain UTF-8"
        )
    return document


def fetch_tensors(
    source: str, named: str | None, before: BeforeDownload, tell: Progress
) -> dict[str, Matrix]:
    """Every tensor of a checkpoint, unread. `named` is the file of weights that its configuration names."""
    candidates = [_inside(named, f"the config.json of {source}")] if named else _WEIGHT_FILES
    first = next((name for name in candidates if find(source, name, True) or has_file(source, name)), None)
    if first is None:
        raise ExportError(f"{source} has no weights: it has none of {', '.join(candidates)}")
    homes = _read_index(source, first) if first.endswith(".json") else {}
    names = sorted(set(homes.values())) or [first]
    if not Path(source).is_dir():
        _download(source, names, before, tell)
    paths = {name: path for name in names if (path := find(source, name, True)) and path.is_file()}
    _require_all(source, names, paths)

    tensors: dict[str, Matrix] = {}
    for name, path in paths.items():
        # Of a tensor that two shards hold, the index says which counts.
        tensors |= {
            key: each
            for key, each in read_shard(path).items()
            if key not in tensors or homes.get(key) == name
        }
        if len(tensors) > _MAX_TENSORS:
            raise ExportError(f"{source} has more tensors than the limit of {_MAX_TENSORS:,}")
    return tensors


def _read_index(source: str, name: str) -> dict[str, str]:
    """The shard of each tensor."""
    path = find(source, name, offline=False) or Path(source, name)
    homes = read_json(path, limit=_MAX_INDEX_BYTES).get("weight_map")
    if not (homes and isinstance(homes, dict) and all(isinstance(each, str) for each in homes.values())):
        raise ExportError(f"{path} has no weight_map from the names of tensors to those of files")
    if len(shards := set(homes.values())) > _MAX_SHARDS:
        raise ExportError(f"{path} names {len(shards):,} files, more than the limit of {_MAX_SHARDS:,}")
    for shard in sorted(shards):
        _inside(shard, str(path))
    return homes


def _inside(name: str, named_by: str) -> str:
    """The file may still be a link, as all are in the Hub's cache."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\\" in name or not name.isprintable():
        raise ExportError(f"{named_by} names a file outside the checkpoint's folder: {shorten(name, 200)!r}")
    return name


def _require_all(source: str, names: Sequence[str], present: Collection[str]) -> None:
    if missing := [name for name in names if name not in present]:
        raise ExportError(
            f"{source} lacks {len(missing)} of its {len(names)} files of weights, such as {missing[0]}"
        )


def _download(source: str, names: Sequence[str], before: BeforeDownload, tell: Progress) -> None:
    cached = {name for name in names if find(source, name, offline=True)}
    planned = {}
    for name in sorted(set(names) - cached):
        with suppress(RemoteEntryNotFoundError):
            planned[name] = hf_hub_download(source, name, dry_run=True)
    _require_all(source, names, cached | planned.keys())
    if not planned:
        return
    total = sum(each.file_size or 0 for each in planned.values())
    before(total, Path(constants.HF_HUB_CACHE))
    meter = Meter(tell, "Downloading", total)

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings | {"file": io.StringIO(), "disable": False})

        def update(self, n: float | None = 1) -> None:
            meter.advance(int(n or 0))

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Without these two, the library would count the network's bytes too, in a second bar."""

        set_transfer_postfix_str = update_transfer

    for name in planned:
        hf_hub_download(source, name, tqdm_class=Bar)

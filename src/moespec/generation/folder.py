"""The exported folder as a stored format."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import jsonschema

from ..spec.errors import MoespecError

FORMAT = "moespec-export"
VERSION = 1

MANIFEST_FILE = "moespec.json"
MODEL_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"

PAST_PREFIX = "past_key_values."
PRESENT_PREFIX = "present."
LOGITS_TO_KEEP = "logits_to_keep"


@dataclass(frozen=True)
class Manifest:
    """What `moespec.json` says about the files beside it."""

    model_type: str
    dtype: str | None
    quantize: str | None
    block_size: int | None
    eos_token_ids: list[int]
    max_positions: int | None
    short_context: int | None
    """A longer sequence has other rotary angles at every position, so its cache must be made anew."""
    vocab_size: int
    in_place_states: list[str]
    """Cache inputs that may share one oversized buffer with their output."""
    files: list[str]
    versions: dict[str, str]


def _list_of(item: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": item}


_SCHEMA = {
    "required": ["version", *(field.name for field in fields(Manifest))],
    "properties": {
        "version": {"const": VERSION},
        "eos_token_ids": _list_of({"type": "integer"}),
        "max_positions": {"type": ["integer", "null"], "minimum": 1},
        "short_context": {"type": ["integer", "null"], "minimum": 1},
        "vocab_size": {"type": "integer"},
        "versions": {"type": "object"},
        "in_place_states": _list_of({"type": "string"}),
        # Overwriting an export deletes these, so they cannot name anything outside the folder.
        "files": _list_of({"type": "string", "pattern": r"^[^./\\][^/\\:]*$"}),
    },
}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    document = {"format": FORMAT, "version": VERSION, **asdict(manifest)}
    (folder / MANIFEST_FILE).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise MoespecError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise MoespecError(f"{path} does not hold a JSON object")
    return document


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    if not folder.is_dir():
        raise MoespecError(f"{folder} is not a folder; give one that `moespec export` wrote")
    if not path.is_file():
        raise MoespecError(f"{folder} is not a finished export: it has no {MANIFEST_FILE}")
    document = read_json(path)
    if document.get("format") != FORMAT:
        raise MoespecError(f"{path} was not written by `moespec export`")
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise MoespecError(
            f"{path} has format version {version}, and this moespec reads up to {VERSION}: upgrade moespec"
        )
    try:
        jsonschema.validate(document, _SCHEMA)
    except jsonschema.ValidationError as error:
        raise MoespecError(f"{path} is damaged at {error.json_path}: {error.message}") from None
    return Manifest(**{field.name: document[field.name] for field in fields(Manifest)})


def present_name(past_name: str) -> str:
    return PRESENT_PREFIX + past_name.removeprefix(PAST_PREFIX)

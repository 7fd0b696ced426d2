"""The exported folder as a stored format."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path

from moespec.documents import dump_json, read_json
from moespec.errors import MoespecError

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


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST_FILE).write_bytes(dump_json("export", asdict(manifest)))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    if not folder.is_dir():
        raise MoespecError(f"{folder} is not a folder; give one that `moespec export` wrote")
    if not path.is_file():
        raise MoespecError(f"{folder} is not a finished export: it has no {MANIFEST_FILE}")
    document = read_json(path, "export")
    return Manifest(**{field.name: document[field.name] for field in fields(Manifest)})


def present_name(past_name: str) -> str:
    return PRESENT_PREFIX + past_name.removeprefix(PAST_PREFIX)

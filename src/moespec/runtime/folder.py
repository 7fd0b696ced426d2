"""The exported folder as a stored format."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from moespec.documents import MAX_TYPED_BYTES, dump_json, read_json
from moespec.errors import MoespecError

MANIFEST_FILE = "moespec.json"
MODEL_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"
SETTINGS_FILE = "generation_config.json"
README_FILE = "README.md"

PAST_PREFIX = "past_key_values."
PRESENT_PREFIX = "present."
LOGITS_TO_KEEP = "logits_to_keep"


@dataclass(frozen=True)
class Digest:
    size: int
    sha256: str
    spot_sha256: str
    """Of a few blocks spread over the file, which are quick to read at every load."""


@dataclass(frozen=True)
class Manifest:
    """What `moespec.json` says about the files beside it."""

    model_type: str
    dtype: str | None
    """Of the experts that are floats."""
    quantize: str | None
    """The format of those that are quantised. Several types or formats are joined by "and"."""
    block_size: int | None
    eos_token_ids: list[int]
    max_positions: int | None
    short_context: int | list[int] | None
    """A longer sequence has other rotary angles at every position, so its cache must be made anew.

    It is a list only if the layers differ in it.
    """
    vocab_size: int
    in_place_states: list[str]
    """Cache inputs that may share one oversized buffer with their output."""
    versions: dict[str, str]
    activations: str | None = None
    """int8 if some products may round theirs, and else float32. Format 1 does not say."""
    quantized_by: str | None = None
    """The `quant_method` of the checkpoint, if that was quantised."""
    files: list[str] = field(default_factory=list)
    digests: dict[str, Digest] = field(default_factory=dict)
    """Format 1 has none."""
    version: int = 2
    """Of the folder's format."""

    @property
    def experts(self) -> str:
        """How they are stored."""
        return " and ".join(each for each in (self.quantize, self.dtype) if each)

    @property
    def short_contexts(self) -> list[int]:
        return [self.short_context] if isinstance(self.short_context, int) else self.short_context or []


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST_FILE).write_bytes(dump_json("export", asdict(manifest)))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    if not folder.is_dir():
        raise MoespecError(f"{folder} is not a folder; give one that `moespec export` wrote")
    if not path.is_file():
        raise MoespecError(f"{folder} is not a finished export: it has no {MANIFEST_FILE}")
    document = read_json(path, "export", MAX_TYPED_BYTES)
    document["digests"] = {name: Digest(**each) for name, each in document.get("digests", {}).items()}
    return Manifest(**{each.name: document[each.name] for each in fields(Manifest) if each.name in document})


def export_of(model: Path) -> Path | None:
    """The exported folder whose `model.onnx` this is, if it is one."""
    return model.parent if model.name == MODEL_FILE and (model.parent / MANIFEST_FILE).is_file() else None


def present_name(past_name: str) -> str:
    return PRESENT_PREFIX + past_name.removeprefix(PAST_PREFIX)

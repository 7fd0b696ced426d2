"""Writing a folder so that it is either finished or not there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moespec import files
from moespec.runtime.folder import DATA_FILE, MANIFEST_FILE, MODEL_FILE, README_FILE, read_manifest
from moespec.runtime.integrity import digest
from .errors import ExportError

_SEALS = (MODEL_FILE, MANIFEST_FILE)
_TEMPLATES = "additional_chat_templates"
# An export writes these, or its readers would take them for its own, or they are another model's weights.
_MODEL_FILES = (
    *_SEALS, DATA_FILE, "config.json", "generation_config.json", "genai_config.json", "genai.onnx",
    "libmoespec.*", "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "merges.txt", "chat_template.json", "chat_template.jinja",
    f"{_TEMPLATES}/*", "model*.safetensors", "pytorch_model*.bin",
)  # fmt: skip
# A graph whose weights are in another file is far smaller.
_LARGEST_GRAPH_BYTES = 1 << 28


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder whose files move into `folder` if the block succeeds.

    Until then, an earlier export stays whole. Files that belong to neither export are never touched.
    """
    if folder.exists() and not folder.is_dir():
        raise ExportError(f"{folder} is a file, not a folder")
    try:
        with files.claimed(folder):
            _replaceable(folder, overwrite, [])
            with files.staged(folder, _SEALS) as stage:
                yield stage
                for path in _replaceable(folder, overwrite, file_names(stage)):
                    path.unlink(missing_ok=True)
                with suppress(OSError):  # it is absent, or holds files that are not ours
                    (folder / _TEMPLATES).rmdir()
    except OSError as error:
        raise ExportError(f"cannot write {folder}: {error.strerror or error}") from error


def file_names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def has_foreign_readme(folder: Path) -> bool:
    """A README that we did not write, or that was edited since, stays in place of ours."""
    path = folder / README_FILE
    if not path.is_file() or not (folder / MANIFEST_FILE).is_file():
        return os.path.lexists(path)
    return read_manifest(folder).digests.get(README_FILE) != digest(path)


def _replaceable(folder: Path, overwrite: bool, arriving: list[str]) -> list[Path]:
    """The files of the export in `folder`, in the order to remove them. Raises if others are in the way."""
    ours = _earlier_export(folder, overwrite)
    present = [path for pattern in _MODEL_FILES for path in folder.glob(pattern)]
    present += [folder / name for name in arriving if os.path.lexists(folder / name)]
    if foreign := [path for path in present if path not in ours]:
        raise ExportError(
            f"{foreign[0]} is not part of an export of moespec's, and --overwrite replaces nothing else; "
            "export to another folder"
        )
    for path in folder.glob("*.onnx") if ours else ():
        is_other_graph = path not in ours and path.is_file() and path.stat().st_size < _LARGEST_GRAPH_BYTES
        if is_other_graph and DATA_FILE.encode() in path.read_bytes():
            raise ExportError(
                f"{path} reads {DATA_FILE}, and would be wrong with new weights; remove it first"
            )
    return ours


def _earlier_export(folder: Path, overwrite: bool) -> list[Path]:
    if not (folder / MANIFEST_FILE).exists():
        return []
    if not overwrite:
        raise ExportError(
            f"{folder} already holds an export; pass --overwrite (overwrite=True) to replace it"
        )
    manifest = read_manifest(folder)
    names = [*reversed(_SEALS), *manifest.files]
    if manifest.version == 1:  # it did not list what was in a subfolder
        names += [f"{_TEMPLATES}/{path.name}" for path in folder.glob(f"{_TEMPLATES}/*.jinja")]
    if has_foreign_readme(folder):
        names = [name for name in names if name != README_FILE]
    return [files.inside(folder, str(Path(name).parent)) / Path(name).name for name in names]

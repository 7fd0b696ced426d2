"""Converting a folder: its models are rewritten, and its other files are copied."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from onnx import ModelProto

from moespec import files
from moespec.errors import MoespecError
from moespec.progress import showing
from moespec.runtime.library import library_name, library_path
from moespec.spec.onnx.files import data_files, data_location, external_tensors, load_model, own_folders
from moespec.spec.onnx.soundness import require_sound
from .genai import CONFIG_FILE, Config
from .graph import has_moe

# A clone's history holds the weights a second time, and a download's cache describes the old files.
_NOT_COPIED = (".git", ".cache")
_MOST_ENTRIES, _MOST_DEPTH = 100_000, 32


def rewrite_folder(
    source: Path,
    target: Path,
    transform: Callable[[dict[str, ModelProto]], dict[str, ModelProto]],
    overwrite: bool,
) -> None:
    """`transform` gets the models that have MoE nodes, by file name, and returns those that it changed."""
    config = Config(source) if os.path.lexists(source / CONFIG_FILE) else None
    named = {*(path.name for path in source.glob("*.onnx")), *(config.model_files() if config else ())}
    if not named:
        raise MoespecError(f"{source} holds no .onnx file: give the folder that holds the model, or the file")
    if target.resolve().is_relative_to(source.resolve()):
        raise MoespecError(f"{target} would change {source}: write to a folder outside it")
    sources = _files_of(source, named)
    if missing := named - sources.keys():
        raise MoespecError(f"{source / min(missing)} is missing, or is not a file in that folder")
    models = dict(_moe_models(source, [name for name in sources if name in named], sources))
    if config:
        for name in models:
            config.require_convertible(name)
        # A library that came with the folder may be anyone's.
        sources[library_name()] = Path(library_path())
    _require_room(target, sources, source, overwrite)

    with files.claimed(target):
        files.require_space(target, sum(path.stat().st_size for path in sources.values()))
        written = {name: model.SerializeToString() for name, model in transform(models).items()}
        if config:
            written[CONFIG_FILE] = config.with_library(list(written))
        copied = {name: path for name, path in sources.items() if name not in written}
        seals = [name for name in sources if name in named] + [CONFIG_FILE] * bool(config)
        with files.staged(target, seals) as stage:
            for name in sources:
                (stage / name).parent.mkdir(parents=True, exist_ok=True)
            with showing("Copying files", sum(path.stat().st_size for path in copied.values())) as advance:
                for name, path in copied.items():
                    with (stage / name).open("wb") as copy:
                        files.append_file(path, copy, advance)
            for name, data in written.items():
                (stage / name).write_bytes(data)


def _files_of(folder: Path, models: set[str]) -> dict[str, Path]:
    """Each file's name in the folder, and where it really is. A download cache has links to its files."""
    paths = _walk(folder)
    found = {path.relative_to(folder).as_posix(): Path(os.path.realpath(path)) for path in sorted(paths)}
    homes = [
        folder.resolve(),
        *(home for name in models & found.keys() for home in own_folders(folder / name)),
    ]
    for name, real in found.items():
        if not real.is_file():
            raise MoespecError(f"{folder / name} is a broken link, a link to a folder or not a regular file")
        if not any(real.is_relative_to(home) for home in homes):
            raise MoespecError(f"{folder / name} leads to {real}, which is outside the model's folder")
    return found


def _walk(root: Path) -> list[Path]:
    """Everything but the real folders."""
    folders, others = [(root, 0)], list[Path]()
    for folder, depth in folders:
        if depth > _MOST_DEPTH:
            raise MoespecError(f"{root} has folders nested more than {_MOST_DEPTH} deep")
        for path in folder.iterdir():
            if path.name in _NOT_COPIED or path.name.startswith(files.STAGE_PREFIX):
                continue
            if len(folders) + len(others) > _MOST_ENTRIES:
                raise MoespecError(f"{root} holds more than {_MOST_ENTRIES:,} files and folders")
            if path.is_dir() and not path.is_symlink():
                folders.append((path, depth + 1))
            else:
                others.append(path)
    return others


def _moe_models(folder: Path, names: list[str], sources: dict[str, Path]) -> Iterator[tuple[str, ModelProto]]:
    for name in names:
        model = load_model(folder / name)
        require_sound(model)
        data_files(folder / name, model)
        for location in {data_location(tensor) for tensor in external_tensors(model)}:
            if os.path.normpath(Path(name).parent / location) not in sources:
                raise MoespecError(
                    f"{folder / name} has weights in {location!r}, which its copy would not find"
                )
        if has_moe(model):
            yield name, model


def _require_room(target: Path, sources: dict[str, Path], source: Path, overwrite: bool) -> None:
    """Files of other names are never in the way, and never touched."""
    originals = set(sources.values())
    for name in sources:
        path = files.inside(target, Path(name).parent.as_posix()) / Path(name).name
        place = path.parent.resolve() / path.name
        if place in originals or place.is_relative_to(source.resolve()):
            raise MoespecError(f"{path} belongs to {source}: write to another folder")
        if path.is_dir() or any(parent.is_file() for parent in path.parents):
            raise MoespecError(f"{path} cannot be written: a folder is in a file's place, or the reverse")
        if os.path.lexists(path) and not overwrite:
            raise MoespecError(f"{path} exists: pass --overwrite to replace it")

"""Rewrites a model on disk without reading its external data into memory."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from moespec.errors import MoespecError
from moespec.files import append_file, is_lfs_pointer, require_space, staged
from moespec.progress import showing
from .graphs import scopes
from .soundness import require_sound

# Runtimes map external data into memory, so each file that is appended keeps its alignment to pages.
_ALIGNMENT = 2**16


def rewrite(
    source: Path, target: Path, transform: Callable[[ModelProto], ModelProto], *, overwrite: bool = False
) -> list[Path]:
    """Save ``transform`` of a model, whole or not at all, and return the files written."""
    model = load_model(source)
    require_sound(model)
    files = data_files(source, model)
    target_data = target.with_name(f"{target.name}.data")
    # onnxruntime follows no link out of the folder of a model that is a file itself.
    folder = target.parent.resolve()
    shares_data = source.parent.resolve() == folder and all(file.is_relative_to(folder) for file in files)
    copies_data = bool(files) and not shares_data
    written = [target_data, target] if copies_data else [target]
    for path in written:
        if path.resolve() in files:
            raise MoespecError(f"{path} holds weights of {source}: choose another name")
        if path.is_dir():
            raise MoespecError(f"{path} is a folder: name the file to write")
        if os.path.lexists(path) and not overwrite:
            raise MoespecError(f"{path} exists: pass --overwrite to replace it")
    require_space(folder, sum(file.stat().st_size for file in (source, *(files if copies_data else ()))))
    model = transform(model)

    # An old model must never be found beside the new weights.
    with staged(target.parent, [target.name] if copies_data else []) as stage:
        if copies_data:
            starts = _concatenate(files, stage / target_data.name)
            for tensor in external_tensors(model):
                file, offset, length = data_extent(source, tensor)
                relocate(tensor, target_data.name, starts[file] + offset, length)
        (stage / target.name).write_bytes(model.SerializeToString())
    return written


def model_file(path: Path) -> Path:
    """The path itself, or the model of an exported folder."""
    return path / "model.onnx" if path.is_dir() else path


def load_model(path: Path) -> ModelProto:
    if not path.exists():
        raise MoespecError(f"{path} does not exist")
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF or not path.is_file():
        raise MoespecError(f"{path} is not an ONNX model, which is a regular file of less than 2 GiB")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        if is_lfs_pointer(path):
            raise MoespecError(f"{path} is a Git LFS pointer: fetch the model with `git lfs pull`") from None
        raise MoespecError(f"{path} is not an ONNX model, or is cut short") from None
    if not model.HasField("graph"):
        raise MoespecError(f"{path} is not an ONNX model: it has no graph")
    return model


def data_files(model_path: Path, model: ModelProto) -> list[Path]:
    """The files of the external data, with links followed. Raises if one is missing or cut short."""
    return list(dict.fromkeys(_data_file(model_path, tensor) for tensor in external_tensors(model)))


def data_extent(model_path: Path, tensor: TensorProto) -> tuple[Path, int, int]:
    """The file, offset and length of an external tensor."""
    file, fields = _data_file(model_path, tensor), _fields(tensor)
    offset = int(fields.get("offset", 0))
    return file, offset, int(fields.get("length", file.stat().st_size - offset))


def data_location(tensor: TensorProto) -> str:
    return _fields(tensor).get("location", "")


def relocate(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    del tensor.external_data[:]
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def external_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for scope in scopes(model.graph, *model.functions):
        attributes = [attribute for node in scope.node for attribute in node.attribute]
        dense = [tensor for a in attributes for tensor in (a.t, *a.tensors)]
        sparse = [tensor for a in attributes for tensor in (a.sparse_tensor, *a.sparse_tensors)]
        if isinstance(scope, GraphProto):
            dense += scope.initializer
            sparse += scope.sparse_initializer
        dense += [part for tensor in sparse for part in (tensor.values, tensor.indices)]
        yield from (tensor for tensor in dense if tensor.data_location == TensorProto.EXTERNAL)


def _fields(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _data_file(model_path: Path, tensor: TensorProto) -> Path:
    fields, location = _fields(tensor), data_location(tensor)
    if "\0" in location:
        raise MoespecError(f"tensor {tensor.name!r} is stored in {location!r}, which is no file name")
    file = Path(os.path.realpath(model_path.parent / location))
    if not any(file.is_relative_to(folder) for folder in own_folders(model_path)):
        raise MoespecError(f"tensor {tensor.name!r} names {file}, which is outside the model's folder")
    if not file.is_file():
        raise MoespecError(f"tensor {tensor.name!r} is stored in {file}, which is missing")
    extent = [fields.get(key, "0") for key in ("offset", "length")]
    if (
        not all(re.fullmatch("[0-9]{1,20}", each) for each in extent)
        or sum(map(int, extent)) > file.stat().st_size
    ):
        raise MoespecError(f"tensor {tensor.name!r} does not lie within {file}, which may be cut short")
    return file


def own_folders(model_path: Path) -> Iterator[Path]:
    """Where a model's weights may lie. A download cache has links in the folder, and files elsewhere."""
    folder = model_path.parent.resolve()
    yield folder
    yield model_path.resolve().parent
    # huggingface_hub has CACHE/models--NAME/snapshots/REVISION/, and blobs/ for that model and for all.
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            yield from ((owner / "blobs").resolve() for owner in parent.parents[:2])


def _concatenate(files: list[Path], path: Path) -> dict[Path, int]:
    starts, total = {}, sum(file.stat().st_size for file in files)
    with showing("Copying weights", total) as advance, path.open("wb") as joined:
        for file in files:
            joined.write(bytes(-joined.tell() % _ALIGNMENT))
            starts[file] = joined.tell()
            append_file(file, joined, advance)
    return starts

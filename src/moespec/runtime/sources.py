"""What a session is made from, and the faults in it that onnxruntime hides from a kernel."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto
from onnxruntime import SessionOptions

from moespec.errors import ConstraintError, MoespecError
from moespec.spec.onnx.files import data_extent, external_tensors, relocate
from moespec.spec.onnx.graphs import Scope, nodes
from moespec.spec.onnx.model import declared_types, imported_opsets, node_attrs, node_inputs
from moespec.spec.opsets import lowest_opset
from moespec.spec.registry import operators
from .integrity import spot_check

Source: TypeAlias = ModelProto | bytes | str | os.PathLike[str]

_DATA_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
_MAX_MODEL_BYTES = 2**31 - 1
_TOO_LARGE = "an ONNX model holds less than 2 GiB, with any further weights as external data beside its file"


def checked_source(source: Source) -> str | bytes:
    """The path or the bytes to give to onnxruntime."""
    if isinstance(source, ModelProto):
        _refuse_hidden_faults(source)
        try:
            return source.SerializeToString()
        except (EncodeError, ValueError):
            raise MoespecError(f"the model is too large: {_TOO_LARGE}") from None
    if isinstance(source, bytes):
        _check_serialized(source, "the model")
        return source
    if not isinstance(source, str | os.PathLike):
        raise MoespecError(f"expected a ModelProto, its bytes or a path, got {type(source).__name__}")
    path = Path(source)
    spot_check(path)
    if not path.is_file():
        raise MoespecError(f"{path} is not a file: expected an ONNX model")
    if path.stat().st_size > _MAX_MODEL_BYTES:
        raise MoespecError(f"{path} is too large: {_TOO_LARGE}")
    _check_serialized(path.read_bytes(), path)
    return str(path)


def rewritten_source(model: ModelProto, path: Path, options: SessionOptions) -> bytes:
    """For a graph that was read from `path` and changed. `options` learns where its weights lie."""
    extents = [(tensor, *data_extent(path, tensor)) for tensor in external_tensors(model)]
    if extents:
        # Given bytes, onnxruntime follows no link out of the folder, and a download cache is all links.
        folder = os.path.commonpath([file.parent for _, file, _, _ in extents])
        options.add_session_config_entry(_DATA_FOLDER_ENTRY, folder)
        for tensor, file, offset, length in extents:
            relocate(tensor, str(file.relative_to(folder)), offset, length)
    return model.SerializeToString()


def _check_serialized(data: bytes, what: object) -> None:
    if data[4:8] == b"ORTM":  # onnxruntime's own format, which only it can read
        return
    with suppress(DecodeError):
        if (model := ModelProto.FromString(data)).HasField("graph"):
            _refuse_hidden_faults(model)
            return
    raise MoespecError(f"{what} is not in ONNX's format, or is cut short")


def _refuse_hidden_faults(model: ModelProto) -> None:
    """A kernel sees neither a misspelt attribute nor which opset the model imports."""
    opsets = imported_opsets(model)
    latest = {(op.domain, op.name): op for op in operators()}
    types = declared_types(model.graph)
    roots: list[Scope] = [model.graph, *model.functions]
    for scope in roots:
        for node in nodes(scope):
            op = latest.get((node.domain, node.op_type))
            if op is None or node.domain not in opsets:
                continue
            attrs, imported = node_attrs(node), opsets[node.domain]
            if stray := next((name for name in attrs if name not in op.attributes), None):
                names = op.constraints[0]
                raise ConstraintError(names.id, f"{names.text}; {stray!r} is not an attribute")
            if imported < op.since_version:
                inputs = node_inputs(node, types if scope is model.graph else {})
                if imported < (needed := lowest_opset(op.name, inputs, attrs)):
                    raise MoespecError(
                        f"a {op.name} node needs {op.domain} {needed}; the model imports {imported}"
                    )

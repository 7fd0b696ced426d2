"""Refusing a damaged model before onnx's C++ code, which trusts its input, is given it."""

from collections import Counter
from graphlib import CycleError, TopologicalSorter

from google.protobuf.message import Message
from onnx import ModelProto

from moespec.errors import MoespecError
from .graphs import Scope, nodes, subgraphs

MAX_CALL_DEPTH = 100
MAX_NODES = 10**6

_Name = tuple[str, str, str]  # domain, name and overload

# Free text, which nothing here reads.
_PROSE = frozenset({"doc_string", "producer_name", "producer_version", "metadata_props"})


def require_sound(model: ModelProto) -> None:
    _require_few_entries(model)
    _require_utf8(model)
    _require_bounded_calls(model)


def _require_few_entries(model: ModelProto) -> None:
    """Counts a scope's nodes, inputs, value_info and so on before it looks into any of them."""
    counts, pending = Counter[str](), list[ModelProto | Scope]([model])
    while pending:
        holder = pending.pop()
        for field, value in holder.ListFields():
            if not isinstance(value, int | str | bytes | Message):
                counts[field.name] += len(value)
                if counts[field.name] > MAX_NODES:
                    what = "nodes" if field.name == "node" else f"entries of {field.name}"
                    raise MoespecError(f"the model has more than {MAX_NODES:,} {what}")
        pending += [holder.graph, *holder.functions] if isinstance(holder, ModelProto) else subgraphs(holder)


def _require_utf8(message: Message) -> None:
    """protobuf hands over a string that is not UTF-8 as bytes."""
    for field, value in message.ListFields():
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name not in _PROSE:
            for item in [value] if isinstance(value, str | bytes | Message) else value:
                if isinstance(item, Message):
                    _require_utf8(item)
                elif isinstance(item, bytes):
                    raise MoespecError(f"the model is damaged: {field.full_name} {item[:80]!r} is not UTF-8")


def _require_bounded_calls(model: ModelProto) -> None:
    """Inlining and shape inference visit a function once a call, so a few kilobytes could take years."""
    calls: dict[_Name, list[_Name]] = {}
    for function in model.functions:
        callees = calls.setdefault((function.domain, function.name, function.overload), [])
        callees += ((node.domain, node.op_type, node.overload) for node in nodes(function))
    size: dict[_Name, int] = {}
    depth: dict[_Name, int] = {}
    try:
        for key in TopologicalSorter(calls).static_order():
            size[key] = sum(1 + size[callee] for callee in calls.get(key, ()))
            depth[key] = max((1 + depth[callee] for callee in calls.get(key, ())), default=0)
            if depth[key] > MAX_CALL_DEPTH:
                raise MoespecError(f"the model's local functions nest more than {MAX_CALL_DEPTH} deep")
    except CycleError as error:
        name = error.args[1][0][1]
        raise MoespecError(f"the local function {name} is recursive, which ONNX forbids") from None
    called = sum(size.get((node.domain, node.op_type, node.overload), 0) for node in nodes(model.graph))
    if called > MAX_NODES:
        raise MoespecError(f"the model's local functions expand to more than {MAX_NODES:,} nodes")

"""Giving an export's attention to our own kernel, which custom_ops_cpp/internal/attention.h describes.

The file keeps onnxruntime's operators and a float32 cache, which every runtime and decoding loop can use.
"""

from collections.abc import Collection
from typing import Any, Literal, TypeAlias

from onnx import ModelProto, NodeProto, TensorProto, helper

from moespec.spec.onnx.graphs import remove
from moespec.spec.onnx.model import node_attrs
from .rewriting import Rewriter

CacheType: TypeAlias = Literal["float32", "int16"]

# The time axis of a cache that keeps only a window has this name, and then the window's length.
RING_PREFIX = "ring_for_window_"

# Of GroupQueryAttention. An export gives it nothing else but lengths, which the mask's shape tells too.
_PAST, _UNUSED, _MASK, _SINKS = slice(3, 5), (7, 8, 9, 12, 13, 14, 15), 10, 11
_ATTRIBUTES = {"num_heads", "kv_num_heads", "scale"}


def with_own_attention(model: ModelProto, in_place_states: Collection[str], cache: CacheType) -> ModelProto:
    """Changes `model`, and returns it. Only the entries in `in_place_states` change their type or length."""
    edit = Rewriter(model)
    widths = {
        each.name: axis.dim_value for each in edit.graph.input for axis in each.type.tensor_type.shape.dim[3:]
    }
    for node in edit.graph.node:
        if (attention := _attention_in(node)) is None:
            continue
        attrs, inputs = node_attrs(attention), [*attention.input, *[""] * 16]
        has_our_attributes = attrs.keys() - {"local_window_size"} == _ATTRIBUTES
        is_as_exported = has_our_attributes and inputs[_MASK] and inputs[_PAST][0] in widths
        if not is_as_exported or any(inputs[index] for index in _UNUSED):
            continue
        heads, past, rows = attrs["num_heads"], inputs[_PAST], f"{node.output[0]}/rows"
        own, shared = heads * widths[past[0]], attrs["kv_num_heads"] * widths[past[0]]
        window, is_in_place = max(attrs.get("local_window_size", 0), 0), {*past} <= {*in_place_states}
        unturned, angles, turning = _before_turning(edit, inputs[:2])
        parts = zip([*unturned, inputs[2]], (own, shared, shared), strict=True)
        tokens = _before_splitting(edit, [_as_rows(edit, *part) for part in parts], own + 2 * shared)
        ours = edit.internal(
            "CachedAttention",
            [*tokens, *past, inputs[_MASK], inputs[_SINKS], *angles],
            [rows, *node.output[1:]],
            num_heads=heads,
            scale=attrs["scale"],
            window=window,
            ring=int(is_in_place and window > 0),
            **turning,
        )
        edit.replace(node, ours, *_from_rows(edit, rows, own, node.output[0]))
        if is_in_place:
            _retype(edit, {*past, *node.output[1:]}, cache, window)
    edit.finish()
    return model


def _attention_in(node: NodeProto) -> NodeProto | None:
    """Format 2 has it in an If, whose other branch computes the same row by row."""
    if node.op_type == "If":
        inner = next(each.g.node for each in node.attribute if each.name == "else_branch")
        node = inner[0] if len(inner) == 1 else node
    return node if node.op_type == "GroupQueryAttention" else None


def _before_turning(edit: Rewriter, turned: list[str]) -> tuple[list[str], list[str], dict[str, Any]]:
    """The query and the key, their angles, and which channels make a pair."""
    query, key = (edit.producer(name, "RotaryEmbedding") for name in turned)
    if query is not None and key is not None and query.input[1:] == key.input[1:]:
        interleaved, *others = {node_attrs(node).get("interleaved", 0) for node in (query, key)}
        if not others:
            return [query.input[0], key.input[0]], query.input[1:], {"interleaved": interleaved}
    return turned, [], {}


def _as_rows(edit: Rewriter, name: str, channels: int) -> str:
    """The matrix with a row for each token that it was shaped from, if there is one."""
    source = name
    while edit.columns(source) != channels:
        if (reshape := edit.producer(source, "Reshape")) is None:
            return name
        source = reshape.input[0]
    return source


def _before_splitting(edit: Rewriter, parts: list[str], channels: int) -> list[str]:
    split = edit.producer(parts[0], "Split")
    if split is None or list(split.output) != parts or node_attrs(split).get("axis") not in (-1, 2):
        return parts
    return [_as_rows(edit, split.input[0], channels), "", ""]


def _from_rows(edit: Rewriter, rows: str, channels: int, name: str) -> list[NodeProto]:
    """The nodes that make `name` of our result. What would only make rows of that again gets ours."""
    shaped = [name]
    for each in shaped:
        for node in edit.readers(each):
            if node.op_type == "Reshape" and node.input[0] == each:
                shaped.append(node.output[0])
                if edit.columns(node.output[0]) == channels:
                    edit.replace(node, helper.make_node("Identity", [rows], node.output))
    tokens, last, shape = (f"{name}/{part}" for part in ("tokens", "channels", "shape"))
    return [
        helper.make_node("Shape", ["input_ids"], [tokens]),
        helper.make_node("Constant", [], [last], value_ints=[channels]),
        helper.make_node("Concat", [tokens, last], [shape], axis=0),
        helper.make_node("Reshape", [rows, shape], [name]),
    ]


def _retype(edit: Rewriter, names: set[str], cache: CacheType, window: int) -> None:
    for value in (*edit.graph.input, *edit.graph.output):
        if value.name not in names:
            continue
        tensor = value.type.tensor_type
        *_, time, width = tensor.shape.dim
        if cache == "int16":
            tensor.elem_type, width.dim_value = TensorProto.UINT8, 2 * width.dim_value + 2
        if window:
            time.dim_param = f"{RING_PREFIX}{window}"
            # The graph's guard would find a ring too short for the mask. The kernel checks it instead.
            for node in edit.readers(value.name):
                if node.op_type == "Shape":
                    edit.replace(node, helper.make_node("Shape", ["attention_mask"], node.output, start=1))
    remove(edit.graph.value_info, lambda value: value.name in names)

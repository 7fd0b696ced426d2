"""Makes the rest of a 16-bit module compute in float32 when it is exported.

Our nodes run on the CPU, where onnxruntime has next to no arithmetic in bfloat16. torch's own kernels widen
their inputs and round their results, so doing the same to each call keeps the module's numbers. Weights,
inputs and outputs keep their types.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

_NARROW = (torch.bfloat16, torch.float16)
_TORCHS_OWN = ("aten", "prims", "onnx")
# These only move values, which onnxruntime does in any type. Widening them would copy weights.
_MOVING = (
    "_to_copy", "convert_element_type", "alias", "detach", "clone", "contiguous", "view", "_unsafe_view",
    "reshape", "flatten", "squeeze", "unsqueeze", "t", "transpose", "permute", "slice", "select", "split",
    "split_with_sizes", "cat", "stack", "embedding", "index_select",
)  # fmt: skip


def widen(module: GraphModule) -> None:
    """In place, and only if the module calls one of our operators."""
    modules = [each for each in module.modules() if isinstance(each, GraphModule)]
    if not any(_namespace(node) == "moespec" for each in modules for node in each.graph.nodes):
        return
    for each in modules:
        for node in list(each.graph.nodes):
            if _needs_widening(node):
                _widen(each.graph, node)
        each.recompile()


def _namespace(node: Node) -> str | None:
    return getattr(node.target, "namespace", None)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _NARROW


def _needs_widening(node: Node) -> bool:
    target: Any = node.target
    if _namespace(node) not in _TORCHS_OWN or target.overloadpacket.__name__ in _MOVING:
        return False
    result = node.meta.get("val")
    results = result if isinstance(result, list | tuple) else [result]
    inputs = [each.meta.get("val") for each in node.all_input_nodes]
    gives_tensors = any(isinstance(each, torch.Tensor) for each in results)
    return gives_tensors and any(map(_is_narrow, (*inputs, *results)))


def _widen(graph: Graph, node: Node) -> None:
    def wide_input(source: Node) -> Node:
        if not _is_narrow(source.meta.get("val")):
            return source
        return _wide_twin(graph, source, torch.ops.aten._to_copy.default, (source,), {"dtype": torch.float32})

    def wide_type(argument: Any) -> Any:
        return torch.float32 if isinstance(argument, torch.dtype) and argument in _NARROW else argument

    with graph.inserting_before(node):
        node.args, node.kwargs = map_aggregate(map_arg((node.args, dict(node.kwargs)), wide_input), wide_type)
    results = [node]
    if isinstance(node.meta["val"], list | tuple):
        results = [user for user in node.users if user.target is operator.getitem]
        node.meta["val"] = _wide_value(node.meta["val"])
    for result in results:
        if _is_narrow(result.meta["val"]):
            # The node itself becomes the rounding, since the program's outputs refer to it by name.
            with graph.inserting_before(result):
                wide = _wide_twin(graph, result, result.target, result.args, dict(result.kwargs))
            result.target = torch.ops.aten._to_copy.default
            result.args, result.kwargs = (wide,), {"dtype": result.meta["val"].dtype}


def _wide_twin(graph: Graph, like: Node, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
    twin = graph.create_node("call_function", target, args, kwargs, name=f"{like.name}_float32")
    twin.meta = {**like.meta, "val": _wide_value(like.meta["val"])}
    return twin


def _wide_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_wide_value(each) for each in value]
    return value.float() if _is_narrow(value) else value

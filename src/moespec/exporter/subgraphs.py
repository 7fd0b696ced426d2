"""Cutting a few nodes out of a graph, and running them alone."""

from collections.abc import Callable, Iterable

import onnx
import onnx_ir as ir
import onnxruntime

from . import markers
from .builder import operands


def is_heavy(node: ir.Node) -> bool:
    """A matrix product, or a marker for a whole step."""
    return node.domain == markers.DOMAIN or node.op_type in ("MatMul", "Gemm")


def ancestors(values: Iterable[ir.Value], stop: Callable[[ir.Node], bool] = is_heavy) -> list[ir.Node]:
    """The nodes that compute `values`, back to and including those that `stop`, in the order they run."""
    ordered: dict[ir.Node, None] = {}

    def visit(value: ir.Value) -> None:
        node = value.producer()
        if node is not None and node not in ordered:
            for operand in [] if stop(node) else operands(node):
                visit(operand)
            ordered[node] = None

    for value in values:
        visit(value)
    return list(ordered)


def free_values(nodes: list[ir.Node], fed: list[ir.Value]) -> list[ir.Value]:
    read = dict.fromkeys(value for node in nodes for value in operands(node))
    return [value for value in read if value.producer() not in nodes and value not in fed]


def session_of(
    model: ir.Model, nodes: list[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value]
) -> onnxruntime.InferenceSession:
    def declare(value: ir.Value) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(str(value.name), int(value.dtype or 0), None)

    steps = [ir.serde.serialize_node(node) for node in nodes]
    graph = onnx.helper.make_graph(steps, "subgraph", list(map(declare, inputs)), list(map(declare, outputs)))
    opset = onnx.helper.make_opsetid("", model.opset_imports[""])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(
        onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=[opset]).SerializeToString(),
        options,
        providers=["CPUExecutionProvider"],
    )

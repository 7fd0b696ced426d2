"""Adding nodes to an ONNX graph."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from moespec.spec.registry import operator
from moespec.spec.tensors import Array

MICROSOFT = "com.microsoft"


class Builder:
    """Appends nodes in any order; sort the graph afterwards. Equal requests share one node."""

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self.graph = graph
        self._names = (f"{prefix}_{number}" for number in count())
        self._made: dict[tuple[Any, ...], ir.Value] = {}

    def __call__(self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attrs: Any) -> ir.Value:
        key = (domain, op_type, inputs, repr(attrs))
        if key not in self._made:
            (self._made[key],) = self.many(op_type, inputs, 1, domain=domain, **attrs)
        return self._made[key]

    def ours(self, op_type: str, inputs: Mapping[str, ir.Value | None], **attrs: Any) -> ir.Value:
        """One of the standard's operators, with its inputs by name."""
        schema = operator(op_type)
        ordered = [inputs.get(name) for name in schema.inputs]
        while ordered[-1] is None:
            ordered.pop()
        return self(op_type, *ordered, domain=schema.domain, **attrs)

    def many(
        self, op_type: str, inputs: Sequence[ir.Value | None], outputs: int, domain: str = "", **attrs: Any
    ) -> list[ir.Value]:
        values = [ir.Value(name=next(self._names)) for _ in range(outputs)]
        name = f"{op_type}_{values[0].name}"
        self.graph.append(ir.node(op_type, inputs, attrs, domain=domain, outputs=values, name=name))
        return values

    def constant(self, array: Array) -> ir.Value:
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = self.initializer(ir.tensor(array, name=next(self._names)))
        return self._made[key]

    def integers(self, *values: int) -> ir.Value:
        return self.constant(np.array(values, np.int64))

    def scalar(self, value: int) -> ir.Value:
        return self.constant(np.array(value, np.int64))

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        if tensor.name and tensor.name in self.graph.initializers:
            return self.graph.initializers[tensor.name]
        value = ir.val(tensor.name, tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
        self.graph.register_initializer(value)
        return value


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def replace(graph: ir.Graph, node: ir.Node, values: Sequence[ir.Value]) -> None:
    for old, new in zip(node.outputs, values, strict=True):
        new.type, new.shape = old.type, old.shape
        if old.is_graph_output():
            new.name = old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(node, safe=True)


@contextmanager
def rerouted(*values: ir.Value) -> Iterator[dict[ir.Value, ir.Value]]:
    """The block names a stand-in for each value. Nodes from before the block then read that instead."""
    uses = {value: list(value.uses()) for value in values}
    stand_ins: dict[ir.Value, ir.Value] = {}
    yield stand_ins
    for value, stand_in in stand_ins.items():
        for node, index in uses[value]:
            node.replace_input_with(index, stand_in)


def inputs_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    return {str(value.name): value for value in graph.inputs}


def static_size(value: ir.Value, axis: int) -> int | None:
    size = value.shape[axis] if value.shape else None
    return size if isinstance(size, int) else None


def fixed_size(value: ir.Value, axis: int) -> int:
    size = static_size(value, axis)
    assert size is not None, "the numbers of heads and of channels do not depend on the input"
    return size

"""Adding nodes to an ONNX graph."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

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

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.val(tensor.name, tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
        self.graph.register_initializer(value)
        return value


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def static_size(value: ir.Value, axis: int) -> int | None:
    size = value.shape[axis] if value.shape else None
    return size if isinstance(size, int) else None


def fixed_size(value: ir.Value, axis: int) -> int:
    size = static_size(value, axis)
    assert size is not None, "the numbers of heads and of channels do not depend on the input"
    return size

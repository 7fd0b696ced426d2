"""Writes ONNX nodes from Python expressions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, TypeAlias

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

FLOAT, DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
UINT8, INT32, INT64 = TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64
FLOAT_MATRIX = helper.make_tensor_type_proto(FLOAT, [None, None])

# A Python int is an int64 constant, a float a float32 one, and a list an int64 vector.
Operand: TypeAlias = "Value | int | float | list[int] | np.generic"
# As the end of a slice.
END = 2**62


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor or sequence of the graph being written."""

    builder: "Builder"
    name: str

    def __add__(self, other: Operand) -> "Value":
        return self.builder.Add(self, other)

    def __sub__(self, other: Operand) -> "Value":
        return self.builder.Sub(self, other)

    def __mul__(self, other: Operand) -> "Value":
        return self.builder.Mul(self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return self.builder.Div(self, other)

    def __lt__(self, other: Operand) -> "Value":
        return self.builder.Less(self, other)

    def __ge__(self, other: Operand) -> "Value":
        return self.builder.GreaterOrEqual(self, other)

    def __and__(self, other: "Value") -> "Value":
        return self.builder.And(self, other)

    def __getitem__(self, index: Operand) -> "Value":
        return self.builder.Gather(self, index)

    def to(self, element_type: int) -> "Value":
        return self.builder.Cast(self, to=element_type)

    def size(self, axis: int) -> "Value":
        """The length of one axis, as a vector of one element."""
        return self.builder.Shape(self, start=axis, end=axis + 1)

    def reshape(self, *parts: Operand) -> "Value":
        # Without allowzero, T = 0 would mean "keep the input's length".
        return self.builder.Reshape(self, self.builder.Concat(*parts, axis=0), allowzero=1)

    def flat(self) -> "Value":
        return self.builder.Reshape(self, [-1])

    def column(self) -> "Value":
        """With one more axis, of length 1, at the end."""
        return self.builder.Unsqueeze(self, [-1])

    def taint(self) -> "Value":
        """0 where the value is finite and NaN elsewhere. Adding it restores a NaN that a clamp has lost."""
        return self - self

    def is_uint8(self) -> "Value":
        """A scalar that runtimes fold, for an input that may be uint8 or of a float type."""
        return self.builder.CastLike(0.5, self).to(FLOAT) < 0.25


class Builder:
    """Collects nodes: ``g.MatMul(a, b)`` adds one and returns its output. Every new name has ``prefix``."""

    def __init__(self, prefix: str, opset: int) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []
        self._names = (f"{prefix}{number}" for number in count())

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self._single, op_type)

    def node(self, op_type: str, outputs: int, *inputs: Operand, **attrs: Any) -> list[Value]:
        input_names = [self._value(operand).name for operand in inputs]
        results = [self._fresh() for _ in range(outputs)]
        names = [result.name for result in results]
        self.nodes.append(helper.make_node(op_type, input_names, names, name=names[0], **attrs))
        return results

    def full(self, shape: Operand, value: int | float | np.generic) -> Value:
        return self.ConstantOfShape(shape, value=numpy_helper.from_array(np.reshape(_array(value), 1)))

    def arange(self, length: Value) -> Value:
        return self.Range(0, self.Squeeze(length), 1)

    def require(self, holds: Value, message: str) -> Value:
        """Fail with the message unless the scalar ``holds``. The caller must use the result, an int64 0."""
        zero = self.Gather([0], self.Not(holds).to(INT64))
        self.nodes[-1].name += f" {message}"
        return zero

    def loop(
        self, trips: Value, initial: Value, carried_type: TypeProto, step: Callable[[Value, Value], Value]
    ) -> Value:
        """Fold ``step(iteration, carried)`` over ``trips`` iterations."""
        iteration, going, carried = self._fresh(), self._fresh(), self._fresh()
        outer, self.nodes = self.nodes, []
        still_going, result = self.Identity(going), step(iteration, carried)
        inner, self.nodes = self.nodes, outer
        body = helper.make_graph(
            inner,
            next(self._names),
            [
                helper.make_tensor_value_info(iteration.name, INT64, []),
                helper.make_tensor_value_info(going.name, TensorProto.BOOL, []),
                helper.make_value_info(carried.name, carried_type),
            ],
            [
                helper.make_tensor_value_info(still_going.name, TensorProto.BOOL, []),
                helper.make_value_info(result.name, carried_type),
            ],
        )
        return self.Loop(self.Squeeze(trips), np.True_, initial, body=body)

    def branch(self, condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        """The float32 matrix that one of the two gives."""

        def graph(compute: Callable[[], Value]) -> GraphProto:
            outer, self.nodes = self.nodes, []
            result = helper.make_value_info(compute().name, FLOAT_MATRIX)
            inner, self.nodes = self.nodes, outer
            return helper.make_graph(inner, next(self._names), [], [result])

        return self.If(condition, then_branch=graph(then), else_branch=graph(otherwise))

    def _single(self, op_type: str, *inputs: Operand, **attrs: Any) -> Value:
        return self.node(op_type, 1, *inputs, **attrs)[0]

    def _fresh(self) -> Value:
        return Value(self, next(self._names))

    def _value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        return self.Constant(value=numpy_helper.from_array(_array(operand)))


def _array(constant: int | float | Sequence[int] | np.generic) -> np.ndarray[Any, Any]:
    if isinstance(constant, np.generic):
        return np.asarray(constant)
    return np.asarray(constant, np.float32 if isinstance(constant, float) else np.int64)

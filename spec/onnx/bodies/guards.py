"""The data constraints of an operator's schema, as nodes that fail when one is broken."""

import ast
from functools import reduce

import numpy as np

from moespec.spec.call import UNKNOWN, Call
from moespec.spec.evaluation import evaluate
from moespec.spec.expressions import function_name
from moespec.spec.schema import Operator
from moespec.spec.tensors import Attrs
from .builder import DOUBLE, INT64, Builder, Value

_NODES: dict[type[ast.AST], str] = {
    ast.Add: "Add",
    ast.Sub: "Sub",
    ast.Mult: "Mul",
    ast.Eq: "Equal",
    ast.Lt: "Less",
    ast.LtE: "LessOrEqual",
    ast.Gt: "Greater",
    ast.GtE: "GreaterOrEqual",
}


def guarded(g: Builder, op: Operator, attrs: Attrs, inputs: dict[str, Value]) -> dict[str, Value]:
    """The same inputs, of which those that a constraint reads can be had only once it is seen to hold."""
    call = Call(op, dict.fromkeys(inputs, UNKNOWN), attrs)
    result = dict(inputs)
    for constraint in op.constraints:
        if constraint.check != "data" or not constraint.expression or call.evaluate(constraint.expression):
            continue
        tree = constraint.expression.tree
        names = dict.fromkeys(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
        read = [name for name in names if name in op.inputs]
        if all(name in inputs for name in read):
            zero = g.require(
                _Translator(g, call, result).condition(tree), f"{constraint.id}: {constraint.text}"
            )
            result |= {name: result[name] + g.CastLike(zero, result[name]) for name in read}
    return result


class _Translator:
    """Numbers are float64, in which a sum of huge counts cannot wrap round."""

    def __init__(self, g: Builder, call: Call, inputs: dict[str, Value]) -> None:
        self._g, self._call, self._inputs = g, call, inputs

    def condition(self, node: ast.expr) -> Value:
        g = self._g
        if (known := evaluate(node, self._call)) is not None:
            return g.Identity(np.bool_(known))
        match node:
            case ast.BoolOp(op, values):
                return reduce(g.Or if isinstance(op, ast.Or) else g.And, map(self.condition, values))
            case ast.Compare(left, ops, comparators):
                sides = [self._number(side) for side in (left, *comparators)]
                links = zip(ops, sides, sides[1:], strict=False)
                return reduce(g.And, [g.node(_NODES[type(op)], 1, a, b)[0] for op, a, b in links])
            case ast.Call(args=[elements]) if function_name(node) == "all":
                return g.ReduceSum(g.Not(self.condition(elements)).to(INT64).flat(), keepdims=0) < 1
        raise NotImplementedError(f"no body can check {ast.unparse(node)}")

    def _number(self, node: ast.expr) -> Value:
        g = self._g
        if (known := evaluate(node, self._call)) is not None:
            return g.Identity(np.float64(known))
        match node:
            case ast.Name(name):
                return self._inputs[name].to(DOUBLE) if name in self._inputs else self._size(name)
            case ast.BinOp(left, op, right):
                return g.node(_NODES[type(op)], 1, self._number(left), self._number(right))[0]
            case ast.IfExp(test, body, otherwise) if (chosen := evaluate(test, self._call)) is not None:
                return self._number(body if chosen else otherwise)
            case ast.Call(args=[tensor]) if function_name(node) == "sum":
                return g.ReduceSum(self._number(tensor), keepdims=0)
        raise NotImplementedError(f"no body can check {ast.unparse(node)}")

    def _size(self, name: str) -> Value:
        op = self._call.op
        if formula := op.sizes[name].value:
            return self._number(formula.tree)
        dimensions = (
            value.size(axis)
            for formal, value in self._inputs.items()
            if (layout := self._call.layout(op.inputs[formal]))
            for axis, length in enumerate(layout.shape)
            if length.symbol == name
        )
        return self._g.Squeeze(next(dimensions)).to(DOUBLE)

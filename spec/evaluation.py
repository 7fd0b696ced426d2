"""The value of an expression. None stands for an unknown value, and spreads as in Kleene's logic."""

import ast
import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, Protocol

import numpy as np

from .expressions import function_name
from .tensors import Array


class Scope(Protocol):
    """What an expression can ask about a call. Each answer may be None."""

    def value(self, name: str) -> int | float | str | None: ...
    def present(self, tensor: str) -> bool | None: ...
    def dtype(self, tensor: str) -> str | None: ...
    def rank(self, tensor: str) -> int | None: ...
    def data(self, tensor: str) -> Array | None: ...


_OPERATIONS: dict[type[ast.AST] | str, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: lambda value: value == 0,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    "len": lambda text: len(text.encode(errors="replace")),
    "min": lambda a, b: np.minimum(a, b) if _is_array(a) or _is_array(b) else min(a, b),
    "max": lambda a, b: np.maximum(a, b) if _is_array(a) or _is_array(b) else max(a, b),
}


def evaluate(node: ast.expr, scope: Scope) -> Any:
    """A number, a string, None, or, for the argument of ``all``, an array of elementwise values."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            value = scope.value(name)
            return _comparable(scope.data(name)) if value is None else value
        case ast.UnaryOp(op, operand):
            return _apply(type(op), evaluate(operand, scope))
        case ast.BinOp(left, op, right):
            return _apply(type(op), evaluate(left, scope), evaluate(right, scope))
        case ast.BoolOp(op, values):
            return _junction(isinstance(op, ast.Or), (evaluate(value, scope) for value in values))
        case ast.IfExp(test, body, otherwise):
            condition = evaluate(test, scope)
            if _is_array(condition):
                branches = evaluate(body, scope), evaluate(otherwise, scope)
                return None if any(each is None for each in branches) else np.where(condition, *branches)
            return None if condition is None else evaluate(body if condition else otherwise, scope)
        case ast.Compare(left, ops, comparators):
            links = zip([left, *comparators], ops, comparators, strict=False)
            return _junction(False, (_compare(*link, scope) for link in links))
        case ast.Call(args=arguments):
            return _call(function_name(node) or "", arguments, scope)
    raise AssertionError(f"the parser let through {ast.dump(node)}")


def _call(name: str, arguments: list[ast.expr], scope: Scope) -> Any:
    match name, arguments:
        case "present" | "dtype" | "rank", [ast.Name(tensor)]:
            return getattr(scope, name)(tensor)
        case "sum", [ast.Name(tensor)]:
            data = scope.data(tensor)
            # Python's integers cannot wrap round, as a sum of huge int64 counts would.
            return None if data is None else sum(data.ravel().tolist())
        case "all", [condition]:
            elements = evaluate(condition, scope)
            return None if elements is None else bool(np.all(elements))
    return _apply(name, *(evaluate(argument, scope) for argument in arguments))


def _compare(left: ast.expr, op: ast.cmpop, right: ast.expr, scope: Scope) -> Any:
    value = evaluate(left, scope)
    if isinstance(right, ast.Tuple | ast.List):
        found = _junction(True, (_apply(ast.Eq, value, evaluate(choice, scope)) for choice in right.elts))
        return found if isinstance(op, ast.In) else _apply(ast.Not, found)
    return _apply(type(op), value, evaluate(right, scope))


def _apply(operation: type[ast.AST] | str, *operands: Any) -> Any:
    if any(operand is None for operand in operands):
        return None
    try:
        with np.errstate(all="ignore"):
            return _OPERATIONS[operation](*operands)
    except (ArithmeticError, TypeError, ValueError):
        # Division by zero, or tensors whose shapes disagree: another constraint reports the cause.
        return None


def _junction(is_or: bool, operands: Iterable[Any]) -> Any:
    """``or`` or ``and``. One deciding operand decides, even if others are unknown."""
    unknown, arrays = False, []
    for operand in operands:
        if operand is None:
            unknown = True
        elif _is_array(operand):
            arrays.append(operand)
        elif bool(operand) == is_or:
            return is_or
    if unknown or len({array.shape for array in arrays}) > 1:
        return None
    return reduce(np.logical_or if is_or else np.logical_and, arrays) if arrays else not is_or


def _comparable(data: Array | None) -> Array | None:
    """Widen the types whose own arithmetic would wrap round or round."""
    if data is None or data.dtype.itemsize > 2:
        return data
    return data.astype(np.int32 if data.dtype.kind in "biu" else np.float32)


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray)

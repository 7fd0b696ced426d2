"""The value of an expression. None stands for an unknown value, and spreads as in Kleene's logic."""

import ast
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, Protocol, TypeAlias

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


_Operations: TypeAlias = dict[type[ast.AST] | str, Callable[..., Any]]

_COMPARISONS: _Operations = {
    ast.Not: lambda value: value == 0,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_OPERATIONS: _Operations = {
    **_COMPARISONS,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.IfExp: lambda condition, body, otherwise: body if condition else otherwise,
    "len": lambda text: len(text.encode(errors="replace")),
    "min": min,
    "max": max,
}
_PLAIN = frozenset({bool, int, float, str})


def evaluate(node: ast.expr, scope: Scope) -> Any:
    """A number, a string, None, or, for the argument of ``all``, an array of elementwise values."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            value = scope.value(name)
            return _elements(scope.data(name)) if value is None else value
        case ast.UnaryOp(op, operand):
            return _apply(type(op), evaluate(operand, scope))
        case ast.BinOp(left, op, right):
            return _apply(type(op), evaluate(left, scope), evaluate(right, scope))
        case ast.BoolOp(op, values):
            return _junction(isinstance(op, ast.Or), (evaluate(value, scope) for value in values))
        case ast.IfExp(test, body, otherwise):
            condition = evaluate(test, scope)
            if _is_array(condition):
                return _apply(ast.IfExp, condition, evaluate(body, scope), evaluate(otherwise, scope))
            return None if condition is None else evaluate(body if condition else otherwise, scope)
        case ast.Compare(left, ops, comparators):
            return _junction(False, _links(evaluate(left, scope), zip(ops, comparators, strict=True), scope))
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
            with np.errstate(all="ignore"):
                return None if data is None else np.sum(data, dtype=object, initial=0)
        case "all", [condition]:
            elements = evaluate(condition, scope)
            return None if elements is None else bool(np.asarray(elements, bool).all())
    return _apply(name, *(evaluate(argument, scope) for argument in arguments))


def _links(left: Any, chain: Iterable[tuple[ast.cmpop, ast.expr]], scope: Scope) -> Iterator[Any]:
    """The comparisons of a chain such as ``a < b <= c``, in which each operand is evaluated once."""
    for op, node in chain:
        if isinstance(node, ast.Tuple | ast.List):
            found = _junction(True, (_apply(ast.Eq, left, evaluate(choice, scope)) for choice in node.elts))
            yield found if isinstance(op, ast.In) else _apply(ast.Not, found)
        else:
            right = evaluate(node, scope)
            yield _apply(type(op), left, right)
            left = right


def _apply(operation: type[ast.AST] | str, *operands: Any) -> Any:
    """Unknown after a division by zero, or on tensors of two shapes: another constraint reports the cause."""
    if _PLAIN.issuperset(map(type, operands)):
        try:
            return _OPERATIONS[operation](*operands)
        except ArithmeticError:
            return None
    shapes = {operand.shape for operand in operands if _is_array(operand)}
    if len(shapes) > 1 or any(operand is None for operand in operands):
        return None
    function = _OPERATIONS[operation]
    compares = operation in _COMPARISONS
    if shapes and not (_numpy_compares_exactly(operands) if compares else _fits_int64(operation, operands)):
        # Element by element in Python's numbers, which neither wrap round nor round early.
        function = np.frompyfunc(function, len(operands), 1)
        operands = tuple(each if _is_array(each) else np.array(each, object) for each in operands)
    try:
        with np.errstate(all="ignore"):
            return function(*operands)
    except ArithmeticError:
        return None


def _numpy_compares_exactly(operands: Iterable[Any]) -> bool:
    """Whether the fast road is open, as it is for the operators' own constraints."""
    return all(
        each.dtype.kind in "biu" or each.dtype == np.float64
        if _is_array(each)
        else isinstance(each, int) and abs(each) <= 2**53
        for each in operands
    )


def _fits_int64(operation: type[ast.AST] | str, operands: tuple[Any, ...]) -> bool:
    """Whether NumPy can do this arithmetic, with no division by zero and no result that wraps round."""
    if operation not in (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod):
        return False
    if not all(
        each.dtype == np.int64 and each.size if _is_array(each) else type(each) is int for each in operands
    ):
        return False
    largest = [max(int(np.max(each)), -int(np.min(each)), 1) for each in operands]
    return math.prod(largest) < 2**62 and (
        operation not in (ast.FloorDiv, ast.Mod) or bool(np.all(operands[1]))
    )


def _junction(is_or: bool, operands: Iterable[Any]) -> Any:
    """``or`` or ``and``. One deciding operand decides, even if others are unknown."""
    unknown, arrays = False, []
    for operand in operands:
        if operand is None:
            unknown = True
        elif _is_array(operand):
            arrays.append(operand.astype(bool, copy=False))
        elif bool(operand) == is_or:
            return is_or
    if not arrays:
        return None if unknown else not is_or
    if unknown or len({array.shape for array in arrays}) > 1:
        return None
    return reduce(np.logical_or if is_or else np.logical_and, arrays)


def _elements(data: Array | None) -> Array | None:
    """Floats are widened, or NumPy would round the numbers that they are compared with."""
    return data if data is None or data.dtype.kind in "biu" else data.astype(np.float64)


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray)

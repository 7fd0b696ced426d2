"""Reading the limits that a backend declares, so that a slip of the pen cannot quietly narrow its claims."""

import ast
import copy

from moespec.errors import ExpressionError
from moespec.spec.call import attribute_is_valid
from moespec.spec.constraints import check_expression
from moespec.spec.expressions import function_name
from moespec.spec.registry import operator
from moespec.spec.schema import Operator
from moespec.text import one_of
from .cases.conditions import comparisons


def declared_limit(limit: str, name: str, opset: int) -> str:
    """The limit, with each number that it compares to a float attribute rounded as the attribute is."""
    op, tree = operator(name, opset), copy.deepcopy(check_expression(limit, name, opset).tree)
    if term := _no_condition(op, tree):
        raise ExpressionError(f"the limit {limit!r} is no condition: compare `{term}` with something")
    for subject, equality, constant in comparisons(tree):
        if equality and (domain := _domain_without(op, subject, constant.value)):
            raise ExpressionError(
                f"the limit {limit!r} names {constant.value!r}, but {ast.unparse(subject)} is {domain}"
            )
        attribute = op.attributes.get(ast.unparse(subject))
        if attribute and (stored := attribute.as_stored(constant.value)) != constant.value:
            constant.value = stored
    unchanged = ast.dump(tree) == ast.dump(check_expression(limit, name, opset).tree)
    return limit if unchanged else check_expression(ast.unparse(tree), name, opset).text


def _no_condition(op: Operator, node: ast.expr) -> str | None:
    """The first part that has to be true or false, and is some other number."""
    parts: list[ast.expr] = []
    match node:
        case ast.Compare() | ast.UnaryOp(ast.Not()) | ast.Constant(bool()):
            pass
        case ast.BoolOp(values=operands):
            parts = operands
        case ast.IfExp(_, body, otherwise):
            parts = [body, otherwise]
        case ast.Call(args=arguments) if function_name(node) in ("all", "present"):
            parts = arguments * (function_name(node) == "all")
        case ast.Name(name) if name in op.inputs and op.inputs[name].type == "bool":
            pass
        case ast.Name(name) if name in op.attributes and op.attributes[name].schema.get("enum") == [0, 1]:
            pass
        case _:
            return ast.unparse(node)
    return next(filter(None, (_no_condition(op, part) for part in parts)), None)


def _domain_without(op: Operator, subject: ast.expr, value: object) -> str | None:
    """The values that the subject can have, in words, if this is not among them."""
    whole = int(value) if isinstance(value, int | float) and value == int(value) else value
    match subject:
        case ast.Name(name) if name in op.attributes:
            attribute = op.attributes[name]
            return None if attribute_is_valid(op, name, attribute.as_stored(whole)) else attribute.domain
        case ast.Name(name) if name in op.sizes:
            return None if isinstance(whole, int) and whole >= 0 else "an integer >= 0"
        case ast.Call(ast.Name("dtype" | "rank" as asked), [ast.Name(name)]):
            tensor = op.inputs[name]
            listed = (
                tensor.dtypes if asked == "dtype" else sorted({len(each.shape) for each in tensor.layouts})
            )
            return None if value in listed else one_of([repr(each) for each in listed])
    return None

"""An expression of the constraint language as C++ over `Value` (schema/value.h) and a `Scope` called `s`."""

import ast
import json
from collections.abc import Iterator

from moespec.spec import expressions
from moespec.spec.schema import Operator

_SIGNS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.FloorDiv: "/",
    ast.Mod: "%",
    ast.And: "&&",
    ast.Or: "||",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
_TENSOR_FUNCTIONS = ("present", "dtype", "rank", "sum")


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def literal(value: object) -> str:
    match value:
        case str():
            return f"Value::of_text({string(value)})"
        case int():
            return f"Value::of_integer({value:d}{'U' if value >= 2**63 else ''})"
        case float():
            return f"Value::of_real({value!r})"
    raise ValueError(f"{value!r} is not a value of the constraint language")


def witnesses(tree: ast.AST) -> Iterator[ast.expr]:
    """What a message shows of an expression: its names, and its questions about tensors."""
    if isinstance(tree, ast.Name | ast.Call) and expressions.function_name(tree) in (
        None,
        *_TENSOR_FUNCTIONS,
    ):
        yield tree
    else:
        for child in tree.args if isinstance(tree, ast.Call) else ast.iter_child_nodes(tree):
            yield from witnesses(child)


def input_position(op: Operator, node: ast.expr) -> int | None:
    return list(op.inputs).index(node.id) if isinstance(node, ast.Name) and node.id in op.inputs else None


def translate(op: Operator, node: ast.expr) -> str:
    def cpp(child: ast.expr) -> str:
        return translate(op, child)

    def link(left: ast.expr, comparison: ast.cmpop, right: ast.expr) -> str:
        if not isinstance(right, ast.Tuple | ast.List):
            return f"({cpp(left)} {_SIGNS[type(comparison)]} {cpp(right)})"
        found = " || ".join(link(left, ast.Eq(), choice) for choice in right.elts)
        return f"({found})" if isinstance(comparison, ast.In) else f"!({found})"

    match node:
        case ast.Constant(value):
            return literal(value)
        case ast.Name(name) if name in op.sizes:
            return f"s.size({list(op.sizes).index(name)})"
        case ast.Name(name) if name in op.attributes:
            return f"s.attribute({list(op.attributes).index(name)})"
        case ast.Name():
            return f"s.element({input_position(op, node)}, i)"
        case ast.UnaryOp(ast.Not(), operand):
            return f"!{cpp(operand)}"
        case ast.UnaryOp(ast.USub(), operand):
            return f"({literal(0)} - {cpp(operand)})"
        case ast.BinOp(left, operation, right):
            return f"({cpp(left)} {_SIGNS[type(operation)]} {cpp(right)})"
        case ast.BoolOp(junction, operands):
            return "(" + f" {_SIGNS[type(junction)]} ".join(map(cpp, operands)) + ")"
        case ast.IfExp(test, body, otherwise):
            return f"choose({cpp(test)}, {cpp(body)}, {cpp(otherwise)})"
        case ast.Compare(left, comparisons, operands):
            return "(" + " && ".join(map(link, [left, *operands], comparisons, operands)) + ")"
        case ast.Call(ast.Name("all"), [condition]):
            return _all(op, condition)
        case ast.Call(ast.Name(name), [tensor]) if name in _TENSOR_FUNCTIONS:
            return f"s.{name}({input_position(op, tensor)})"
        case ast.Call(ast.Name(name), arguments):
            return f"{name}({', '.join(map(cpp, arguments))})"
    raise ValueError(f"{op.name}: cannot translate `{ast.unparse(node)}` to C++")


def _all(op: Operator, condition: ast.expr) -> str:
    """A loop over the elements. The scalars are worked out once, before it."""
    body = translate(op, condition)
    tensors: dict[str, None] = {}
    scalars: dict[str, None] = {}
    for witness in witnesses(condition):
        position = input_position(op, witness)
        if position is None:
            scalars[translate(op, witness)] = None
        else:
            tensors[str(position)] = None
    if not tensors:
        return body
    captures = ["&s"]
    for number, scalar in enumerate(scalars):
        captures.append(f"v{number} = {scalar}")
        body = body.replace(scalar, f"v{number}")
    return f"s.all({{{', '.join(tensors)}}}, [{', '.join(captures)}](int64_t i) {{ return {body}; }})"

"""The constraint language: a small, typed subset of Python's expression syntax.

Text is parsed and checked here, and never given to ``eval``. The C++ build reads the same trees,
so this module uses the standard library alone.
"""

import ast
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NoReturn, TypeAlias

from moespec.errors import ExpressionError

# A condition is a number too, as flags are: 0 is false.
Kind: TypeAlias = Literal["number", "string", "tensor"]

MAX_LENGTH = 500
_MAX_DEPTH = 40
_MAX_LITERAL = 2**63

_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod)
_FUNCTIONS: dict[str, tuple[tuple[Kind, ...], Kind]] = {
    "present": (("tensor",), "number"),
    "dtype": (("tensor",), "string"),
    "rank": (("tensor",), "number"),
    "sum": (("tensor",), "number"),
    "all": (("number",), "number"),
    "len": (("string",), "number"),
    "min": (("number", "number"), "number"),
    "max": (("number", "number"), "number"),
}


@dataclass(frozen=True)
class Expression:
    """Checked text. In ``tree``, powers and negative literals are folded into constants."""

    text: str
    tree: ast.expr = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.text

    @property
    def symbol(self) -> str | None:
        """The name, if the expression is nothing but a name."""
        return self.tree.id if isinstance(self.tree, ast.Name) else None


def function_name(node: ast.AST) -> str | None:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def parse(text: str, scope: Mapping[str, Kind], kind: Kind = "number") -> Expression:
    """Read an expression of this kind over the names in ``scope``, or raise ``ExpressionError``."""
    if not isinstance(text, str):
        raise ExpressionError(f"an expression is a string, not {type(text).__name__}")
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"an expression has at most {MAX_LENGTH} characters, not {len(text)}")
    checker = _Checker(text, scope)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            tree = ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        checker.refuse(error.msg)
    except (ValueError, MemoryError, RecursionError) as error:
        checker.refuse(str(error) or "it is nested too deeply")
    if _depth(tree) > _MAX_DEPTH:
        checker.refuse("it is nested too deeply")
    tree = _FoldConstants().visit(tree)
    checker.expect(tree, kind)
    return Expression(text, tree)


def _depth(tree: ast.AST) -> int:
    depth, level = 0, [tree]
    while level:
        depth, level = depth + 1, [child for node in level for child in ast.iter_child_nodes(node)]
    return depth


class _FoldConstants(ast.NodeTransformer):
    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.UnaryOp(ast.USub(), ast.Constant(int(value) | float(value))):
                return ast.Constant(-value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.BinOp(ast.Constant(2), ast.Pow(), ast.Constant(int(power))) if 0 <= power <= 63:
                return ast.Constant(2**power)
        return node


class _Checker:
    def __init__(self, text: str, scope: Mapping[str, Kind]) -> None:
        self.text = text
        self.scope = scope
        self.inside_all = False

    def refuse(self, reason: str) -> NoReturn:
        raise ExpressionError(f"cannot read the expression {self.text!r}: {reason}") from None

    def expect(self, node: ast.expr, expected: Kind) -> None:
        found = self.kind(node)
        if found != expected:
            self.refuse(f"`{ast.unparse(node)}` is a {found} where a {expected} is needed")

    def kind(self, node: ast.expr) -> Kind:
        match node:
            case ast.Constant(str()):
                return "string"
            case ast.Constant(int(value) | float(value)) if abs(value) <= _MAX_LITERAL:
                return "number"
            case ast.Name(name):
                if name not in self.scope:
                    self.refuse(f"{name} is not one of {', '.join(self.scope)}")
                return "number" if self.inside_all and self.scope[name] == "tensor" else self.scope[name]
            case ast.UnaryOp(ast.Not() | ast.USub(), operand):
                return self.numbers(operand)
            case ast.BinOp(left, op, right) if isinstance(op, _ARITHMETIC):
                return self.numbers(left, right)
            case ast.BinOp(op=ast.Div()):
                self.refuse("division is written //")
            case ast.BoolOp(values=values):
                return self.numbers(*values)
            case ast.IfExp(test, body, otherwise):
                self.expect(test, "number")
                kind = self.scalar(body)
                self.expect(otherwise, kind)
                return kind
            case ast.Compare(left, ops, comparators):
                self.comparisons(left, ops, comparators)
                return "number"
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                return self.call(name, arguments)
        self.refuse(f"`{ast.unparse(node)}` is not part of the constraint language")

    def numbers(self, *nodes: ast.expr) -> Kind:
        for node in nodes:
            self.expect(node, "number")
        return "number"

    def scalar(self, node: ast.expr) -> Kind:
        kind = self.kind(node)
        if kind == "tensor":
            self.refuse(f"{ast.unparse(node)} is a tensor: use all(), sum(), dtype(), rank() or present()")
        return kind

    def comparisons(self, left: ast.expr, ops: list[ast.cmpop], rights: list[ast.expr]) -> None:
        """Each operand is checked once, or the work would multiply with each level of nesting."""
        kind = self.scalar(left)
        for op, right in zip(ops, rights, strict=True):
            match op, right:
                case ast.Eq() | ast.NotEq(), _:
                    self.expect(right, kind)
                case ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE(), _:
                    if kind != "number":
                        self.refuse(f"`{ast.unparse(left)}` is a {kind} where a number is needed")
                    self.expect(right, kind)
                case ast.In() | ast.NotIn(), ast.Tuple(choices) | ast.List(choices) if choices:
                    if right is not rights[-1]:
                        self.refuse("a comparison after a list is not part of the constraint language")
                    for choice in choices:
                        self.expect(choice, kind)
                case _:
                    self.refuse("the comparisons are ==, !=, <, <=, >, >=, and `in` or `not in` with a list")

    def call(self, name: str, arguments: list[ast.expr]) -> Kind:
        parameters, result = _FUNCTIONS[name]
        if len(arguments) != len(parameters):
            self.refuse(f"{name}() takes {len(parameters)} argument(s)")
        if self.inside_all and name == "all":
            self.refuse("all() does not nest")
        outer = self.inside_all
        self.inside_all = name == "all" or (outer and parameters[0] != "tensor")
        for argument, parameter in zip(arguments, parameters, strict=True):
            self.expect(argument, parameter)
        self.inside_all = outer
        return result

"""Conditions in the constraint language, asked of a call of which only a part is known."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from moespec.spec.call import Call
from moespec.spec.evaluation import evaluate
from moespec.spec.expressions import function_name, parse
from moespec.spec.schema import Layout, Operator
from moespec.spec.tensors import Array

# A call without its data. The keys are the `variables`, as the language writes them: "H", "present(b1)".
Point: TypeAlias = dict[str, Any]

_MOST_VERDICTS = 1 << 14


@cache
def variables(op: Operator) -> Mapping[str, tuple[Any, ...]]:
    """What can differ between two calls, with its values where they can be listed. The dtype comes first."""
    found: dict[str, tuple[Any, ...]] = {}
    for name, tensor in op.inputs.items():
        if len(tensor.dtypes) > 1 or not found:
            found[_dtype_variable(op, name)] = tensor.dtypes
        if tensor.optional:
            found[f"present({name})"] = (False, True)
        if any(f"rank({name})" in str(layout.when) for layout in tensor.layouts):
            found[f"rank({name})"] = tuple(sorted({len(layout.shape) for layout in tensor.layouts}))
    found |= {
        name: tuple(each.schema.get("enum", ()))
        for name, each in op.attributes.items()
        if each.type != "string" or "enum" in each.schema
    }
    dims = {dim.symbol for tensor in op.inputs.values() for layout in tensor.layouts for dim in layout.shape}
    return found | {name: () for name, size in op.sizes.items() if size.value is None and name in dims}


@cache
def optional_sizes(op: Operator) -> Mapping[str, tuple[str, ...]]:
    """The sizes that only optional inputs have, and those inputs. Without them, such a size is None."""
    owners = {
        size: tuple(
            name
            for name, tensor in op.inputs.items()
            if any(dim.symbol == size for layout in tensor.layouts for dim in layout.shape)
        )
        for size in variables(op)
        if size in op.sizes
    }
    return {size: each for size, each in owners.items() if all(op.inputs[name].optional for name in each)}


@cache
def implied(op: Operator) -> frozenset[str]:
    """The presences and dtypes that a constraint derives, as `present(a) == (n > 0)` does."""
    found: set[str] = set()
    for constraint in op.constraints:
        match constraint.expression and constraint.expression.tree:
            case ast.Compare(left, ops, others) if all(isinstance(each, ast.Eq) for each in ops):
                terms = [ast.unparse(term) for term in (left, *others)]
                tied = [term for term in terms if term in variables(op) and "(" in term]
                # Of two inputs that only come together, the first is free.
                found.update(tied[1:] if tied == terms else tied)
    return frozenset(found)


def as_in(earlier: Operator, op: Operator) -> list[str]:
    """The conditions under which a call of the operator is one of its earlier version."""
    found = [f"not present({name})" for name in op.inputs if name not in earlier.inputs]
    found += [f"dtype({name}) in {list(each.dtypes)}" for name, each in earlier.inputs.items()]
    for name, each in earlier.inputs.items():
        first = next(other for other, tensor in earlier.inputs.items() if tensor.type == each.type)
        if op.inputs[name].type != op.inputs[first].type:
            found.append(f"dtype({name}) == dtype({first})")
    for name, attribute in op.attributes.items():
        if name not in earlier.attributes:
            found.append(f"{name} == {attribute.default!r}")
        elif listed := variables(earlier).get(name):
            found.append(f"{name} in {list(listed)}")
    return found


def point_of(call: Call) -> Point:
    """An absent input has its first dtype and rank."""
    values = {name: evaluate(_tree(call.op, name), call) for name in variables(call.op)}
    return {
        name: next(iter(variables(call.op)[name]), None) if value is None else value
        for name, value in values.items()
    }


@lru_cache(maxsize=4096)
def data_read_by(op: Operator, condition: str) -> frozenset[str]:
    """The inputs whose values it reads."""
    calls = (node for node in ast.walk(parse(condition, op.scope).tree) if isinstance(node, ast.Call))
    nodes = (node for call in calls if function_name(call) in ("all", "sum") for node in ast.walk(call))
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name) and node.id in op.inputs)


@lru_cache(maxsize=4096)
def can_be_said(op: Operator, condition: str) -> bool:
    """Whether it names nothing that this operator lacks, such as an attribute of a later opset."""
    nodes = list(ast.walk(ast.parse(condition, mode="eval")))
    functions = {node.func for node in nodes if isinstance(node, ast.Call)}
    return all(node.id in op.scope for node in nodes if isinstance(node, ast.Name) and node not in functions)


@dataclass(frozen=True, eq=False)
class Clause:
    """One of the operands of a condition's outermost `and`, with the variables and the numbers in it."""

    op: Operator
    tree: ast.expr
    reads: tuple[str, ...]
    numbers: tuple[float, ...]
    verdicts: dict[tuple[Any, ...], bool] = field(default_factory=dict, repr=False)
    """By the values of ``reads``."""

    def may_hold(self, point: Point) -> bool:
        """False only if it fails whatever the missing variables are."""
        return first_broken((self,), point) is None

    def where_it_may_hold(self, point: Point, name: str, values: Array) -> Array:
        return np.broadcast_to(
            _may_be(True, self.tree, _Known(self.op, {**point, name: values})), values.shape
        )


@lru_cache(maxsize=4096)
def clauses(op: Operator, condition: str) -> tuple[Clause, ...]:
    return tuple(
        Clause(op, tree, tuple(sorted(set(_reads(op, tree)))), numbers_in(tree))
        for tree in _operands(parse(condition, op.scope).tree)
    )


def first_broken(among: Iterable[Clause], point: Point) -> Clause | None:
    """The first that fails whatever the missing variables are. Listing moved cases spends its time here."""
    value_of = point.get
    for clause in among:
        values = (*map(value_of, clause.reads),)
        if (verdict := clause.verdicts.get(values)) is None:
            if len(clause.verdicts) >= _MOST_VERDICTS:
                clause.verdicts.clear()
            known = _Known(clause.op, dict(zip(clause.reads, values, strict=True)))
            verdict = clause.verdicts[values] = bool(_may_be(True, clause.tree, known))
        if not verdict:
            return clause
    return None


def may_hold(op: Operator, condition: str, point: Point) -> bool:
    return first_broken(clauses(op, condition), point) is None


def numbers_in(tree: ast.expr) -> tuple[float, ...]:
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return tuple(value for value in constants if isinstance(value, int | float))


def comparisons(tree: ast.expr) -> Iterator[tuple[ast.expr, bool, ast.Constant]]:
    """Each term that is compared with a constant, whether it is for equality, and that constant."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            for left, op, right in zip(
                [node.left, *node.comparators], node.ops, node.comparators, strict=False
            ):
                equality = isinstance(op, ast.Eq | ast.NotEq | ast.In | ast.NotIn)
                for other in right.elts if isinstance(right, ast.Tuple | ast.List) else [right]:
                    for term, constant in ((left, other), (other, left)):
                        if isinstance(constant, ast.Constant):
                            yield term, equality, constant


@dataclass(frozen=True)
class _Known:
    op: Operator
    point: Point

    def value(self, name: str) -> Any:
        size = self.op.sizes.get(name)
        return evaluate(size.value.tree, self) if size and size.value else self.point.get(name)

    def present(self, tensor: str) -> bool | None:
        return self.point.get(f"present({tensor})") if self.op.inputs[tensor].optional else True

    def dtype(self, tensor: str) -> Any:
        only, *others = self.op.inputs[tensor].dtypes
        dtype = self.point.get(_dtype_variable(self.op, tensor)) if others else only
        return dtype if self.present(tensor) else None

    def rank(self, tensor: str) -> Any:
        key = f"rank({tensor})"
        ranks = (len(each.shape) for each in self.op.inputs[tensor].layouts if self._applies(each))
        rank = self.point.get(key) if key in variables(self.op) else next(ranks, None)
        return rank if self.present(tensor) else None

    def data(self, tensor: str) -> None:
        return None

    def _applies(self, layout: Layout) -> bool:
        return layout.when is None or bool(evaluate(layout.when.tree, self))


def _may_be(truth: bool, node: ast.expr, known: _Known) -> Any:
    match node:
        case ast.UnaryOp(ast.Not(), operand):
            return _may_be(not truth, operand, known)
        case ast.BoolOp(op, operands):
            needs_all, result = isinstance(op, ast.And) == truth, _may_be(truth, operands[0], known)
            for operand in operands[1:]:
                other = _may_be(truth, operand, known)
                result = result & other if needs_all else result | other
            return result
    value = evaluate(node, known)
    if isinstance(value, np.ndarray):
        return value.astype(bool) == truth
    return value is None or bool(value) == truth


def _operands(tree: ast.expr) -> Iterator[ast.expr]:
    if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
        for operand in tree.values:
            yield from _operands(operand)
    else:
        yield tree


def _reads(op: Operator, tree: ast.expr) -> Iterator[str]:
    for node in ast.walk(tree):
        names: list[str] = []
        if isinstance(node, ast.Name):
            names = [node.id]
            if node.id in op.sizes and (derived := op.sizes[node.id].value):
                yield from _reads(op, derived.tree)
        elif isinstance(node, ast.Call) and function_name(node) in ("present", "dtype", "rank"):
            tensor = ast.unparse(node.args[0])
            asked = _dtype_variable(op, tensor) if function_name(node) == "dtype" else ast.unparse(node)
            names = [asked, f"present({tensor})"]
            if function_name(node) == "rank" and asked not in variables(op):
                for layout in op.inputs[tensor].layouts:
                    yield from _reads(op, layout.when.tree) if layout.when else ()
        yield from (name for name in names if name in variables(op))


def _dtype_variable(op: Operator, tensor: str) -> str:
    """The inputs of one type share the variable of the first."""
    return next(f"dtype({name})" for name, each in op.inputs.items() if each.type == op.inputs[tensor].type)


@cache
def _tree(op: Operator, variable: str) -> ast.expr:
    return ast.parse(variable, mode="eval").body

"""Changes drawn values until they keep to limits on data, such as `all(ids >= 0)`."""

import ast
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from moespec.spec.call import Call, call_with_arrays
from moespec.spec.evaluation import evaluate
from moespec.spec.expressions import function_name
from moespec.spec.schema import Operator
from moespec.spec.tensors import Array, Attrs, Tensors
from .conditions import clauses, numbers_in

_MOST_OWN_VALUES = 4096


def mended(
    op: Operator, limits: Sequence[str], attrs: Attrs, names: Sequence[str], draw: Callable[[], list[Tensors]]
) -> list[Tensors]:
    """In the named inputs, each element that breaks a condition on that input alone is replaced."""
    claimed = [clause.tree for limit in limits for clause in clauses(op, limit)]
    own = [each.expression.tree for each in op.constraints if each.check == "data" and each.expression]
    ranks = draw()
    for inputs in ranks:
        call = call_with_arrays(op, inputs, attrs)
        broken = [tree for tree in claimed if evaluate(tree, call) is False]
        for name in names:
            if name in inputs and _elementwise(op, name, broken):
                conditions = _elementwise(op, name, [*broken, *own])
                inputs[name] = _admitted(call, name, inputs[name], conditions)
    return ranks


def _elementwise(op: Operator, name: str, trees: Iterable[ast.expr]) -> list[ast.expr]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return [
        node.args[0]
        for node in nodes
        if isinstance(node, ast.Call)
        and function_name(node) == "all"
        and {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} & set(op.inputs) == {name}
    ]


def _admitted(call: Call, name: str, values: Array, conditions: list[ast.expr]) -> Array:
    """An integer goes to the next admitted one, so that no count is lost, and a float to the nearest."""

    def admits(data: Array) -> Array:
        scope = Call(call.op, {**call.inputs, name: replace(call.inputs[name], data=data)}, call.attrs)
        found = [evaluate(condition, scope) for condition in conditions]
        masks = [np.broadcast_to(np.asarray(each, bool), data.shape) for each in found if each is not None]
        return np.asarray(np.logical_and.reduce([np.ones(data.shape, bool), *masks]))

    right, is_integer = admits(values), values.dtype.kind in "biu"
    named = [each + step for condition in conditions for each in numbers_in(condition) for step in (-1, 0, 1)]
    wide = values.astype(np.float64)
    others = np.arange(-1, 4096) if is_integer else np.array([0.0, 0.5, 1.0])
    pool = np.concatenate([wide[right][:_MOST_OWN_VALUES], named, others])
    # What a cast makes of a value out of the type's range differs between platforms.
    lowest, highest = _range_of(values.dtype)
    pool = pool[(lowest <= pool) & (pool <= highest)].astype(np.float64 if is_integer else np.float32)
    pool = pool.astype(values.dtype)
    choices = np.unique(pool[admits(pool)].astype(np.float64)) + 0.0
    if not choices.size:
        return values
    edges = choices[:-1] if is_integer else (choices[:-1] + choices[1:]) / 2
    nearest = choices[np.searchsorted(edges, np.nan_to_num(wide))].astype(values.dtype)
    return np.where(right, values, nearest)


def _range_of(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind in "iu":
        return max(np.iinfo(dtype).min, -(1 << 53)), min(np.iinfo(dtype).max, 1 << 53)
    return (0, 1) if dtype.kind == "b" else (-65504, 65504)

"""Checking a call against an operator's numbered constraints."""

import ast
import math
import reprlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from moespec.errors import ConstraintError
from .call import Call, Dim, call_with_arrays
from .evaluation import evaluate
from .expressions import Expression, function_name, parse
from .placement import holders
from .registry import OPSET_VERSION, operator
from .schema import Constraint, Operator
from .tensors import Attrs

# One rank's tensors by name, or a list of those, one a rank.
Inputs: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]

# Those of recent calls that broke no constraint but on data. One call is often checked several times.
_sound_signatures: set[Hashable] = set()
_MOST_SIGNATURES = 256


def validate(op: str, inputs: Inputs, attrs: Attrs | None = None) -> None:
    """Raise ``ConstraintError`` for the first constraint that the call breaks.

    A dict is checked as one rank's inputs. A list, one dict a rank, is also checked as a group.
    """
    for error in _violations(operator(op), inputs, attrs):
        raise error


def violations(
    op: str, inputs: Inputs, attrs: Attrs | None = None, opset: int = OPSET_VERSION
) -> list[ConstraintError]:
    """Every constraint that the call breaks, in order, less those that an earlier one makes meaningless."""
    return list(_violations(operator(op, opset), inputs, attrs))


def sizes(op: str, inputs: Mapping[str, Any], attrs: Attrs | None = None) -> dict[str, int]:
    """The named sizes, such as T and H, that the call determines."""
    call = call_with_arrays(operator(op), inputs, attrs)
    values = {name: call.value(name) for name in call.op.sizes}
    return {name: value for name, value in values.items() if isinstance(value, int)}


def world_size(op: str, attrs: Attrs | None) -> int:
    """How many ranks call together: 1 on a single device, or if the attributes do not say."""
    call = Call(operator(op), {}, attrs)
    return math.prod(int(call.value(size) or 1) for size in call.op.groups.values())


@lru_cache(maxsize=1024)
def check_expression(expression: str, op: str, opset: int = OPSET_VERSION) -> Expression:
    """Parse an expression over the operator's sizes, attributes and inputs; raises ``ExpressionError``."""
    return parse(expression, operator(op, opset).scope)


def holds(expression: str, op: str, inputs: Mapping[str, Any], attrs: Attrs | None = None) -> bool:
    """False only if the expression is known to be false. An input may be an array or a ``TensorInfo``."""
    value = call_with_arrays(operator(op), inputs, attrs).evaluate(check_expression(expression, op))
    return value is None or bool(value)


def broken_constraints(call: Call) -> Iterator[ConstraintError]:
    """The constraints that one rank's call is known to break."""
    signature = call.signature()
    known_sound, sound = signature in _sound_signatures, signature is not None
    for constraint in call.op.constraints:
        if (constraint.check == "data" or not known_sound) and (offence := _offence(call, constraint)):
            sound &= constraint.check == "data"
            yield ConstraintError(constraint.id, f"{constraint.text}; {offence}")
    if sound and not known_sound:
        if len(_sound_signatures) >= _MOST_SIGNATURES:
            _sound_signatures.clear()
        _sound_signatures.add(signature)


def _violations(op: Operator, inputs: Inputs, attrs: Attrs | None) -> Iterator[ConstraintError]:
    names = op.constraints[0]
    ranks = inputs if isinstance(inputs, Sequence) else [inputs]
    try:
        calls = [call_with_arrays(op, rank, attrs) for rank in ranks]
    except ConstraintError as refusal:
        yield refusal
        return
    valid = True
    for rank, call in enumerate(calls):
        for error in broken_constraints(call):
            valid = False
            yield (
                error
                if len(calls) == 1
                else ConstraintError(error.constraint, f"{error.detail} (rank {rank})")
            )
    if valid and not isinstance(inputs, Mapping):
        groups = [each for each in op.constraints if each.check == "ranks"]
        if not groups and len(calls) != 1:
            yield ConstraintError(names.id, f"{op.name} runs on one rank; got the inputs of {len(calls)}")
        for group in groups:
            check = _misplacement if group.of else _disagreement
            if offence := check(calls, group, world_size(op.name, attrs)):
                yield ConstraintError(group.id, f"{group.text}; {offence}")
                return


def _offence(call: Call, constraint: Constraint) -> str | None:
    """The values that break the constraint, in words, or None."""
    match constraint.check:
        case "names":
            return _wrong_names(call)
        case "attribute":
            name = constraint.of
            if name not in call.attrs:
                return f"{name} is missing"
            return f"got {name} = {reprlib.repr(call.attrs[name])}" if call.value(name) is None else None
        case "dtype":
            return _wrong_dtype(call, constraint.of)
        case "shape":
            return _wrong_shape(call, constraint.of)
        case "static" | "data" if constraint.expression:
            value = call.evaluate(constraint.expression)
            return None if value is None or value else f"got {_values(call, constraint.expression.tree)}"
    return None


def _wrong_names(call: Call) -> str | None:
    op = call.op
    faults = [f"{name!r} is not an input" for name in call.given if name not in op.inputs]
    faults += [f"{name!r} is not an attribute" for name in call.attrs if name not in op.attributes]
    for name, tensor in op.inputs.items():
        if name in call.given and name not in call.inputs:
            faults.append(f"{name} is a {type(call.given[name]).__name__}, not a NumPy array")
        elif name not in call.given and not tensor.optional:
            faults.append(f"{name} is missing")
    return ", ".join(faults)


def _wrong_dtype(call: Call, type_name: str) -> str | None:
    tensors = [
        each for each in call.op.inputs.values() if each.type == type_name and each.name in call.inputs
    ]
    found = {each.name: dtype for each in tensors if (dtype := call.inputs[each.name].dtype)}
    if len(set(found.values())) <= 1 and all(call.dtype(name) for name in found):
        return None
    call.unreadable.update(found)
    return "got " + ", ".join(f"{name} {dtype}" for name, dtype in found.items())


def _wrong_shape(call: Call, name: str) -> str | None:
    found = call.inputs[name].shape if name in call.inputs else None
    expected = None if found is None else call.shape(call.op.inputs[name])
    if found is None or expected is None:
        return None
    if fits(found, expected):
        return None
    call.unreadable.add(name)
    return f"expected {format_shape(expected)}, got {format_shape(found)}"


def fits(found: Sequence[Dim], expected: Sequence[Dim]) -> bool:
    """Whether two shapes can be the same."""
    return len(found) == len(expected) and all(map(_dim_fits, found, expected))


def _dim_fits(found: Dim, expected: Dim) -> bool:
    if not isinstance(found, int):
        return True
    return found == expected if isinstance(expected, int) else found >= 0


def format_shape(shape: Sequence[Dim]) -> str:
    return f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


def _values(call: Call, tree: ast.expr) -> str:
    """Each name that the expression reads, with its value; for a tensor, at the first offending element."""
    shown: dict[str, object] = {}

    def visit(node: ast.AST, element: tuple[int, ...] | None) -> None:
        if isinstance(node, ast.Call) and function_name(node) in ("dtype", "rank", "sum", "present"):
            shown[ast.unparse(node)] = evaluate(node, call)
        elif isinstance(node, ast.Call) and function_name(node) == "all":
            elements = np.asarray(evaluate(node.args[0], call), bool)
            visit(node.args[0], tuple(map(int, np.unravel_index(np.argmin(elements), elements.shape))))
        elif isinstance(node, ast.Name) and element and (data := call.data(node.id)) is not None:
            shown[f"{node.id}{list(element)}"] = data[element].item()
        elif isinstance(node, ast.Name):
            shown[node.id] = call.value(node.id)
        else:
            for child in ast.iter_child_nodes(node):
                visit(child, element)

    visit(tree, None)
    return ", ".join(f"{name} = {reprlib.repr(value)}" for name, value in shown.items() if value is not None)


def _disagreement(calls: list[Call], group: Constraint, count: int) -> str | None:
    if len(calls) != count:
        return f"expected a list with the inputs of {count} ranks, got {len(calls)}"

    def facts(call: Call) -> dict[str, object]:
        shared: dict[str, object] = {name: call.value(name) for name in call.op.sizes}
        shared |= {name: call.dtype(name) or "absent" for name in call.op.inputs}
        return {name: fact for name, fact in shared.items() if name not in group.may_differ}

    first = facts(calls[0])
    for rank, call in enumerate(calls):
        for name, fact in facts(call).items():
            if fact != first[name]:
                return f"{name} is {first[name]} on rank 0 and {fact} on rank {rank}"
    return None


def _misplacement(calls: list[Call], group: Constraint, count: int) -> str | None:
    holder = holders(int(calls[0].value("E") or 0), count, calls[0].data(group.of))
    shares = np.bincount(holder, minlength=count)
    for rank, call in enumerate(calls):
        own = call.data(group.of)
        if own is not None and (own != holder).any():
            at = np.argmax(own != holder)
            return f"{group.of}[{at}] is {holder[at]} on rank 0 and {own[at]} on rank {rank}"
    for rank, call in enumerate(calls):
        if call.value("L") != shares[rank]:
            return f"rank {rank} is given {shares[rank]} experts, and has L = {call.value('L')}"
    return None

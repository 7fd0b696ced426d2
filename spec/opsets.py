"""Saying a call in the terms of an earlier opset."""

from collections.abc import Mapping
from typing import Any

from .call import call_with_arrays
from .constraints import broken_constraints
from .registry import operator, versions
from .schema import Operator
from .tensors import Attrs


def lowest_opset(op: str, inputs: Mapping[str, Any], attrs: Attrs | None) -> int:
    """The first opset that can express the call. An input may be an array or a ``TensorInfo``.

    For an invalid call, it is the first in which the call breaks nothing more than it does in the latest.
    """
    *older, newest = versions(op)

    def broken(version: Operator) -> set[str]:
        call = call_with_arrays(version, inputs, attrs_in(version.since_version, op, attrs or {}))
        return {error.constraint for error in broken_constraints(call)}

    return next((each for each in older if broken(each) <= broken(newest)), newest).since_version


def attrs_in(opset: int, op: str, attrs: Attrs) -> dict[str, Any]:
    """Without the attributes that later opsets added, as long as these keep their defaults."""
    newest, known = operator(op), operator(op, opset).attributes
    stored, defaults = newest.with_defaults(attrs), newest.with_defaults({})

    def keeps_default(name: str) -> bool:
        # 0.0 equals 0, but is not a valid integer attribute.
        is_mistyped = newest.attributes[name].type == "integer" and isinstance(stored[name], float)
        return stored[name] == defaults[name] and not is_mistyped

    return {
        name: value
        for name, value in attrs.items()
        if name in known or name not in defaults or not keeps_default(name)
    }

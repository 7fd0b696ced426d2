"""An operator's name and signature in torch, derived from its schema."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from moespec.spec.registry import versions
from moespec.spec.schema import Operator

_WORDS = re.compile(r"MatMul|MoE|[A-Z][a-z]*")
_TYPES = {"integer": "int", "number": "float", "string": "str"}


def torch_name(op: Operator) -> str:
    return "_".join(_WORDS.findall(op.name)).lower()


@cache
def argument_names(op: Operator) -> tuple[str, ...]:
    """The inputs and then the attributes, version by version, so that a later opset moves no argument."""
    return tuple(
        dict.fromkeys(name for each in versions(op.name) for name in (*each.inputs, *each.attributes))
    )


def torch_schema(op: Operator) -> str:
    parameters: list[str] = []
    for name in argument_names(op):
        if name in op.inputs:
            parameters.append(f"Tensor? {name}=None" if op.inputs[name].optional else f"Tensor {name}")
            continue
        attribute = op.attributes[name]
        kind = _TYPES[attribute.type]
        if not attribute.required:
            parameters.append(f"{kind} {name}={json.dumps(attribute.default)}")
        elif "=" in parameters[-1]:
            # torch wants a default after a default. Leaving it at None breaks the attribute's constraint.
            parameters.append(f"{kind}? {name}=None")
        else:
            parameters.append(f"{kind} {name}")
    return f"({', '.join(parameters)}) -> ({', '.join('Tensor' for _ in op.outputs)})"


def bind(
    op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A call's inputs and attributes by name, without absent inputs and with default attributes."""
    given = dict(zip(argument_names(op), args, strict=False)) | dict(kwargs)
    inputs = {name: given[name] for name in op.inputs if given.get(name) is not None}
    attrs = {name: given[name] for name in op.attributes if given.get(name) is not None}
    return inputs, op.with_defaults(attrs)

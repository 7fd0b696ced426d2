"""An operator's name and signature in torch, derived from its schema."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..spec.registry import Operator

_WORDS = re.compile(r"MatMul|MoE|[A-Z][a-z]*")
_TYPES = {"integer": "int", "number": "float", "string": "str"}


def torch_name(op: Operator) -> str:
    return "_".join(_WORDS.findall(op.name)).lower()


def torch_schema(op: Operator) -> str:
    """The inputs and then the attributes, in the specification's order."""
    parameters = [
        f"Tensor? {name}=None" if tensor.optional else f"Tensor {name}" for name, tensor in op.inputs.items()
    ]
    for name, attribute in op.attributes.items():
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
    given = dict(zip([*op.inputs, *op.attributes], args, strict=False)) | dict(kwargs)
    inputs = {name: given[name] for name in op.inputs if given.get(name) is not None}
    attrs = {name: given[name] for name in op.attributes if given.get(name) is not None}
    return inputs, op.with_defaults(attrs)

"""The operators in plain torch, which run on any device."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from moespec.spec.call import TensorInfo
from moespec.spec.constraints import validate
from moespec.spec.implementations import Implementations
from moespec.spec.registry import operator
from moespec.spec.schema import Operator
from moespec.spec.tensors import Attrs

if TYPE_CHECKING:
    from moespec.kernels.exchange import Groups
    from moespec.kernels.tensors import TorchTensors

OPSET = 2
OPERATORS = Implementations(__name__)


def run(op: str, tensors: TorchTensors, attrs: Attrs, groups: Groups | None = None) -> TorchTensors:
    """Compute a call, which may be one of an earlier opset. On one rank, an invalid one is refused."""
    schema = operator(op)
    if schema.is_distributed:
        # A rank that refused by itself would leave the others waiting.
        return dict(OPERATORS[op](tensors, schema.with_defaults(attrs), groups or {}))
    _validate(schema, tensors, attrs)
    return dict(OPERATORS[op](tensors, schema.with_defaults(attrs)))


def _validate(op: Operator, tensors: TorchTensors, attrs: Attrs) -> None:
    """Only the inputs whose values a constraint reads are brought to the host."""
    from moespec.kernels.tensors import dtype_name, to_numpy

    rules = " ".join(str(each.expression) for each in op.constraints if each.check == "data")
    read = set(re.findall(r"\w+", rules))
    known = {
        name: TensorInfo(dtype_name(tensor), tuple(tensor.shape), to_numpy(tensor) if name in read else None)
        for name, tensor in tensors.items()
    }
    validate(op.name, known, attrs)

"""The operators in plain torch, which run on any device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from moespec.spec.implementations import Implementations
from moespec.spec.registry import operator
from moespec.spec.tensors import Attrs

if TYPE_CHECKING:
    from moespec.kernels.collectives import Groups
    from moespec.kernels.tensors import TorchTensors

OPSET = 2
OPERATORS = Implementations(__name__)


def run(op: str, tensors: TorchTensors, attrs: Attrs, groups: Groups | None = None) -> TorchTensors:
    """Compute a call, which may be one of an earlier opset. Operators of one rank refuse an invalid one."""
    from moespec.kernels.validation import validate_call

    schema = operator(op)
    if schema.is_distributed:
        # A rank that refused by itself would leave the others waiting.
        return dict(OPERATORS[op](tensors, schema.with_defaults(attrs), groups or {}))
    validate_call(schema, tensors, attrs)
    return dict(OPERATORS[op](tensors, schema.with_defaults(attrs)))

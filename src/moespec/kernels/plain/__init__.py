"""The operators in plain torch, which run on any device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from moespec.spec.implementations import Implementations
from moespec.spec.registry import operator
from moespec.spec.tensors import Attrs

if TYPE_CHECKING:
    from moespec.kernels.exchange import Groups
    from moespec.kernels.tensors import TorchTensors

OPSET = 1
OPERATORS = Implementations(__name__)


def run(op: str, tensors: TorchTensors, attrs: Attrs, groups: Groups | None = None) -> TorchTensors:
    """Compute a valid call."""
    return dict(OPERATORS[op](tensors, attrs, *[groups or {}] * operator(op).is_distributed))

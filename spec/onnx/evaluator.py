"""The NumPy reference as operators of ONNX's ``ReferenceEvaluator``."""

from functools import cache
from typing import Any

from onnx.reference.op_run import OpRun

from moespec.spec.reference import reference
from moespec.spec.registry import operator, operators
from moespec.spec.schema import Operator
from moespec.spec.tensors import Array
from .model import input_names


def reference_ops() -> list[type[OpRun]]:
    """For ``ReferenceEvaluator(model, new_ops=...)``. It runs one rank, so it refuses nodes of several."""
    return [_operator_class(op) for op in operators()]


class _ReferenceOp(OpRun):
    # The reference fills in defaults itself. Without this, onnx would look for a schema by name alone.
    op_schema = None

    def _run(self, *inputs: Array | None, **attrs: Any) -> tuple[Array, ...]:
        op = operator(self.op_type)
        names = input_names(op, len(inputs))
        return tuple(reference(op.name, dict(zip(names, inputs, strict=True)), attrs).values())


@cache
def _operator_class(op: Operator) -> type[OpRun]:
    return type(op.name, (_ReferenceOp,), {"op_domain": op.domain})

"""The operators' bodies in standard ONNX.

A body depends on a node's attributes and on which optional inputs it has, and on no dtype or shape: it
computes in float32 and casts back with CastLike. It uses only operators whose meaning has not changed
since ``OLDEST_OPSET``, so the same nodes serve a model of any later opset.
"""

from collections.abc import Mapping

from onnx import NodeProto, helper

from moespec.spec.constraints import world_size
from moespec.spec.implementations import Implementations
from moespec.spec.registry import operator
from moespec.spec.tensors import Attrs
from .builder import Builder, Value

OLDEST_OPSET = 16
BODIES = Implementations(__name__)


def has_body(op: str, attrs: Attrs) -> bool:
    """Standard ONNX has no collectives, so a call on several ranks has none."""
    return op in BODIES and world_size(op, attrs) == 1


def body(
    op: str, attrs: Attrs, inputs: Mapping[str, str], outputs: list[str], prefix: str
) -> list[NodeProto]:
    """The nodes that compute ``outputs`` ("" for an unwanted one) from the graph values in ``inputs``."""
    g = Builder(prefix)
    values = {formal: Value(g, actual) for formal, actual in inputs.items()}
    results = BODIES[op](g, operator(op).with_defaults(attrs), **values)
    named = zip(results, outputs, strict=False)
    return g.nodes + [helper.make_node("Identity", [result.name], [name]) for result, name in named if name]

"""The operators' bodies in standard ONNX.

A body depends on a node's attributes and on which optional inputs it has, on no shape, and on no dtype but
for `dtype_facts`: it computes in float32 and casts back with CastLike. It uses only operators whose meaning
has not changed since ``OLDEST_OPSET``, so the same nodes serve a model of any later opset. The one exception
is `layers.fusable_product`.
"""

from collections.abc import Callable, Collection, Mapping

from onnx import NodeProto, helper

from moespec.spec.constraints import world_size
from moespec.spec.implementations import Implementations
from moespec.spec.registry import operator
from moespec.spec.tensors import Attrs
from .builder import Builder, Value
from .guards import guarded

OLDEST_OPSET = 16
BODIES = Implementations(__name__)


def has_body(op: str, attrs: Attrs) -> bool:
    """Standard ONNX has no collectives, so a call on several ranks has none."""
    return op in BODIES and world_size(op, attrs) == 1


def dtype_facts(op: str, attrs: Attrs, inputs: Collection[str], dtype: Callable[[str], str]) -> Attrs:
    """What a body must be told beside the attributes. ``dtype`` is asked only where nothing else tells."""
    if op != "QuantizedRaggedMatMul":
        return {}
    if attrs["activation_scheme"] != "fp8_static":
        return {"rows_are_codes": "row_scales" in inputs}
    return {"rows_are_codes": attrs["out_type"] != "bfloat16" or dtype("rows") == "uint8"}


def body(
    op: str, attrs: Attrs, inputs: Mapping[str, str], outputs: list[str], prefix: str, opset: int
) -> list[NodeProto]:
    """The nodes that compute ``outputs`` ("" for an unwanted one) from the graph values in ``inputs``.

    ``attrs`` includes the `dtype_facts`, and ``opset`` is the standard domain's.
    """
    g = Builder(prefix, opset)
    values = {formal: Value(g, actual) for formal, actual in inputs.items()}
    attrs = operator(op).with_defaults(attrs)
    results = BODIES[op](g, attrs, **guarded(g, operator(op), attrs, values))
    named = zip(results, outputs, strict=False)
    return g.nodes + [helper.make_node("Identity", [result.name], [name]) for result, name in named if name]

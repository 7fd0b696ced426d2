"""The operators' bodies in standard ONNX.

A body depends on a node's attributes and on which optional inputs it has, and on no dtype or shape: it
computes in float32 and casts back with CastLike. It uses only operators whose meaning has not changed
since ``OLDEST_OPSET``, so the same nodes serve a model of any later opset.
"""

from collections.abc import Callable, Mapping

from onnx import NodeProto, helper

from ...tensors import Attrs
from .builder import Builder, Value
from .experts import expert_choice_moe, experts, quantized_experts, ragged_mat_mul
from .ffn_combine import dispatch_ffn_combine
from .movement import combine, dispatch, gate_dispatch_partial
from .routing import random_routing, top_k_router

OLDEST_OPSET = 16

BODIES: Mapping[str, Callable[..., list[Value]]] = {
    "TopKRouter": top_k_router,
    "RandomRouting": random_routing,
    "GateDispatchPartial": gate_dispatch_partial,
    "Dispatch": dispatch,
    "RaggedMatMul": ragged_mat_mul,
    "Combine": combine,
    "Experts": experts,
    "QuantizedExperts": quantized_experts,
    "ExpertChoiceMoE": expert_choice_moe,
    "DispatchFFNCombine": dispatch_ffn_combine,
}


def has_body(op: str, attrs: Attrs) -> bool:
    """Standard ONNX has no collectives, so a call on several ranks has none."""
    return op in BODIES and attrs.get("world_size", 1) == 1


def body(
    op: str, attrs: Attrs, inputs: Mapping[str, str], outputs: list[str], prefix: str
) -> list[NodeProto]:
    """The nodes that compute ``outputs`` ("" for an unwanted one) from the graph values in ``inputs``."""
    g = Builder(prefix)
    results = BODIES[op](g, attrs, **{formal: Value(g, actual) for formal, actual in inputs.items()})
    named = zip(results, outputs, strict=False)
    return g.nodes + [helper.make_node("Identity", [result.name], [name]) for result, name in named if name]

"""Giving an export's recurrent layers to our own kernel, that of custom_ops_cpp/internal/recurrence.h.

The file keeps onnxruntime's LinearAttention and the standard Scan, which run without our library.
"""

from onnx import ModelProto, NodeProto

from moespec.spec.onnx.model import node_attrs
from .rewriting import Rewriter

# The exporter gives this name to the body of a Scan that is a Mamba 1 layer.
SELECTIVE_STEP = "moespec_selective_step"


def with_own_recurrence(model: ModelProto) -> ModelProto:
    """Changes `model`, and returns it."""
    edit = Rewriter(model)
    for node in edit.graph.node:
        if _is_exported_linear_attention(node):
            edit.replace(node, edit.internal("GatedRecurrence", node.input, node.output))
        elif rates := _selective_rates(node):
            edit.replace(node, edit.internal("SelectiveScan", [*node.input, rates], node.output[::-1]))
    edit.finish()
    return model


def _is_exported_linear_attention(node: NodeProto) -> bool:
    if (node.domain, node.op_type) != ("com.microsoft", "LinearAttention"):
        return False
    attrs = node_attrs(node)
    inputs = {"gated": 5, "gated_delta": 6}.get(attrs.get("update_rule", ""))
    has_one_query = attrs.get("q_num_heads", 0) <= attrs.get("kv_num_heads", 0)  # for each state
    return len(node.input) == inputs and all(node.input) and has_one_query and attrs.get("scale") == 1


def _selective_rates(node: NodeProto) -> str | None:
    """The one value that the body of Mamba 1's Scan reads from the graph around it."""
    for attribute in node.attribute:
        if node.op_type == "Scan" and attribute.g.name == SELECTIVE_STEP:
            return attribute.g.node[0].input[0]
    return None

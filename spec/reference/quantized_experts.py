"""QuantizedExperts: spec/operators/QuantizedExperts.md."""

from typing import Any

from moespec.spec.activation_schemes import SCHEMES, calibrated_scale
from moespec.spec.tensors import Array, Tensors
from moespec.spec.weight_formats import QuantizedMatrices
from .experts import expert_layer


def quantized_experts(**call: Any) -> Tensors:
    """`activation_bits` is a permission, which the golden does not use."""
    scheme = SCHEMES.get(call["activation_scheme"])

    def matrix(layer: int, expert: int) -> Array:
        return QuantizedMatrices.of(call, call, layer).weights(expert)

    def operand(layer: int, expert: int, rows: Array) -> Array:
        return scheme.coarsened(rows, calibrated_scale(call.get(f"a{layer}"), expert)) if scheme else rows

    return {"out": expert_layer(matrix, operand, call["x"].dtype, **call)}

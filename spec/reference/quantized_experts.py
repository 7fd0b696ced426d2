"""QuantizedExperts: spec/operators/QuantizedExperts.md."""

from typing import Any

from moespec.spec.activation_schemes import SCHEMES, calibrated_scale
from moespec.spec.tensors import Array, Tensors
from moespec.spec.weight_formats import QuantizedMatrices
from .experts import add_experts
from .unspecified import TokenSums


def quantized_experts(**call: Any) -> Tensors:
    sums = TokenSums(len(call["x"]), call["x"].shape[1], call["x"].dtype)
    add_quantized_experts(sums, **call)
    return {"out": sums.result()}


def add_quantized_experts(sums: TokenSums, **call: Any) -> None:
    """`activation_bits` is a permission, which the golden does not use."""
    scheme = SCHEMES.get(call["activation_scheme"])

    def matrix(layer: int, expert: int) -> Array:
        return QuantizedMatrices.of(call, call, layer).weights(expert)

    def operand(layer: int, expert: int, rows: Array) -> Array:
        return scheme.coarsened(rows, calibrated_scale(call.get(f"a{layer}"), expert)) if scheme else rows

    add_experts(sums, matrix, operand, sums.dtype, **call)

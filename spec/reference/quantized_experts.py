"""QuantizedExperts: spec/operators/QuantizedExperts.md."""

from typing import Any

from moespec.spec.registry import operator
from moespec.spec.tensors import Array, Tensors
from moespec.spec.weight_formats import weight_format
from .experts import expert_layer


def quantized_experts(
    x: Array,
    ids: Array,
    weights: Array,
    w1: Array,
    s1: Array,
    w2: Array,
    s2: Array,
    b1: Array | None = None,
    b2: Array | None = None,
    **attrs: Any,
) -> Tensors:
    """`activation_bits` is a permission, which the golden does not use."""
    form = weight_format(attrs)

    def matrices(expert: int) -> tuple[Array, Array]:
        return form.dequantize(w1[expert], s1[expert]), form.dequantize(w2[expert], s2[expert])

    shared = {name: attrs[name] for name in operator("Experts").attributes}
    return {"out": expert_layer(x, ids, weights, matrices, len(w1), x.dtype, b1, b2, **shared)}

"""QuantizedExperts: spec/operators/QuantizedExperts.md."""

from typing import Any

import numpy as np

from ..tensors import Array, Tensors
from .experts import expert_layer


def run(
    x: Array,
    ids: Array,
    weights: Array,
    w1: Array,
    s1: Array,
    w2: Array,
    s2: Array,
    b1: Array | None = None,
    b2: Array | None = None,
    *,
    bits: int,
    block_size: int,  # The scales' shape says the same.
    activation_bits: int,  # A permission, which the golden does not use.
    **attrs: Any,
) -> Tensors:
    def matrices(expert: int) -> tuple[Array, Array]:
        return dequantize(w1[expert], s1[expert], bits), dequantize(w2[expert], s2[expert], bits)

    return {"out": expert_layer(x, ids, weights, matrices, len(w1), x.dtype, b1, b2, **attrs)}


def dequantize(packed: Array, scales: Array, bits: int) -> Array:
    """The float64 weights that the bytes and scales along the last axis stand for."""
    codes = packed if bits == 8 else np.stack([packed & 15, packed >> 4], axis=-1)
    blocks = codes.reshape(*scales.shape, -1).astype(np.float64) - 2 ** (bits - 1)
    return np.asarray(blocks * scales[..., np.newaxis]).reshape(*scales.shape[:-1], -1)

"""Experts: spec/operators/Experts.md."""

from collections.abc import Callable
from typing import Any

import numpy as np

from moespec.spec.tensors import Array, Tensors
from .functions import activate
from .unspecified import TokenSums, overflows


def experts(
    x: Array,
    ids: Array,
    weights: Array,
    w1: Array,
    w2: Array,
    b1: Array | None = None,
    b2: Array | None = None,
    **attrs: Any,
) -> Tensors:
    def matrices(expert: int) -> tuple[Array, Array]:
        return w1[expert].astype(np.float64), w2[expert].astype(np.float64)

    return {"out": expert_layer(x, ids, weights, matrices, len(w1), w1.dtype, b1, b2, **attrs)}


def expert_layer(
    x: Array,
    ids: Array,
    weights: Array,
    matrices: Callable[[int], tuple[Array, Array]],
    local_experts: int,
    weight_type: np.dtype[Any],
    b1: Array | None,
    b2: Array | None,
    *,
    weight_on_input: int,
    expert_start: int,
    num_experts: int,  # Only bounds the ids.
    **gate_attrs: Any,
) -> Array:
    """The layer, for any way of storing weights: ``matrices`` gives one local expert's w1 and w2."""
    sums = TokenSums(len(x), x.shape[1], x.dtype)
    local_ids = np.where(ids < 0, -1, ids - expert_start)
    for expert in np.unique(local_ids[(local_ids >= 0) & (local_ids < local_experts)]):
        w1, w2 = matrices(expert)
        token, slot = np.nonzero(local_ids == expert)
        weight = weights[token, slot, np.newaxis].astype(np.float64)
        row = x[token].astype(np.float64)

        given = weight * row if weight_on_input else row
        product1 = given @ w1.T
        z = product1 if b1 is None else product1 + b1[expert].astype(np.float64)
        activated, h = apply_gate(z, **gate_attrs)
        product2 = h @ w2.T
        y = product2 if b2 is None else product2 + b2[expert].astype(np.float64)
        term = y if weight_on_input else weight * y

        unspecified = overflows(weight_type, row, given, product1, z, activated, h, product2, y, term)
        unspecified |= overflows(x.dtype, weight)
        # A token may name this expert in several slots.
        for each in np.unique(slot):
            sums.add(token[slot == each], term[slot == each], unspecified[slot == each])
    return sums.result()


def apply_gate(
    z: Array,
    *,
    activation: str,
    gating: str,
    alpha: float,
    up_offset: float,
    limit: float,
    limit_after_activation: int,
) -> tuple[Array, Array]:
    """The activation's own result, and h."""
    if gating == "none":
        h = activate(activation, z, alpha)
        return h, h
    gate, up = np.split(z, 2, axis=-1) if gating == "concat" else (z[..., 0::2], z[..., 1::2])
    bound = limit or np.inf
    if limit_after_activation:
        activated = activate(activation, gate, alpha)
        factor = np.minimum(activated, bound)
    else:
        factor = activated = activate(activation, np.minimum(gate, bound), alpha)
    return activated, factor * (np.clip(up, -bound, bound) + up_offset)

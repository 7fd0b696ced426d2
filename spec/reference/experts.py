"""Experts: spec/operators/Experts.md."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from moespec.spec.tensors import Array, Tensors
from .functions import activate, sigmoid, soft_cap
from .unspecified import TokenSums, overflows


def experts(**call: Any) -> Tensors:
    sums = TokenSums(len(call["x"]), call["x"].shape[1], call["x"].dtype)
    add_float_experts(sums, **call)
    return {"out": sums.result()}


def add_float_experts(sums: TokenSums, **call: Any) -> None:
    def matrix(layer: int, expert: int) -> Array:
        return np.asarray(call[f"w{layer}"][expert], np.float64)

    add_experts(sums, matrix, lambda layer, expert, rows: rows, call["w1"].dtype, **call)


def add_experts(
    sums: TokenSums,
    matrix: Callable[[int, int], Array],
    operand: Callable[[int, int, Array], Array],
    stored_type: npt.DTypeLike,
    *,
    x: Array,
    ids: Array,
    weights: Array,
    w1: Array,
    b1: Array | None = None,
    b2: Array | None = None,
    expert_map: Array | None = None,
    gamma: Array | None = None,
    weight_on_input: int,
    expert_start: int,
    norm_epsilon: float,
    **attrs: Any,
) -> None:
    """Add the local slots' terms, for any way of storing weights and of quantising activations.

    For the first or second product of a local expert, ``matrix`` gives the weights, and ``operand`` what
    the rows have become when they meet them.
    """
    local_ids = np.where(ids < 0, -1, ids - expert_start if expert_map is None else expert_map[ids])
    for expert in np.unique(local_ids[(local_ids >= 0) & (local_ids < len(w1))]):
        token, slot = np.nonzero(local_ids == expert)
        weight = weights[token, slot, np.newaxis].astype(np.float64)
        row = x[token].astype(np.float64)

        given = weight * row if weight_on_input else row
        product1 = operand(1, expert, given) @ matrix(1, expert).T
        z = product1 if b1 is None else product1 + b1[expert].astype(np.float64)
        activated, h = apply_gate(z, **attrs)
        product2 = operand(2, expert, h) @ matrix(2, expert).T
        y = product2 if b2 is None else product2 + b2[expert].astype(np.float64)
        normed = (
            y
            if gamma is None
            else y / np.sqrt(np.mean(y * y, 1, keepdims=True) + norm_epsilon) * gamma[expert]
        )
        term = normed if weight_on_input else weight * normed

        unspecified = overflows(stored_type, row, given, product1, z, activated, h, product2, y, normed, term)
        unspecified |= overflows(sums.dtype, weight)
        if gamma is not None:
            unspecified |= overflows("float32", np.sum(y * y, 1, keepdims=True))
        # A token may name this expert in several slots.
        for each in np.unique(slot):
            sums.add(token[slot == each], term[slot == each], unspecified[slot == each])


def apply_gate(
    z: Array,
    *,
    activation: str,
    gating: str,
    alpha: float,
    up_offset: float,
    limit: float,
    limit_after_activation: int,
    gate_softcap: float,
    up_softcap: float,
    **others: Any,
) -> tuple[Array, Array]:
    """The activation's own result, and h."""
    if gating == "none":
        h = activate(activation, z, alpha)
        return h, h
    gate, up = np.split(z, 2, axis=-1) if gating == "concat" else (z[..., 0::2], z[..., 1::2])
    bound = limit or np.inf
    if gate_softcap:
        factor = activated = soft_cap(gate, gate_softcap) * sigmoid(alpha * gate)
    elif limit_after_activation:
        activated = activate(activation, gate, alpha)
        factor = np.minimum(activated, bound)
    else:
        factor = activated = activate(activation, np.minimum(gate, bound), alpha)
    up = soft_cap(up, up_softcap) if up_softcap else np.clip(up, -bound, bound)
    return activated, factor * (up + up_offset)

"""ExpertChoiceMoE: spec/operators/ExpertChoiceMoE.md."""

import numpy as np

from moespec.spec.tensors import Array, Tensors
from .functions import activate, softmax
from .unspecified import TokenSums, overflows


def expert_choice_moe(
    x: Array,
    gate: Array,
    bmm0: Array,
    bias0: Array,
    bmm1: Array,
    bias1: Array,
    *,
    act_type: str,
    capacity: int,
) -> Tensors:
    if x.size == 0:
        return {"out": x.copy()}
    batch, length, width = x.shape
    picks = length // 16 if capacity == -1 else capacity
    rows = x.astype(np.float64).reshape(-1, width)
    logits = gate.astype(np.float64)
    probability = softmax(logits)

    sums = TokenSums(len(rows), width, x.dtype)
    sums.add(np.arange(len(rows)), rows, overflows(x.dtype, logits).reshape(-1))
    for expert in range(gate.shape[2]):
        picked = np.argsort(-probability[..., expert], axis=1, kind="stable")[:, :picks]
        tokens = (picked + length * np.arange(batch)[:, np.newaxis]).reshape(-1)
        weight = probability[..., expert].reshape(-1, 1)[tokens]

        product0 = rows[tokens] @ bmm0[expert].astype(np.float64)
        z = product0 + bias0[expert].astype(np.float64)
        product1 = activate(act_type, z) @ bmm1[expert].astype(np.float64)
        y = product1 + bias1[expert].astype(np.float64)
        sums.add(tokens, weight * y, overflows(x.dtype, product0, z, product1, y))

    # Tokens compete within a sequence, so one bad token spoils all of it.
    out = sums.result().reshape(x.shape)
    out[sums.spoiled().reshape(batch, length).any(axis=1)] = 0
    return {"out": out}

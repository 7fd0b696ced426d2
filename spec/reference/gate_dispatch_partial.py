"""GateDispatchPartial: spec/operators/GateDispatchPartial.md."""

import numpy as np

from moespec.spec.tensors import Array, Tensors


def gate_dispatch_partial(
    x: Array,
    combine_weights: Array,
    expert_id: Array,
    *,
    k: int,
    capacity: int,
    num_experts: int,
    use_pad: int,
    expert_start_index: int,
    expert_end_index: int,
    reverse_token_drop: int,
) -> Tensors:
    tokens, width = x.shape
    named = np.bincount(expert_id[expert_id >= 0], minlength=num_experts).astype(np.int64)
    local = np.zeros(num_experts, bool)
    local[expert_start_index:expert_end_index] = True
    kept = np.where(local, np.minimum(named, capacity), 0)

    rows_of_expert = np.where(local, capacity, 0) if use_pad else kept
    first_row = np.cumsum(rows_of_expert) - rows_of_expert

    y = np.zeros((rows_of_expert.sum(), width), x.dtype)
    weights_out = np.zeros((tokens, k), np.float32)
    scatter_index = np.zeros((k, tokens), np.int32)
    scatter_index_rev = np.full(len(y), tokens, np.int32)
    for expert in np.flatnonzero(kept):
        # The queue runs slot by slot, but the survivors are laid out token by token.
        slot, token = np.nonzero(expert_id.T == expert)
        queue = token * k + slot
        survivors = queue[-kept[expert] :] if reverse_token_drop else queue[: kept[expert]]
        token, slot = np.divmod(np.sort(survivors), k)

        row = first_row[expert] + np.arange(kept[expert])
        y[row] = x[token]
        weights_out[token, slot] = combine_weights[token, slot]
        scatter_index[slot, token] = row
        scatter_index_rev[row] = token

    return {
        "y": y,
        "combine_weights_out": weights_out,
        "scatter_index": scatter_index,
        "scatter_index_rev": scatter_index_rev,
        "expert_offset": named,
        "expert_nums_local": np.where(local, named, 0) if use_pad else kept,
    }

"""AlltoAllAllGatherBatchMatMul: spec/operators/AlltoAllAllGatherBatchMatMul.md."""

from itertools import product

import numpy as np

from moespec.spec.tensors import Tensors
from .functions import activate
from .unspecified import finish, overflows

# By act_type: the function, and silu's alpha.
ACTIVATIONS = (("identity", 1.0), ("gelu_tanh", 1.0), ("silu", 1.0), ("relu", 1.0), ("silu", 1.702))


def allto_all_all_gather_batch_mat_mul(
    ranks: list[Tensors],
    *,
    group_ep: str,  # The names only find the communicators.
    group_tp: str,
    ep_world_size: int,
    tp_world_size: int,
    x_shard_type: int,
    act_type: int,
    transpose_weight: int,
    output_y2_flag: int,
    output_y3_flag: int,
) -> list[Tensors]:
    ep, tp, dtype = ep_world_size, tp_world_size, ranks[0]["x"].dtype
    # Each source's whole [E, C, H], from its tensor-parallel shards; then the sources end to end.
    shards = [[ranks[s * tp + u]["x"] for u in range(tp)] for s in range(ep)]
    sources = [np.concatenate(each, axis=2 if x_shard_type == 0 else 1) for each in shards]
    rows_of_rank = np.split(np.concatenate(sources, axis=1), ep)

    outputs = []
    for e, t in product(range(ep), range(tp)):
        rank, y2 = ranks[e * tp + t], rows_of_rank[e]
        weight = rank["weight"].swapaxes(1, 2) if transpose_weight else rank["weight"]
        unbiased = y2.astype(np.float64) @ weight.astype(np.float64)
        y3 = unbiased + (rank["bias"].astype(np.float64).reshape(len(y2), 1, -1) if "bias" in rank else 0)
        function, alpha = ACTIVATIONS[act_type]
        unspecified = overflows(dtype, unbiased, y3)

        output = {"y1": finish(activate(function, y3, alpha), dtype, unspecified)}
        if output_y2_flag:
            output["y2"] = y2.copy()
        if output_y3_flag:
            output["y3"] = finish(y3, dtype, unspecified)
        outputs.append(output)
    return outputs

"""BatchMatMulReduceScatterAlltoAll: spec/operators/BatchMatMulReduceScatterAlltoAll.md."""

from itertools import product

import numpy as np

from moespec.spec.tensors import Array, Tensors
from .unspecified import finish, overflows


def batch_mat_mul_reduce_scatter_allto_all(
    ranks: list[Tensors],
    *,
    group_ep: str,  # The names only find the communicators.
    group_tp: str,
    ep_world_size: int,
    tp_world_size: int,
    y_shard_type: int,
    transpose_weight: int,
) -> list[Tensors]:
    ep, tp, dtype = ep_world_size, tp_world_size, ranks[0]["x"].dtype

    def partial(rank: Tensors) -> Array:
        weight = rank["weight"].swapaxes(1, 2) if transpose_weight else rank["weight"]
        return np.asarray(rank["x"].astype(np.float64) @ weight.astype(np.float64))

    def share(rows: Array, s: int, t: int) -> Array:
        """The part of an [L, R, H] result that goes to rank (s, t)."""
        of_source = np.split(rows, ep, axis=1)[s]
        return np.split(of_source, tp, axis=2 if y_shard_type == 0 else 1)[t]

    received: dict[tuple[int, int], list[Array]] = {place: [] for place in product(range(ep), range(tp))}
    for e in range(ep):
        partials = np.stack([partial(ranks[e * tp + u]) for u in range(tp)])
        total = partials.sum(axis=0)
        extremes = np.maximum(partials, 0).sum(axis=0), np.minimum(partials, 0).sum(axis=0)
        total[overflows(dtype, *extremes)] = np.nan
        for s, t in received:
            y, bias = share(total, s, t), ranks[e * tp + t].get("bias")
            if bias is not None:
                y = y + bias.astype(np.float64).reshape(len(y), 1, -1)
            received[s, t].append(finish(y, dtype))
    return [{"y": np.concatenate(parts)} for parts in received.values()]

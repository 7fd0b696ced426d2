"""Which rank holds which expert: spec/operators/ExpertParallelExperts.md."""

import numpy as np

from .tensors import Array


def holders(num_experts: int, world_size: int, placement: Array | None = None) -> Array:
    """The rank of each expert. Without a placement they are ranges, of which the first may be one longer."""
    if placement is not None:
        return placement
    ranks = np.arange(world_size, dtype=np.int32)
    return np.repeat(ranks, num_experts // world_size + (ranks < num_experts % world_size))


def local_indices(holder: Array, rank: int) -> Array:
    """The rank's `expert_map`, as Experts takes it. A rank stores its experts in the order of their ids."""
    return np.where(holder == rank, np.cumsum(holder == rank) - 1, -1).astype(np.int32)

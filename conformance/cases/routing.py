"""Patterns of expert ids and routing weights."""

import math

import numpy as np

from moespec.spec.tensors import Array
from .factors import levels
from .random import Random, Shape

ROUTINGS = levels(
    "routing",
    ("no_expert", "dropped", "repeated", "first", "last", "ends", "skewed", "sorted", "reversed", "runs"),
)
# One slot a token whose weight is hard to round, for the exact data of operators that know the pattern.
ROUNDING = {"weights": "near_ties", "k": 1, "T": range(50, 80)}
_RUNS = (0, 1, 8, 15, 16, 17, 31, 32, 33, 64, 65, 128)


def expert_ids(random: Random, pattern: str, shape: Shape, experts: int, local: range | None = None) -> Array:
    """Ids in [-1, experts). The patterns that favour some experts favour the ``local`` ones."""
    (T, k), local = shape, local or range(experts)
    match pattern if k else "no_expert":
        case "distinct":
            return _distinct(random, shape, experts, local)
        case "mixed":
            ids = np.where(random.chances(0.15, shape), -1, random.integers(0, experts - 1, shape))
            ids[:1, 0], ids[-1:, -1] = local[0], local[-1]
            return ids
        case "dropped":
            ids = np.where(random.chances(0.3, shape), -1, _distinct(random, shape, experts, local))
            ids[::3], ids[-1:] = -1, -1
            return ids
        case "no_expert":
            return np.full(shape, -1)
        case "repeated":
            return random.integers(0, experts - 1, (T, 1)).repeat(k, axis=1)
        case "first" | "last":
            return np.full(shape, local[0 if pattern == "first" else -1])
        case "ends":
            return random.choices((local[0], local[-1]), shape)
        case "skewed":
            return np.where(random.chances(0.8, shape), local[0], random.integers(0, experts - 1, shape))
        case "sorted" | "reversed":
            ids = np.sort(random.integers(-1, experts - 1, (T * k,)))
            return ids[:: 1 if pattern == "sorted" else -1].reshape(shape).copy()
        case "balanced":
            return (random.permutations((T * k,)) % experts).reshape(shape)
        case "runs":
            # Each expert's count is at the edge of a tile, for as long as the slots last.
            ids = np.repeat(local, np.resize(random.shuffled(_RUNS), len(local)))
            ids = np.concatenate([ids, np.full(T * k, -1)])[: T * k]
            return ids[random.permutations((T * k,))].reshape(shape)
    raise ValueError(f"unknown routing {pattern!r}")


def _distinct(random: Random, shape: Shape, experts: int, local: range) -> Array:
    """What a top-k gives. The first slot has the first local expert, and the last slot the last."""
    ids: Array = random.integers(1, max(experts // shape[1], 1), shape).cumsum(axis=1)
    ids = np.take_along_axis(ids, random.permutations(shape), axis=1)
    ids += random.integers(0, experts - 1, (shape[0], 1))
    ids[:1] += local[0] - ids[:1, :1]
    ids[-1:] += local[-1] - ids[-1:, -1:]
    return ids % experts


def routing_weights(random: Random, pattern: str, shape: Shape) -> Array:
    """Weights that make a token's sum of order 1 and, unless the pattern says so, let every slot matter."""
    weights = random.uniform(0.3, 1.4, shape) / math.sqrt(max(shape[1], 1))
    match pattern:
        case "positive" | "unread":
            return weights
        case "signed":
            return weights * random.choices((1, 1, 1, -1, -1, 3, 0), shape)
        case "faint":
            # A whole token's weights are small, so a kernel that skips small ones has nothing to hide behind.
            return weights * random.powers_of_two(-30, 0, (shape[0], 1))
        case "one_large":
            return np.where(np.arange(shape[1]) == 0, 1, weights / 64)
        case "ones":
            return np.ones(shape)
    raise ValueError(f"unknown routing weights {pattern!r}")


def poison_unread(pattern: str, weights: Array, unread: Array) -> Array:
    """Under the pattern "unread", NaN in the weights of slots that add nothing."""
    return np.where(unread, np.nan, weights) if pattern == "unread" else weights

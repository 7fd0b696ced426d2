"""TopKRouter: spec/operators/TopKRouter.md."""

import numpy as np

from moespec.spec.tensors import Array, Tensors
from .functions import sigmoid, softmax, sqrt_softplus
from .unspecified import overflows

_SCORES = {"softmax": softmax, "sigmoid": sigmoid, "sqrt_softplus": sqrt_softplus}


def top_k_router(
    logits: Array,
    bias: Array | None = None,
    given_ids: Array | None = None,
    *,
    k: int,
    score: str,
    normalize: int,
    scale: float,
    num_groups: int,
    top_groups: int,
    group_score: str,
    bias_on_logits: int,
    epsilon: float,
) -> Tensors:
    logits = logits.astype(np.float64)
    scores = _SCORES[score](logits)
    selection = scores if bias is None else (logits if bias_on_logits else scores) + bias
    selection = np.where(_in_kept_groups(selection, num_groups, top_groups, group_score), selection, -np.inf)

    # Without a bias, logits order the scores that float64 cannot tell apart. The sort is stable.
    second_key = logits if bias is None else np.zeros_like(logits)
    ids = np.lexsort((-second_key, -selection))[:, :k] if given_ids is None else given_ids

    weights = np.where(ids < 0, 0, np.take_along_axis(scores, ids, axis=1))
    if normalize:
        total = weights.sum(axis=1, keepdims=True) + epsilon
        weights = np.where(total > 0, weights / total, 0)
    weights = weights * scale

    # The maximum of a row with a NaN is NaN.
    unspecified = ~np.isfinite(logits.max(axis=1))
    if bias is not None and not np.isfinite(bias).all():
        unspecified[:] = True
    if given_ids is None:
        ids[unspecified] = np.arange(k)
    weights[unspecified | overflows("float32", weights)] = 0
    return {"ids": ids.astype(np.int32), "weights": weights.astype(np.float32)}


def _in_kept_groups(selection: Array, num_groups: int, top_groups: int, group_score: str) -> Array:
    """For each token and expert: whether the expert's group is among the token's best."""
    tokens, experts = selection.shape
    groups = np.sort(selection.reshape(tokens, num_groups, experts // num_groups), axis=2)
    ranking = groups[..., -1] if group_score == "max" else groups[..., -1] + groups[..., -2]
    best = np.argsort(-ranking, axis=1, kind="stable")[:, :top_groups]
    kept = np.zeros((tokens, num_groups), bool)
    np.put_along_axis(kept, best, True, axis=1)
    return np.repeat(kept, experts // num_groups, axis=1)

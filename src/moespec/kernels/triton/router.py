"""TopKRouter and RandomRouting."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moespec.errors import MoespecError
from moespec.spec.tensors import Attrs
from . import MOST_ROUTED_EXPERTS
from .numbers import INFINITY
from .tiles import cdiv

_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_SCORES = ("softmax", "sigmoid", "sqrt_softplus")
_SOFTMAX, _SIGMOID = (tl.constexpr(code) for code in range(2))


@triton.jit
def _best(values: tl.tensor, free: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest free value, and the first free expert that has it. `values` holds no NaN."""
    largest = tl.max(tl.where(free, values, float("-inf")), axis=1, keep_dims=True)
    return largest, tl.min(tl.where(free & (values == largest), expert, 2**30), axis=1, keep_dims=True)


@triton.jit
def _best_groups(
    selection: tl.tensor,
    exists: tl.tensor,
    expert: tl.tensor,
    group_size: tl.tensor,
    groups: tl.tensor,
    top_groups: tl.tensor,
    top2_sum: tl.tensor,
) -> tl.tensor:
    """The mask of the experts in each token's best groups."""
    group_scores = selection
    for group in range(groups):
        member = exists & (expert // group_size == group)
        score, leader = _best(selection, member, expert)
        if top2_sum != 0:
            runner_up, _ = _best(selection, member & (expert != leader), expert)
            score += runner_up
        group_scores = tl.where(member, score, group_scores)
    free = exists
    for _round in range(top_groups):
        _score, winner = _best(group_scores, free, expert)
        free &= expert // group_size != winner // group_size
    return exists & ~free


@triton.jit
def _scores(logits: tl.tensor, row: tl.tensor, peak: tl.tensor, score: tl.tensor) -> tl.tensor:
    """The scores of some of the logits of each `row`, whose largest is `peak`."""
    if score == _SOFTMAX:
        scores = tl.div_rn(tl.exp(logits - peak), tl.sum(tl.exp(row - peak), axis=1, keep_dims=True))
    elif score == _SIGMOID:
        scores = tl.div_rn(1.0, 1 + tl.exp(-logits))
    else:
        # This is log(1 + power), with the rounding of that sum divided out again.
        power = tl.exp(-tl.abs(logits))
        rounded = 1 + power
        tail = tl.where(rounded == 1, power, tl.log(rounded) * tl.div_rn(power, rounded - 1))
        # Far below zero the softplus is exp, which underflows long before its root does.
        scores = tl.where(logits < -20, tl.exp(0.5 * logits), tl.sqrt_rn(tl.maximum(logits, 0.0) + tail))
    return scores


@triton.jit(
    do_not_specialize=[
        *(
            "tokens",
            "experts",
            "k",
            "score",
            "normalize",
            "groups",
            "top_groups",
            "top2_sum",
            "bias_on_logits",
        )
    ]
)
def _top_k_router(
    logits: tl.tensor,
    bias: tl.tensor,
    given_ids: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    k: tl.tensor,
    score: tl.tensor,
    normalize: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    groups: tl.tensor,
    top_groups: tl.tensor,
    top2_sum: tl.tensor,
    bias_on_logits: tl.tensor,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    expert = tl.broadcast_to(tl.arange(0, EXPERTS)[None, :], (TOKENS, EXPERTS))
    exists = (token < tokens) & (expert < experts)
    values = tl.load(logits + token * experts + expert, mask=exists, other=-INFINITY).to(tl.float32)
    bad = values != values
    if bias is not None:
        offset = tl.load(bias + expert, mask=exists, other=0)
        bad |= ~(tl.abs(offset) < INFINITY)
    if given_ids is not None:
        # There are no more slots than experts, so each lane takes one.
        slot = tl.where(exists & (expert < k), expert, -1)
        expert = tl.load(given_ids + token * k + slot, mask=slot >= 0, other=-1)
        bad |= (expert < -1) | (expert >= experts)
    peak = tl.max(tl.where(bad, INFINITY, values), axis=1, keep_dims=True)

    if given_ids is not None:
        named = (expert >= 0) & (expert < experts)
        picked = tl.load(logits + token * experts + expert, mask=named, other=-INFINITY).to(tl.float32)
        scores = _scores(picked, values, peak, score)
    else:
        scores = _scores(values, values, peak, score)
        selection = scores
        if bias is not None:
            selection = tl.where(bias_on_logits != 0, values, scores) + offset
        # Finite values, and sums of two, are totally ordered, so even a row of NaN gets k distinct ids.
        selection = tl.where(selection > -_LARGEST, tl.minimum(selection, _LARGEST), -_LARGEST)
        free = exists
        if top_groups < groups:
            free = _best_groups(selection, exists, expert, experts // groups, groups, top_groups, top2_sum)
        slot = tl.full((TOKENS, EXPERTS), -1, tl.int32)
        for place in range(k):
            _, winner = _best(selection, free, expert)
            slot = tl.where(expert == winner, place, slot)
            free &= expert != winner

    chosen = slot >= 0
    if normalize != 0:
        total = tl.sum(tl.where(chosen, scores, 0.0), axis=1, keep_dims=True)
        scores = tl.div_rn(scores, tl.maximum(total + epsilon, 1e-30))
    tl.store(ids + token * k + slot, expert, mask=chosen)
    tl.store(
        weights + token * k + slot,
        tl.where(tl.abs(peak) < INFINITY, scores * scale, float("nan")),
        mask=chosen,
    )


def top_k_router(
    logits: Tensor, bias: Tensor | None, given_ids: Tensor | None, attrs: Attrs
) -> tuple[Tensor, Tensor]:
    (tokens, experts), k = logits.shape, attrs["k"]
    if experts > MOST_ROUTED_EXPERTS:
        raise MoespecError(f"the CUDA router takes at most {MOST_ROUTED_EXPERTS} experts, not {experts}")
    ids = logits.new_empty(tokens, k, dtype=torch.int32)
    weights = logits.new_empty(tokens, k, dtype=torch.float32)
    padded = next(size for size in (64, 256, 1024, 4096, MOST_ROUTED_EXPERTS) if size >= experts)
    token_block = max(1, 1024 // padded)
    _top_k_router[(cdiv(tokens, token_block),)](
        *(logits, bias, given_ids, ids, weights, tokens, experts, k),
        score=_SCORES.index(attrs["score"]),
        normalize=int(attrs["normalize"]),
        epsilon=float(attrs["epsilon"]),
        scale=float(attrs["scale"]),
        groups=attrs["num_groups"],
        top_groups=attrs["top_groups"],
        top2_sum=int(attrs["group_score"] == "top2_sum"),
        bias_on_logits=int(attrs["bias_on_logits"]),
        TOKENS=token_block,
        EXPERTS=padded,
        num_warps=4 if padded <= 1024 else 16,
        # Equal logits must give equal scores, which fusing some products into sums and not others would undo.
        enable_fp_fusion=False,
    )
    return ids, weights


@triton.jit(do_not_specialize=["slots", "k"])
def _random_routing(
    prob: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    second = (slot < slots) & (slot % k == 1)
    value = tl.load(values + slot, mask=second, other=0)
    dropped = second & (value + value < tl.load(prob + slot // k, mask=second, other=0))
    tl.store(out + slot, tl.where(dropped, -1, tl.load(ids + slot, mask=slot < slots)), mask=slot < slots)


def random_routing(prob: Tensor, values: Tensor, ids: Tensor) -> Tensor:
    out = torch.empty_like(ids)
    _random_routing[(cdiv(ids.numel(), 512),)](prob, values, ids, out, ids.numel(), ids.shape[1], BLOCK=512)
    return out

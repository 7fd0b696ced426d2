"""ExpertChoiceMoE's routing: each expert takes the tokens of a sequence that give it the most probability."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import cdiv


@triton.jit
def _logits(
    gate: tl.tensor, token: tl.tensor, expert: tl.tensor, tokens: tl.tensor, experts: tl.tensor
) -> tl.tensor:
    exists = (token < tokens) & (expert < experts)
    values = tl.load(gate + token * experts + expert, mask=exists, other=0).to(tl.float32)
    return tl.where(exists, values, float("-inf"))


@triton.jit(do_not_specialize=["tokens", "experts"])
def _softmax(
    gate: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    lane = tl.arange(0, EXPERTS)[None, :]
    peak = tl.full((TOKENS, 1), float("-inf"), tl.float32)
    for first in range(0, experts, EXPERTS):
        logits = _logits(gate, token, first + lane, tokens, experts)
        peak = tl.maximum(peak, tl.max(logits, axis=1, keep_dims=True))
    total = tl.zeros((TOKENS, 1), tl.float32)
    for first in range(0, experts, EXPERTS):
        total += tl.sum(
            tl.exp(_logits(gate, token, first + lane, tokens, experts) - peak), axis=1, keep_dims=True
        )
    for first in range(0, experts, EXPERTS):
        probability = tl.div_rn(tl.exp(_logits(gate, token, first + lane, tokens, experts) - peak), total)
        tl.store(
            out + token * experts + first + lane,
            probability,
            mask=(token < tokens) & (first + lane < experts),
        )


@triton.jit
def _comparable(probability: tl.tensor) -> tl.tensor:
    """NaN has no rank, and two tokens of one rank would share a row. It goes first, so that it shows."""
    return tl.where(probability <= 2.0, probability, 2.0)


@triton.jit(do_not_specialize=["batch", "length", "experts", "capacity"])
def _rank(
    probabilities: tl.tensor,
    index: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    experts: tl.tensor,
    capacity: tl.tensor,
    TOKENS: tl.constexpr,
    RIVALS: tl.constexpr,
) -> None:
    """A token's rank is the number of tokens that beat it, which needs no sort, at any length."""
    blocks = tl.cdiv(length, TOKENS)
    queue = tl.program_id(0) // blocks
    token = tl.program_id(0) % blocks * TOKENS + tl.arange(0, TOKENS)
    origin = (queue % batch).to(tl.int64) * length * experts + queue // batch
    offset = origin + token.to(tl.int64) * experts
    own = _comparable(tl.load(probabilities + offset, mask=token < length, other=0))[:, None]
    beaten = tl.zeros((TOKENS, RIVALS), tl.int32)
    for first in range(0, length, RIVALS):
        rival = first + tl.arange(0, RIVALS)[None, :]
        theirs = tl.load(probabilities + origin + rival.to(tl.int64) * experts, mask=rival < length, other=-1)
        theirs = _comparable(theirs)
        beaten += ((theirs > own) | ((theirs == own) & (rival < token[:, None]))).to(tl.int32)
    rank = tl.sum(beaten, axis=1)
    tl.store(index + offset, tl.where(rank < capacity, queue * capacity + rank, -1), mask=token < length)


def choose_tokens(gate: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """By token and expert: the probability, and the row or -1. Rows go by expert, sequence and rank."""
    batch, length, experts = gate.shape
    tokens = batch * length
    probabilities = gate.new_empty(tokens, experts, dtype=torch.float32)
    index = gate.new_empty(tokens, experts, dtype=torch.int32)
    _softmax[(cdiv(tokens, 32),)](
        gate, probabilities, tokens, experts, TOKENS=32, EXPERTS=32, enable_fp_fusion=False
    )
    _rank[(experts * batch * cdiv(length, 128),)](
        probabilities, index, batch, length, experts, capacity, TOKENS=128, RIVALS=64, num_warps=8
    )
    return probabilities, index

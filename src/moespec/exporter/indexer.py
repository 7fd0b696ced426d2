"""Sparse attention in which an indexer picks the tokens that each query sees, as in DeepSeek-V3.2.

transformers packs the indexer's keys to leave out the padding, and searches to unpack its picks. Here the
keys stay where they are and the padding is masked, which needs no operator that ONNX lacks. The keys of
SUBSTITUTES are the names that every such family gives the two steps.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

Tensor = torch.Tensor


def picks_single_tokens(config: Any) -> bool:
    """Other families pool their keys in blocks, and have other functions."""
    source = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    return all(hasattr(source, name) for name in SUBSTITUTES)


def _keep_in_place(keys: Tensor, counts: Tensor, **_: Any) -> Tensor:
    return keys


def _pick(scores: Tensor, counts: Tensor, budget: int, **_: Any) -> Tensor:
    """Positions [batch, queries, picks], or -1. `counts` is 0, then the real tokens up to each position."""
    queries, total = scores.shape[1:]
    positions = torch.arange(total)
    is_real = counts[:, 1:] > counts[:, :-1]
    visible = is_real[:, None] & (positions <= torch.arange(queries)[:, None] + (total - queries))
    best, picks = scores.masked_fill(~visible, -torch.inf).topk(torch.sym_min(budget, total))
    return picks.masked_fill(best == -torch.inf, -1)


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "prepare_indexer_keys": _keep_in_place,
    "select_indexer_tokens": _pick,
}

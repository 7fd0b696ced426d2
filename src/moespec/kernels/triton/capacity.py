"""GateDispatchPartial's two steps between sorts: which slots fit their expert, and where their rows go."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moespec.spec.tensors import Attrs
from .sort import Sorted
from .tiles import cdiv

_BLOCK = 512


@triton.jit(do_not_specialize=["tokens", "k", "first", "end", "experts", "capacity", "reverse"])
def _admit(
    ids: tl.tensor,
    weights: tl.tensor,
    queue_index: tl.tensor,
    queue_starts: tl.tensor,
    kept_ids: tl.tensor,
    kept_weights: tl.tensor,
    tokens: tl.tensor,
    k: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    experts: tl.tensor,
    capacity: tl.tensor,
    reverse: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = slot < tokens * k
    expert = tl.load(ids + slot, mask=exists, other=-1)
    held = (expert >= first) & (expert < end)
    row = tl.load(queue_index + slot % k * tokens + slot // k, mask=held, other=0)
    ahead = row - tl.load(queue_starts + expert, mask=held, other=0)
    behind = tl.load(queue_starts + expert + 1, mask=held, other=0) - 1 - row
    kept = held & (tl.where(reverse != 0, behind, ahead) < capacity)
    tl.store(kept_ids + slot, tl.where(kept, expert, -1), mask=exists)
    weight = tl.load(weights + slot, mask=kept, other=0)
    tl.store(
        kept_weights + slot, tl.where((expert < -1) | (expert >= experts), float("nan"), weight), mask=exists
    )


def admit(ids: Tensor, weights: Tensor, queues: Sorted, attrs: Attrs) -> tuple[Tensor, Tensor]:
    """Ids and weights, with -1 and 0 for slots that are cut or not held. `queues` is the sort of ids.T."""
    kept_ids, kept_weights = torch.empty_like(ids), torch.empty_like(weights)
    _admit[(cdiv(ids.numel(), _BLOCK),)](
        *(ids, weights, queues.index, queues.starts, kept_ids, kept_weights, *ids.shape),
        first=attrs["expert_start_index"],
        end=attrs["expert_end_index"],
        experts=attrs["num_experts"],
        capacity=min(attrs["capacity"], ids.numel()),
        reverse=int(attrs["reverse_token_drop"]),
        BLOCK=_BLOCK,
    )
    return kept_ids, kept_weights


@triton.jit(do_not_specialize=["tokens", "k", "first", "padded_rows"])
def _place(
    ids: tl.tensor,
    sorted_index: tl.tensor,
    starts: tl.tensor,
    index: tl.tensor,
    scatter_index: tl.tensor,
    token_of_row: tl.tensor,
    tokens: tl.tensor,
    k: tl.tensor,
    first: tl.tensor,
    padded_rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = slot < tokens * k
    expert = tl.load(ids + slot, mask=exists, other=-1)
    kept = expert >= 0
    row = tl.load(sorted_index + slot, mask=kept, other=-1).to(tl.int64)
    if padded_rows != 0:
        start = tl.load(starts + expert, mask=kept, other=0)
        row = tl.where(kept, (expert - first).to(tl.int64) * padded_rows + row - start, -1)
    tl.store(index + slot, row, mask=exists)
    tl.store(scatter_index + slot % k * tokens + slot // k, tl.maximum(row, 0), mask=exists)
    tl.store(token_of_row + row, slot // k, mask=kept)


def place(kept_ids: Tensor, kept: Sorted, rows: int, attrs: Attrs) -> tuple[Tensor, Tensor, Tensor]:
    """Each slot's row or -1, and the outputs scatter_index and scatter_index_rev."""
    tokens, k = kept_ids.shape
    outputs = torch.empty_like(kept_ids), kept_ids.new_empty(k, tokens), kept_ids.new_full((rows,), tokens)
    _place[(cdiv(tokens * k, _BLOCK),)](
        *(kept_ids, kept.index, kept.starts, *outputs, tokens, k),
        first=attrs["expert_start_index"],
        padded_rows=attrs["capacity"] if attrs["use_pad"] else 0,
        BLOCK=_BLOCK,
    )
    return outputs

"""Grouping slots by expert, in one launch and without telling the host how many each expert got."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiles import cdiv


@dataclass(frozen=True)
class Sorted:
    order: Tensor
    """Row -> slot. The slots of no expert come last."""
    index: Tensor
    """Slot -> row, or -1, or what was asked for a stray."""
    starts: Tensor
    """Each expert's first row, and then the number of rows."""


@triton.jit
def _keys(
    ids: tl.tensor, slot: tl.tensor, slots: tl.tensor, first: tl.tensor, experts: tl.tensor
) -> tl.tensor:
    """A slot's local expert, or `experts` if it has none. Past the last slot, a key that nobody owns."""
    key = tl.load(ids + slot, mask=slot < slots, other=-1) - first
    key = tl.where((key >= 0) & (key < experts), key, experts)
    return tl.where(slot < slots, key, 2**30)


@triton.jit(do_not_specialize=["slots", "blocks", "first", "experts", "stray"])
def _sort(
    ids: tl.tensor,
    order: tl.tensor,
    index: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    blocks: tl.tensor,
    first: tl.tensor,
    experts: tl.tensor,
    stray: tl.tensor,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Each program reads all ids twice: to count the slots before its experts', and to place its own.

    The ids stay in the L2 cache, so this is cheaper than the three launches of a histogram, scan and scatter.
    """
    expert = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)
    before = tl.zeros((EXPERTS, SLOTS), tl.int32)
    for block in range(blocks):
        slot = block * SLOTS + tl.arange(0, SLOTS)[None, :]
        before += (_keys(ids, slot, slots, first, experts) < expert[:, None]).to(tl.int32)
    next_row = tl.sum(before, axis=1)
    tl.store(starts + expert, next_row, mask=expert <= experts)

    for block in range(blocks):
        slot = block * SLOTS + tl.arange(0, SLOTS)[None, :]
        mine = _keys(ids, slot, slots, first, experts) == expert[:, None]
        row = next_row[:, None] + tl.cumsum(mine.to(tl.int32), axis=1) - 1
        slots_by_expert = tl.broadcast_to(slot, (EXPERTS, SLOTS))
        tl.store(order + row, slots_by_expert, mask=mine)
        no_row = tl.where(tl.load(ids + slot, mask=slot < slots, other=-1) == -1, -1, stray)
        tl.store(index + slots_by_expert, tl.where(expert[:, None] < experts, row, no_row), mask=mine)
        next_row += tl.sum(mine.to(tl.int32), axis=1)


def sort_slots(ids: Tensor, experts: int, first: int = 0, stray: int = -1) -> Sorted:
    """A stable sort of the slots whose id is in [first, first + experts). Any other but -1 is a `stray`."""
    slots = ids.numel()
    result = Sorted(
        ids.new_empty(slots), torch.empty_like(ids), ids.new_empty(experts + 1, dtype=torch.int64)
    )
    expert_block, slot_block = (16, 256) if slots <= 1024 else (1, 4096)
    _sort[(cdiv(experts + 1, expert_block),)](
        *(ids, result.order, result.index, result.starts, slots, cdiv(slots, slot_block), first, experts),
        stray=stray,
        EXPERTS=expert_block,
        SLOTS=slot_block,
        num_warps=8,
    )
    return result

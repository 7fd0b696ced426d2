"""Which rows belong to which expert, and how a program finds its tile of them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .sort import sort_slots
from .tiles import cdiv


class Groups(NamedTuple):
    """A slot's expert follows from `starts`, or else from `ids - first`. With neither, there is one."""

    slots: int
    experts: int
    rows_per_expert: float
    """An estimate, for choosing the tile."""
    starts: Tensor | None = None
    order: Tensor | None = None
    """Sorted row -> slot. None if the slots are sorted already."""
    ids: Tensor | None = None
    first: int = 0
    capacity: int = 0
    """If it is set, expert e's slots begin at e times this."""
    validity: Tensor | None = None
    """A factor for every product: 1, or NaN if the counts break a constraint."""

    def row_tiles(self, rows: int) -> int:
        if self.starts is not None:
            return self.slots // rows + self.experts
        return cdiv(self.slots, rows) if self.ids is None else self.slots

    def arguments(self) -> dict[str, Tensor | int | None]:
        """Those of `locate`, for a kernel to pass on."""
        return {name: getattr(self, name) for name in ("starts", "order", "ids", *GROUP_SIZES)}


GROUP_SIZES = ("slots", "experts", "first", "capacity")


def group_slots(ids: Tensor, held: int, first: int = 0, experts: int = 0) -> Groups:
    """Group the slots of experts [first, first + held), out of `experts` in all."""
    slots = ids.numel()
    if len(ids) == 1 or 4 * slots <= held:
        # Few slots share an expert, so sorting would cost a launch and save almost no reading of weights.
        return Groups(slots, held, 1, ids=ids, first=first)
    by_expert = sort_slots(ids, held, first)
    return Groups(slots, held, slots / (experts or first + held), by_expert.starts, by_expert.order)


def equal_groups(experts: int, rows_per_expert: int, device: torch.device) -> Groups:
    starts = torch.arange(experts + 1, device=device) * rows_per_expert
    return Groups(experts * rows_per_expert, experts, rows_per_expert, starts)


@triton.jit(do_not_specialize=["experts", "rows", "padded"])
def _starts(
    counts: tl.tensor,
    starts: tl.tensor,
    validity: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    padded: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """If the counts are invalid, every row is given an expert, so that every row is made NaN."""
    owned, wild = tl.zeros((BLOCK,), tl.int64), tl.zeros((BLOCK,), tl.int32)
    for block in range(0, experts, BLOCK):
        expert = block + tl.arange(0, BLOCK)
        count = tl.load(counts + expert, mask=expert < experts, other=0)
        wild |= ((count < 0) | (count > rows)).to(tl.int32)
        owned += count
    valid = (tl.max(wild, axis=0) == 0) & ((padded != 0) | (tl.sum(owned, axis=0) <= rows))
    tl.store(validity, tl.where(valid, 1.0, float("nan")))

    total = tl.zeros((1,), tl.int64)
    for block in range(0, experts + 1, BLOCK):
        expert = block + tl.arange(0, BLOCK)
        count = tl.load(counts + expert, mask=expert < experts, other=0)
        count = tl.where(valid, count, tl.where((padded != 0) | (expert == 0), rows, 0).to(tl.int64))
        tl.store(starts + expert, total + tl.cumsum(count, axis=0) - count, mask=expert <= experts)
        total += tl.sum(count, axis=0)


def counted_groups(counts: Tensor, rows: int, padded: int) -> Groups:
    """For rows that are grouped already. If they are `padded`, each expert has `rows` of its own."""
    experts = len(counts)
    starts, validity = counts.new_empty(experts + 1), counts.new_empty(1, dtype=torch.float32)
    _starts[(1,)](counts, starts, validity, experts, rows, int(padded), BLOCK=1024)
    slots = rows * experts if padded else rows
    return Groups(slots, experts, slots / experts, starts, capacity=rows if padded else 0, validity=validity)


@triton.jit(do_not_specialize=["slots", "experts", "held"])
def _map_ids(
    ids: tl.tensor,
    expert_map: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    held: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(ids + slot, mask=slot < slots, other=-1)
    local = tl.load(expert_map + expert, mask=(expert >= 0) & (expert < experts), other=held)
    tl.store(out + slot, tl.where(expert == -1, -1, local), mask=slot < slots)


def map_ids(ids: Tensor, expert_map: Tensor, held: int) -> Tensor:
    """Ids among the `held` local experts. One that is out of range, or whose entry is, stays out of range."""
    out, slots = torch.empty_like(ids), ids.numel()
    _map_ids[(cdiv(slots, 512),)](ids, expert_map, out, slots, len(expert_map), held, BLOCK=512)
    return out


@triton.jit
def _find_expert(starts: tl.tensor, experts: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Expert e owns the row tiles from starts[e] // ROWS + e on, which always leaves it enough of them.

    That number rises with e, so a search finds a tile's expert; up to 128 experts take one step.
    """
    expert = 0
    candidates = experts
    while candidates > 1:
        step = tl.cdiv(candidates, 128)
        offset = tl.arange(0, 128) * step
        start = tl.load(starts + expert + offset, mask=offset < candidates, other=0)
        reached = (offset < candidates) & (start // ROWS + expert + offset <= tile)
        skipped = tl.max(tl.where(reached, offset, 0), axis=0)
        expert += skipped
        candidates = tl.minimum(step, candidates - skipped)
    return expert


@triton.jit
def locate(
    tile: tl.tensor,
    starts: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    first: tl.tensor,
    capacity: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row tile's expert, its first row and the end of that expert's rows. The tile may be empty."""
    if starts is not None:
        expert = _find_expert(starts, experts, tile, ROWS)
        start, end = tl.load(starts + expert), tl.load(starts + expert + 1)
        shift = tl.where(capacity != 0, capacity.to(tl.int64) * expert - start, 0)
        begin = shift + start + (tile - expert - start // ROWS) * ROWS
        end += shift
    elif ids is not None:
        expert = tl.load(ids + tile) - first
        begin = tile.to(tl.int64)
        end = tl.where((expert >= 0) & (expert < experts), begin + 1, begin)
    else:
        expert = tl.zeros_like(tile)
        begin, end = tile.to(tl.int64) * ROWS, slots.to(tl.int64)
    return expert, begin, end


@triton.jit
def slots_of(
    begin: tl.tensor, end: tl.tensor, order: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The slots of a tile that `locate` found, and the mask of those that exist."""
    slot = begin + tl.arange(0, ROWS)
    live = slot < end
    if order is not None:
        slot = tl.load(order + slot, mask=live, other=0).to(tl.int64)
    return slot, live

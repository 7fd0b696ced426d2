"""The grouped matrix product: every expert's rows times its weights, with the activation, in one launch."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activations import ACTIVATIONS, activate
from .sort import sort_slots
from .tiles import cdiv, matmul_tile


class Groups(NamedTuple):
    """Which expert multiplies which slot: by `starts`, or if that is None, by `ids - first`."""

    slots: int
    rows_per_expert: float
    """An estimate, for choosing the tile."""
    starts: Tensor | None
    order: Tensor | None = None
    """Sorted row -> slot. None if the slots are sorted already."""
    ids: Tensor | None = None
    first: int = 0


class Weights(NamedTuple):
    matrices: Tensor
    """[experts, outputs, inputs]: contiguous or, unless gates are interleaved, a transposed view."""
    bias: Tensor | None = None
    scales: Tensor | None = None
    """[experts, outputs, blocks] if `bits` is set, and [experts, outputs] for a product of int8 by int8."""
    bits: int = 0
    """4 or 8 if the matrices hold QuantizedExperts' codes."""


class Activation(NamedTuple):
    """The attributes of Experts that lead from z to h."""

    activation: str
    gating: str
    alpha: float = 1.0
    up_offset: float = 0.0
    limit: float = 0.0
    limit_after_activation: int = 0


def group_slots(ids: Tensor, held: int, first: int = 0, experts: int = 0) -> Groups:
    """Group the slots of experts [first, first + held), out of `experts` in all."""
    slots = ids.numel()
    if len(ids) == 1 or 4 * slots <= held:
        # Few slots share an expert, so sorting would cost a launch and save almost no reading of weights.
        return Groups(slots, 1, None, ids=ids, first=first)
    by_expert = sort_slots(ids, held, first)
    return Groups(slots, slots / (experts or first + held), by_expert.starts, by_expert.order)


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
def _dequantize(codes: tl.tensor, scale: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    if BITS == 4:
        codes = tl.interleave(codes & 15, codes >> 4)
    # Under the exponent of 2^23 a code's bits are its value, which spares the slow conversion unit.
    shifted = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
    return (shifted - (8388616.0 if BITS == 4 else 8388736.0)) * scale[:, None]


@triton.jit(
    do_not_specialize=[
        *("row_tiles", "experts", "first", "slots_per_row", "depth", "width", "scale_block"),
        *("has_bias", "has_slot_scales", "interleaved", "activation"),
    ]
)
def _grouped_matmul(
    rows: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    ids: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    slot_scales: tl.tensor,
    row_tiles: tl.tensor,
    experts: tl.tensor,
    first: tl.tensor,
    slots_per_row: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    scale_block: tl.tensor,
    has_bias: tl.tensor,
    has_slot_scales: tl.tensor,
    interleaved: tl.tensor,
    activation: tl.tensor,
    alpha: tl.tensor,
    up_offset: tl.tensor,
    limit_before: tl.tensor,
    limit_after: tl.tensor,
    ACTIVATED: tl.constexpr,
    GATED: tl.constexpr,
    BITS: tl.constexpr,
    DEPTH_CONTIGUOUS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # These change no value. They show the compiler that it may load and store 16 bytes at a time.
    CODES_PER_BYTE: tl.constexpr = 2 if BITS == 4 else 1
    stored_depth = depth // (CODES_PER_BYTE * ALIGNMENT) * ALIGNMENT
    depth = stored_depth * CODES_PER_BYTE
    width = width // ALIGNMENT * ALIGNMENT
    outputs = 2 * width if GATED else width

    # Programs sweep the columns in bands of 8 row tiles, so that both operands are reused from the L2 cache.
    band_size = 8 * tl.cdiv(outputs, COLUMNS)
    band, place = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    band_height = tl.minimum(8, row_tiles - 8 * band)
    row_tile, column_tile = 8 * band + place % band_height, place // band_height

    if starts is None:
        expert = tl.load(ids + row_tile) - first
        begin = row_tile.to(tl.int64)
        end = tl.where((expert >= 0) & (expert < experts), begin + 1, begin)
    else:
        expert = _find_expert(starts, experts, row_tile, ROWS)
        start, end = tl.load(starts + expert), tl.load(starts + expert + 1)
        begin = start + (row_tile - expert - start // ROWS) * ROWS
    if begin >= end:
        return

    slot = begin + tl.arange(0, ROWS)
    live = slot < end
    row = slot
    if order is not None:
        slot = tl.load(order + slot, mask=live, other=0)
    if order is not None or starts is None:
        row = slot.to(tl.int32) // slots_per_row

    # A gated tile has gates on its left and their ups on its right, so that one product serves both.
    WRITTEN: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    column = column_tile * WRITTEN + tl.arange(0, COLUMNS) % WRITTEN
    inside = column < width
    if GATED:
        is_up = tl.arange(0, COLUMNS) // WRITTEN
        if DEPTH_CONTIGUOUS:
            column = tl.where(interleaved != 0, 2 * column + is_up, column + is_up * width)
        else:
            column += is_up * width
    first_channel = expert.to(tl.int64) * outputs
    channel = first_channel + column

    step = tl.arange(0, DEPTH)
    left = rows + row.to(tl.int64)[:, None] * depth + step[None, :]
    if BITS:
        byte = tl.arange(0, DEPTH // CODES_PER_BYTE)
        right = matrices + channel[:, None] * stored_depth + byte[None, :]
        right_step = DEPTH // CODES_PER_BYTE
    elif DEPTH_CONTIGUOUS:
        right = matrices + channel[None, :] * depth + step[:, None]
        right_step = DEPTH
    else:
        right = matrices + first_channel * depth + step.to(tl.int64)[:, None] * outputs + column[None, :]
        right_step = DEPTH * outputs.to(tl.int64)

    INTEGER: tl.constexpr = rows.dtype.element_ty == tl.int8
    total = tl.zeros((ROWS, COLUMNS), tl.int32 if INTEGER else tl.float32)
    for block in range(tl.cdiv(depth, DEPTH)):
        remaining = depth - block * DEPTH
        a = tl.load(left, mask=live[:, None] & (step[None, :] < remaining), other=0)
        if BITS:
            present = inside[:, None] & (byte[None, :] < stored_depth - block * right_step)
            codes = tl.load(right, mask=present, other=0x88 if BITS == 4 else 0x80)
            scale_index = channel * (depth // scale_block) + block * DEPTH // scale_block
            scale = tl.load(scales + scale_index, mask=inside, other=0)
            b = tl.trans(_dequantize(codes, scale, BITS).to(a.dtype))
        else:
            b = tl.load(right, mask=inside[None, :] & (step[:, None] < remaining), other=0)
        total = tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)
        left += DEPTH
        right += right_step

    z = total.to(tl.float32)
    if INTEGER:
        z *= tl.load(scales + channel, mask=inside, other=0)[None, :]
    if slot_scales is not None:
        z *= tl.load(slot_scales + slot, mask=live & (has_slot_scales != 0), other=1)[:, None]
    if not INTEGER:
        z += tl.load(bias + channel, mask=inside & (has_bias != 0), other=0).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(z, (ROWS, 2, WRITTEN)), (0, 2, 1)))
        limit = tl.minimum(limit_before, limit_after)
        gate = tl.minimum(activate(tl.minimum(gate, limit_before), activation, alpha), limit_after)
        z = gate * (tl.minimum(tl.maximum(up, -limit), limit) + up_offset)
    elif ACTIVATED:
        z = activate(z, activation, alpha)

    target = column_tile * WRITTEN + tl.arange(0, WRITTEN)
    address = out + slot.to(tl.int64)[:, None] * width + target[None, :]
    tl.store(address, z, mask=live[:, None] & (target[None, :] < width))


def grouped_matmul(
    rows: Tensor,
    groups: Groups,
    weights: Weights,
    then: Activation | None = None,
    *,
    slots_per_row: int = 1,
    slot_scales: Tensor | None = None,
    scaled: bool = True,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """out[slot] = then(slot_scales[slot] * rows[slot // slots_per_row] @ matrices[expert].T + bias[expert]).

    Slots of no expert are left unwritten. `scaled=False` ignores `slot_scales` without another compilation.
    """
    matrices, bias, scales, bits = weights
    (experts, outputs, _), depth = matrices.shape, rows.shape[1]
    gated = then is not None and then.gating != "none"
    width = outputs // 2 if gated else outputs
    out = rows.new_empty(groups.slots, width, dtype=dtype)
    if not groups.slots:
        return out

    aligned = depth % (32 if bits == 4 else 16) == 0 and width % 16 == 0
    tile = matmul_tile(groups.rows_per_expert, depth, rows, aligned=aligned, packed=bits > 0)
    scale_block = depth // scales.shape[2] if bits and scales is not None else depth
    # One step of the loop must not straddle two scales.
    tile_depth = min(tile.depth, scale_block) if scale_block < depth else tile.depth
    row_tiles = groups.slots if groups.starts is None else groups.slots // tile.rows + experts
    tf32 = rows.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    activation = then or Activation("relu", "none")
    limit = activation.limit or math.inf

    _grouped_matmul[(row_tiles * cdiv(outputs, tile.columns),)](
        rows=rows,
        matrices=matrices,
        out=out,
        starts=groups.starts,
        order=groups.order,
        ids=groups.ids,
        scales=scales,
        bias=rows if bias is None else bias,
        slot_scales=slot_scales,
        row_tiles=row_tiles,
        experts=experts,
        first=groups.first,
        slots_per_row=slots_per_row,
        depth=depth,
        width=width,
        scale_block=scale_block,
        has_bias=int(bias is not None),
        has_slot_scales=int(scaled),
        interleaved=int(activation.gating == "interleaved"),
        activation=ACTIVATIONS.index(activation.activation),
        alpha=float(activation.alpha),
        up_offset=float(activation.up_offset),
        limit_before=math.inf if activation.limit_after_activation else float(limit),
        limit_after=float(limit) if activation.limit_after_activation else math.inf,
        ACTIVATED=then is not None,
        GATED=gated,
        BITS=bits,
        DEPTH_CONTIGUOUS=matrices.is_contiguous(),
        ALIGNMENT=16 if aligned else 1,
        PRECISION="tf32" if tf32 else "ieee",
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile_depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out

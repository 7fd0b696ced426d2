"""The grouped matrix product: every expert's rows times its weights, with the activation, in one launch."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moespec.kernels.formats import codes_per_byte
from . import tiles
from .activations import ACTIVATIONS, activate, clamped_gate, soft_cap
from .groups import GROUP_SIZES, Groups, locate, slots_of
from .numbers import calibrated_scale, levels, loadable, nan_unless_finite, scale_values
from .operands import Rows
from .tiles import cdiv, matmul_tile


class Weights(NamedTuple):
    matrices: Tensor
    """[experts, outputs, inputs]: contiguous or, if they hold no codes or interleaved gates, transposed."""
    bias: Tensor | None = None
    scales: Tensor | None = None
    """As a weight format has them, or [experts, outputs] for a product of int8 by int8."""
    zeros: Tensor | None = None
    tensor_scales: Tensor | None = None
    element: str = ""
    """The type of the codes, if the matrices are in a weight format."""
    block_rows: int = 1
    block_size: int = 0


class Activation(NamedTuple):
    """The attributes of Experts that lead from z to h."""

    activation: str
    gating: str
    alpha: float = 1.0
    up_offset: float = 0.0
    limit: float = 0.0
    limit_after_activation: int = 0
    gate_softcap: float = 0.0
    up_softcap: float = 0.0


@triton.jit
def _joined(row: tl.tensor, is_up: tl.tensor, rows: tl.tensor, interleaved: tl.tensor) -> tl.tensor:
    """Where a row of gate or of up lies, when each has `rows` of them."""
    return tl.where(interleaved != 0, 2 * row + is_up, row + is_up * rows)


@triton.jit
def _decoded(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    index: tl.tensor,
    exists: tl.tensor,
    ELEMENT: tl.constexpr,
) -> tl.tensor:
    """A tile of weights in float32. `index` finds the scale of each block in each of its rows."""
    values = levels(codes, ELEMENT)
    SHAPE: tl.constexpr = (values.shape[0], values.shape[1])
    values = tl.reshape(values, (SHAPE[0], index.shape[1], SHAPE[1] // index.shape[1]))
    if zeros is not None:
        zero = tl.load(zeros + index, mask=exists, other=0).to(tl.float32)
        values -= (zero - (8.0 if ELEMENT == "int4" else 128.0))[:, :, None]
    values *= scale_values(tl.load(scales + index, mask=exists, other=0))[:, :, None]
    return tl.reshape(values, SHAPE)


@triton.jit(
    do_not_specialize=[
        *GROUP_SIZES,
        *("row_tiles", "slots_per_row", "depth", "width", "block_rows", "calibrated_count"),
        *("has_bias", "has_slot_scales", "interleaved", "activation"),
    ]
)
def _grouped_matmul(
    rows: tl.tensor,
    row_scales: tl.tensor,
    calibrated: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    tensor_scales: tl.tensor,
    bias: tl.tensor,
    slot_scales: tl.tensor,
    validity: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    first: tl.tensor,
    capacity: tl.tensor,
    row_tiles: tl.tensor,
    slots_per_row: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    block_rows: tl.tensor,
    calibrated_count: tl.tensor,
    has_bias: tl.tensor,
    has_slot_scales: tl.tensor,
    interleaved: tl.tensor,
    activation: tl.tensor,
    alpha: tl.tensor,
    up_offset: tl.tensor,
    limit_before: tl.tensor,
    limit_after: tl.tensor,
    gate_softcap: tl.tensor,
    up_softcap: tl.tensor,
    ACTIVATED: tl.constexpr,
    GATED: tl.constexpr,
    CAPPED: tl.constexpr,
    ELEMENT: tl.constexpr,
    PER_BYTE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    SHARED_SCALE: tl.constexpr,
    DEPTH_CONTIGUOUS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """BLOCK columns of the weights share a scale, and ROW_BLOCK of the rows. 0 is all of them."""
    # These change no value. They show the compiler that it may load and store 16 bytes at a time.
    stored_depth = depth // (PER_BYTE * ALIGNMENT) * ALIGNMENT
    depth = stored_depth * PER_BYTE
    width = width // ALIGNMENT * ALIGNMENT
    PARTS: tl.constexpr = 2 if GATED else 1
    outputs = PARTS * width

    # Programs sweep the columns in bands of 8 row tiles, so that both operands are reused from the L2 cache.
    band_size = 8 * tl.cdiv(outputs, COLUMNS)
    band, place = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    band_height = tl.minimum(8, row_tiles - 8 * band)
    row_tile, column_tile = 8 * band + place % band_height, place // band_height

    expert, begin, end = locate(row_tile, starts, ids, slots, experts, first, capacity, ROWS)
    if begin >= end:
        return
    slot, live = slots_of(begin, end, order, ROWS)
    row = slot
    if order is not None or starts is None:
        row = (slot.to(tl.int32) // slots_per_row).to(tl.int64)

    # A gated tile has gates on its left and their ups on its right, so that one product serves both.
    WRITTEN: tl.constexpr = COLUMNS // PARTS
    unit = column_tile * WRITTEN + tl.arange(0, COLUMNS) % WRITTEN
    is_up = tl.arange(0, COLUMNS) // WRITTEN
    inside = unit < width
    column = unit
    if GATED:
        column = _joined(unit, is_up, width, interleaved) if DEPTH_CONTIGUOUS else unit + is_up * width
    first_channel = expert.to(tl.int64) * outputs
    channel = first_channel + column

    FP8: tl.constexpr = rows.dtype.element_ty.is_fp8()
    INTEGER: tl.constexpr = rows.dtype.element_ty == tl.int8
    DECODED: tl.constexpr = ELEMENT != "" and not FP8
    step = tl.arange(0, DEPTH)
    left = rows + row[:, None] * depth + step[None, :]
    if DECODED:
        byte = tl.arange(0, DEPTH // PER_BYTE)
        right = matrices + channel[:, None] * stored_depth + byte[None, :]
        right_step = DEPTH // PER_BYTE
    elif DEPTH_CONTIGUOUS:
        right = matrices + channel[None, :] * depth + step[:, None]
        right_step = DEPTH
    else:
        right = matrices + first_channel * depth + step.to(tl.int64)[:, None] * outputs + column[None, :]
        right_step = DEPTH * outputs.to(tl.int64)

    if ELEMENT != "":
        blocks_down, blocks_across = tl.cdiv(width, block_rows), tl.cdiv(depth, BLOCK) if BLOCK else 1
        first_scale_row = expert.to(tl.int64) * PARTS * blocks_down
        if SHARED_SCALE:
            block_row = column_tile * WRITTEN // block_rows
            gate_index = (first_scale_row + _joined(block_row, 0, blocks_down, interleaved)) * blocks_across
            up_index = (first_scale_row + _joined(block_row, 1, blocks_down, interleaved)) * blocks_across
        else:
            scale_row = first_scale_row + _joined(unit // block_rows, is_up, blocks_down, interleaved)
            scale_index = scale_row * blocks_across
    if calibrated is not None:
        static_scale = calibrated_scale(calibrated, calibrated_count, expert)

    total = tl.zeros((ROWS, COLUMNS), tl.int32 if INTEGER else tl.float32)
    for done in range(0, depth, DEPTH):
        remaining = depth - done
        block = done // BLOCK if BLOCK else 0
        a = tl.load(left, mask=live[:, None] & (step[None, :] < remaining), other=0.0)
        if DECODED:
            present = inside[:, None] & (byte[None, :] < stored_depth - done // PER_BYTE)
            MIDDLE: tl.constexpr = 0x88 if ELEMENT == "int4" else 0x80 if ELEMENT == "int8" else 0.0
            blocks = block + tl.arange(0, DEPTH // BLOCK if BLOCK and BLOCK < DEPTH else 1)[None, :]
            exists = inside[:, None] & (blocks < blocks_across)
            codes = tl.load(right, mask=present, other=MIDDLE)
            b = _decoded(codes, scales, zeros, scale_index[:, None] + blocks, exists, ELEMENT)
            if zeros is not None and not BLOCK:
                # Past the end of the row, a code less its zero point might overflow float16.
                b = tl.where(step[None, :] < remaining, b, 0.0)
            b = tl.trans(b.to(a.dtype))
        else:
            b = tl.load(right, mask=inside[None, :] & (step[:, None] < remaining), other=0.0).to(a.dtype)

        if FP8:
            if calibrated is not None:
                row_scale = static_scale
            else:
                index = row * tl.cdiv(depth, ROW_BLOCK) + done // ROW_BLOCK if ROW_BLOCK else row
                row_scale = scale_values(tl.load(row_scales + index, mask=live, other=0))[:, None]
            if SHARED_SCALE:
                scale = row_scale * scale_values(tl.load(scales + gate_index + block))
                if GATED:
                    up_scale = row_scale * scale_values(tl.load(scales + up_index + block))
                    scale = tl.where(is_up[None, :] != 0, up_scale, scale)
            else:
                stored = tl.load(scales + scale_index + block, mask=inside, other=0)
                scale = row_scale * scale_values(stored)[None, :]
            # FP8 tensor cores add in about 14 bits, so each step starts from zero and `total` stays off them.
            total += tl.dot(a, b) * scale
        else:
            total = tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)
        left += DEPTH
        right += right_step

    z = total.to(tl.float32)
    if INTEGER:
        z *= tl.load(scales + channel, mask=inside, other=0)[None, :]
    if tensor_scales is not None:
        z *= tl.load(tensor_scales + expert * PARTS + is_up)[None, :]
    if slot_scales is not None:
        z *= tl.load(slot_scales + slot, mask=live & (has_slot_scales != 0), other=1)[:, None]
    if validity is not None:
        z *= tl.load(validity)
    if not INTEGER:
        z += tl.load(bias + channel, mask=inside & (has_bias != 0), other=0).to(tl.float32)[None, :]
    if ACTIVATED:
        z = nan_unless_finite(z)
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(z, (ROWS, 2, WRITTEN)), (0, 2, 1)))
        if CAPPED:
            z = soft_cap(gate, gate_softcap) / (1 + tl.exp(-alpha * gate))
            z *= soft_cap(up, up_softcap) + up_offset
        else:
            z = clamped_gate(gate, up, activation, alpha, up_offset, limit_before, limit_after)
    elif ACTIVATED:
        z = activate(z, activation, alpha)

    target = column_tile * WRITTEN + tl.arange(0, WRITTEN)
    tl.store(out + slot[:, None] * width + target[None, :], z, mask=live[:, None] & (target[None, :] < width))


def grouped_matmul(
    rows: Rows,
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
    values, matrices, element = rows.values, weights.matrices, weights.element
    outputs, depth = matrices.shape[1], values.shape[1]
    gated = then is not None and then.gating != "none"
    width = outputs // 2 if gated else outputs
    out = values.new_empty(groups.slots, width, dtype=dtype)
    if not groups.slots:
        return out

    fp8, per_byte = values.dtype == torch.float8_e4m3fn, codes_per_byte(element)
    if element == "e4m3" and tiles.is_hopper(matrices.device):
        matrices = matrices.view(torch.float8_e4m3fn)
    aligned = depth % (16 * per_byte) == 0 and width % 16 == 0
    activation = then or Activation("relu", "none")
    capped = bool(activation.gate_softcap or activation.up_softcap)
    # No FP8 tile has more than 128 columns, so in these formats its gates share a scale, and so do its ups.
    shared_scale = fp8 and weights.block_rows != 1
    crowded = capped or (element != "" and not shared_scale)
    tile = matmul_tile(groups.rows_per_expert, depth, values, aligned=aligned, crowded=crowded)
    if fp8:
        # A step's sum is scaled as a whole, so it must not straddle two blocks.
        tile = tile._replace(depth=min(size for size in (tile.depth, weights.block_size, rows.block) if size))
    row_tiles = groups.row_tiles(tile.rows)
    tf32 = values.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    limit = activation.limit or math.inf

    _grouped_matmul[(row_tiles * cdiv(outputs, tile.columns),)](
        rows=values,
        row_scales=rows.scales,
        calibrated=rows.calibrated,
        matrices=matrices,
        scales=loadable(weights.scales),
        zeros=weights.zeros,
        tensor_scales=weights.tensor_scales,
        # Without a bias every load of it is masked, and any pointer of its type spares a compilation.
        bias=out if weights.bias is None else weights.bias,
        slot_scales=slot_scales,
        validity=groups.validity,
        out=out,
        **groups.arguments(),
        row_tiles=row_tiles,
        slots_per_row=slots_per_row,
        depth=depth,
        width=width,
        block_rows=weights.block_rows or width,
        calibrated_count=0 if rows.calibrated is None else len(rows.calibrated),
        has_bias=int(weights.bias is not None),
        has_slot_scales=int(scaled),
        interleaved=int(activation.gating == "interleaved"),
        activation=ACTIVATIONS.index(activation.activation),
        alpha=float(activation.alpha),
        up_offset=float(activation.up_offset),
        limit_before=math.inf if activation.limit_after_activation else float(limit),
        limit_after=float(limit) if activation.limit_after_activation else math.inf,
        gate_softcap=float(activation.gate_softcap),
        up_softcap=float(activation.up_softcap),
        ACTIVATED=then is not None,
        GATED=gated,
        CAPPED=capped,
        ELEMENT=element,
        PER_BYTE=per_byte,
        BLOCK=weights.block_size,
        ROW_BLOCK=rows.block,
        SHARED_SCALE=shared_scale,
        DEPTH_CONTIGUOUS=matrices.is_contiguous(),
        ALIGNMENT=16 if aligned else 1,
        PRECISION="tf32" if tf32 else "ieee",
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out

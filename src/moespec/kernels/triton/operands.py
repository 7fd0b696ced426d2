"""Kernels that prepare a product's rows: an activation scheme, and the decoding of rows that are codes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moespec.kernels.formats import LEAST_PEAK, TOP, Scheme, codes_per_byte
from .groups import GROUP_SIZES, Groups, locate, slots_of
from .numbers import calibrated_scale, levels, loadable, nan_unless_finite, nearest, scale_values
from .tiles import cdiv, whole_row_tile

_LEAST_PEAK = tl.constexpr(LEAST_PEAK)


class Rows(NamedTuple):
    """Floats, int8, or float8 codes for the tensor cores. Those have `scales`, or else `calibrated`."""

    values: Tensor
    scales: Tensor | None = None
    """[rows, blocks]"""
    block: int = 0
    calibrated: Tensor | None = None


@triton.jit
def _block_scales(peak: tl.tensor, RULE: tl.constexpr, TOP: tl.constexpr) -> tl.tensor:
    # The operator / is approximate on a GPU, and would miss the scale of a block that peaks at a level.
    scale = tl.div_rn(tl.maximum(peak, _LEAST_PEAK), TOP)
    if RULE == "up":
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    elif RULE == "e4m3":
        scale = nearest(scale, "e4m3")
    return scale


@triton.jit
def _weighted(source: tl.tensor, weight: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return nan_unless_finite(tl.load(source + column, mask=inside, other=0).to(tl.float32) * weight)


@triton.jit(do_not_specialize=[*GROUP_SIZES, "slots_per_row", "calibrated_count"])
def _quantize(
    rows: tl.tensor,
    weights: tl.tensor,
    calibrated: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    first: tl.tensor,
    capacity: tl.tensor,
    slots_per_row: tl.tensor,
    calibrated_count: tl.tensor,
    width: tl.tensor,
    ELEMENT: tl.constexpr,
    TOP: tl.constexpr,
    BLOCK: tl.constexpr,
    RULE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert, begin, end = locate(tl.program_id(0), starts, ids, slots, experts, first, capacity, ROWS)
    if begin >= end:
        return
    slot, live = slots_of(begin, end, order, ROWS)
    # A tile is rows by blocks by the columns of a block.
    slot, live = slot[:, None, None], live[:, None, None]
    SPAN: tl.constexpr = BLOCK if BLOCK else COLUMNS
    block = tl.arange(0, COLUMNS // SPAN)[None, :, None]
    lane = block * SPAN + tl.arange(0, SPAN)[None, None, :]

    source = rows + slot // slots_per_row * width
    weight = 1.0 if weights is None else tl.load(weights + slot, mask=live, other=0)
    factor = 1.0 if calibrated is None else calibrated_scale(calibrated, calibrated_count, expert)
    if RULE == "one":
        row_scale = factor
    elif not BLOCK:
        peaks = tl.zeros((ROWS, 1, COLUMNS), tl.float32)
        for left in range(0, width, COLUMNS):
            values = _weighted(source, weight, left + lane, live & (left + lane < width))
            peaks = tl.maximum(peaks, tl.abs(values))
        row_scale = _block_scales(tl.max(peaks, axis=2, keep_dims=True), RULE, TOP)
        if scales is not None:
            tl.store(scales + slot, row_scale, mask=live)

    for left in range(0, width, COLUMNS):
        column = left + lane
        inside = live & (column < width)
        values = _weighted(source, weight, column, inside)
        if BLOCK:
            peak = tl.max(tl.abs(values), axis=2, keep_dims=True)
            scale = _block_scales(peak if calibrated is None else tl.div_rn(peak, factor), RULE, TOP) * factor
            if scales is not None:
                address = scales + slot * tl.cdiv(width, BLOCK) + left // BLOCK + block
                tl.store(address, scale, mask=live & (left + block * BLOCK < width))
        else:
            scale = row_scale
        quotient = tl.div_rn(values, tl.where(scale == 0, 1.0, scale))
        if out.dtype.element_ty.is_fp8():
            # The cast rounds to the nearest code, saturates, and keeps a NaN.
            tl.store(out + slot * width + column, quotient.to(tl.float8e4nv), mask=inside)
        else:
            tl.store(out + slot * width + column, nearest(quotient, ELEMENT) * scale, mask=inside)


def quantize(
    rows: Tensor,
    scheme: Scheme,
    calibrated: Tensor | None,
    groups: Groups,
    *,
    to_fp8: bool,
    slots_per_row: int = 1,
    weights: Tensor | None = None,
) -> Rows:
    """A row for each slot that has an expert: `weights[slot] * rows[slot // slots_per_row]`, quantised.

    They are codes and scales if `to_fp8` is set, and otherwise what those stand for, in the rows' own type.
    """
    width = rows.shape[1]
    out = rows.new_empty(groups.slots, width, dtype=torch.float8_e4m3fn if to_fp8 else rows.dtype)
    scales = None
    if to_fp8 and scheme.rule != "one":
        scales = rows.new_empty(groups.slots, cdiv(width, scheme.block or width), dtype=torch.float32)
    tile = whole_row_tile(width)
    _quantize[(groups.row_tiles(tile["ROWS"]),)](
        *(rows, weights, calibrated, out, scales),
        **groups.arguments(),
        slots_per_row=slots_per_row,
        calibrated_count=0 if calibrated is None else len(calibrated),
        width=width,
        ELEMENT=scheme.element,
        TOP=TOP[scheme.element],
        BLOCK=scheme.block,
        RULE=scheme.rule,
        **tile,
    )
    return Rows(out, scales, scheme.block, calibrated) if to_fp8 else Rows(out)


@triton.jit(do_not_specialize=[*GROUP_SIZES, "calibrated_count", "block"])
def _decode(
    codes: tl.tensor,
    scales: tl.tensor,
    calibrated: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    first: tl.tensor,
    capacity: tl.tensor,
    calibrated_count: tl.tensor,
    block: tl.tensor,
    stored_width: tl.tensor,
    ELEMENT: tl.constexpr,
    PER_BYTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert, begin, end = locate(tl.program_id(0), starts, ids, slots, experts, first, capacity, ROWS)
    if begin >= end:
        return
    slot, live = slots_of(begin, end, order, ROWS)
    slot, live, width = slot[:, None], live[:, None], stored_width * PER_BYTE
    factor = 1.0 if calibrated is None else calibrated_scale(calibrated, calibrated_count, expert)
    for left in range(0, stored_width, COLUMNS // PER_BYTE):
        byte = left + tl.arange(0, COLUMNS // PER_BYTE)[None, :]
        column = left * PER_BYTE + tl.arange(0, COLUMNS)[None, :]
        inside = live & (column < width)
        stored = tl.load(codes + slot * stored_width + byte, mask=live & (byte < stored_width), other=0)
        scale = factor
        if scales is not None:
            address = scales + slot * tl.cdiv(width, block) + column // block
            scale *= scale_values(tl.load(address, mask=inside, other=0))
        tl.store(out + slot * width + column, levels(stored, ELEMENT) * scale, mask=inside)


def decode(
    codes: Tensor,
    scales: Tensor | None,
    scheme: Scheme,
    calibrated: Tensor | None,
    groups: Groups,
    dtype: torch.dtype,
) -> Rows:
    """What the rows that have an expert stand for."""
    per_byte = codes_per_byte(scheme.element)
    width = codes.shape[1] * per_byte
    out, tile = codes.new_empty(len(codes), width, dtype=dtype), whole_row_tile(width)
    _decode[(groups.row_tiles(tile["ROWS"]),)](
        *(codes, loadable(scales), calibrated, out),
        **groups.arguments(),
        calibrated_count=0 if calibrated is None else len(calibrated),
        block=scheme.block or width,
        stored_width=codes.shape[1],
        ELEMENT=scheme.element,
        PER_BYTE=per_byte,
        **tile,
    )
    return Rows(out)

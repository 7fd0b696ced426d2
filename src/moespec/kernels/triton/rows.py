"""Kernels that stream rows: to the experts, back from them, and into int8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .numbers import INFINITY
from .tiles import cdiv, row_tile


@triton.jit
def _tile(width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows and columns."""
    across = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return row, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)


def _grid(rows: int, width: int) -> tuple[int]:
    tile = row_tile(width)
    return (cdiv(rows, tile["ROWS"]) * cdiv(width, tile["COLUMNS"]),)


@triton.jit(do_not_specialize=["tokens", "k"])
def _scatter_rows(
    x: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    k: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = _tile(width, ROWS, COLUMNS)
    inside = (token < tokens)[:, None] & (column < width)[None, :]
    values = tl.load(x + token[:, None] * width + column[None, :], mask=inside)
    for slot in range(k):
        row = tl.load(index + token * k + slot, mask=token < tokens, other=-1).to(tl.int64)
        tl.store(out + row[:, None] * width + column[None, :], values, mask=inside & (row >= 0)[:, None])


def scatter_rows(x: Tensor, index: Tensor, out: Tensor) -> Tensor:
    """Copy each token's row to the rows of `out` that its slots name."""
    tokens, width = x.shape
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]
    _scatter_rows[_grid(tokens, width)](
        x.view(bits), index, out.view(bits), tokens, index.shape[1], width, **row_tile(width)
    )
    return out


@triton.jit(do_not_specialize=["tokens", "k", "low", "high", "known", "by_slot", "weighted"])
def _combine(
    rows: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    k: tl.tensor,
    width: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    known: tl.tensor,
    by_slot: tl.tensor,
    weighted: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Keys from `low` to `high` have a row. One below -1, or from `known` on, makes its token NaN.

    Combine ignores the index of a slot whose weight is 0. Experts, which goes `by_slot`, reads every id.
    """
    token, column = _tile(width, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    # Eight slots at a time, so that their loads are in flight together.
    for first in range(0, k, 8):
        place = first + tl.arange(0, 8)[None, :]
        slot = token[:, None] * k + place
        present = (token < tokens)[:, None] & (place < k)
        key = tl.load(keys + slot, mask=present, other=-1)
        weight = tl.where(weighted != 0, tl.load(weights + slot, mask=present, other=0), 1.0)
        read = (by_slot != 0) | (weight != 0)
        live = read & (key >= low) & (key < high)
        weight = tl.where(read & ((key < -1) | (key >= known)), float("nan"), tl.where(live, weight, 0.0))
        row = tl.where(by_slot != 0, slot, key.to(tl.int64))
        address = rows + row[:, :, None] * width + column[None, None, :]
        values = tl.load(address, mask=live[:, :, None] & (column < width)[None, None, :], other=0)
        total += tl.sum(values.to(tl.float32) * weight[:, :, None], axis=1)

    offset = token[:, None] * width + column[None, :]
    inside = (token < tokens)[:, None] & (column < width)[None, :]
    if residual is not None:
        total += tl.load(residual + offset, mask=inside, other=0).to(tl.float32)
    tl.store(out + offset, total, mask=inside)


def combine_rows(rows: Tensor, weights: Tensor, index: Tensor, residual: Tensor | None = None) -> Tensor:
    """The weighted sum of the rows that each token's slots name."""
    (tokens, k), width = index.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    _combine[_grid(tokens, width)](
        rows,
        weights,
        index,
        residual,
        out,
        tokens,
        k,
        width,
        0,
        len(rows),
        len(rows),
        0,
        1,
        **row_tile(width),
    )
    return out


def combine_slots(
    rows: Tensor,
    weights: Tensor,
    ids: Tensor,
    held: range,
    experts: int,
    dtype: torch.dtype,
    *,
    weighted: bool,
) -> Tensor:
    """The same for one row a slot, which was written only if the slot's expert is among those `held`."""
    (tokens, k), width = ids.shape, rows.shape[1]
    out = rows.new_empty(tokens, width, dtype=dtype)
    _combine[_grid(tokens, width)](
        *(rows, weights, ids, None, out, tokens, k, width, held.start, held.stop, experts, 1, int(weighted)),
        **row_tile(width),
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _quantize_rows(
    rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    peaks = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = (row < count)[:, None] & (column < width)
        values = tl.load(rows + row[:, None] * width + column, mask=inside, other=0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.where(values == values, tl.abs(values), INFINITY))
    # The operator / is approximate on a GPU, and would miss the scale of a row that peaks at 127.
    scale = tl.div_rn(tl.max(peaks, axis=1), 127.0)
    tl.store(scales + row, scale, mask=row < count)

    divisor = tl.where(scale > 0, scale, 1.0)[:, None]
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = (row < count)[:, None] & (column < width)
        values = tl.load(rows + row[:, None] * width + column, mask=inside, other=0).to(tl.float32)
        quotient = tl.minimum(tl.div_rn(tl.abs(values), divisor), 127.0)
        whole = tl.floor(quotient)
        code = tl.where(quotient - whole >= 0.5, whole + 1, whole).to(tl.int32)
        tl.store(codes + row[:, None] * width + column, tl.where(values < 0, -code, code), mask=inside)


def quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 codes, and a scale a row. A zero row gets zero for both."""
    count, width = rows.shape
    codes, scales = torch.empty_like(rows, dtype=torch.int8), rows.new_empty(count, dtype=torch.float32)
    tile = row_tile(width)
    _quantize_rows[(cdiv(count, tile["ROWS"]),)](rows, codes, scales, count, width, **tile)
    return codes, scales

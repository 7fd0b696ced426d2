"""The norm after each expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .groups import GROUP_SIZES, Groups, locate, slots_of
from .numbers import nan_unless_finite
from .tiles import whole_row_tile


@triton.jit(do_not_specialize=GROUP_SIZES)
def _normalize(
    rows: tl.tensor,
    gamma: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    first: tl.tensor,
    capacity: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert, begin, end = locate(tl.program_id(0), starts, ids, slots, experts, first, capacity, ROWS)
    if begin >= end:
        return
    slot, live = slots_of(begin, end, order, ROWS)
    origin, live, lane = slot[:, None] * width, live[:, None], tl.arange(0, COLUMNS)[None, :]
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for left in range(0, width, COLUMNS):
        y = tl.load(rows + origin + left + lane, mask=live & (left + lane < width), other=0).to(tl.float32)
        squares += y * y
    mean_square = tl.div_rn(nan_unless_finite(tl.sum(squares, axis=1, keep_dims=True)), width * 1.0)
    factor = tl.div_rn(1.0, tl.sqrt_rn(mean_square + epsilon))

    for left in range(0, width, COLUMNS):
        column = left + lane
        y = tl.load(rows + origin + column, mask=live & (column < width), other=0).to(tl.float32)
        gain = tl.load(gamma + expert.to(tl.int64) * width + column, mask=column < width, other=0)
        tl.store(out + origin + column, y * factor * gain, mask=live & (column < width))


def normalize(rows: Tensor, groups: Groups, gamma: Tensor, epsilon: float) -> Tensor:
    """Each slot's row over its root mean square, times its expert's gain. Other rows are left unwritten."""
    out, width = torch.empty_like(rows), rows.shape[1]
    tile = whole_row_tile(width)
    _normalize[(groups.row_tiles(tile["ROWS"]),)](
        rows, gamma, out, **groups.arguments(), width=width, epsilon=float(epsilon), **tile
    )
    return out

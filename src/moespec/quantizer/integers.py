"""Symmetric integer codes for a matrix [N, K], in blocks along its rows.

At 4 bits, the nearest code is not the best. The product matters and the weights do not, so the error is
steered away from the directions in which inputs are expected to be large.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, repeat

import torch

from moespec.checkpoint_formats import INTEGER_BLOCKS
from .directions import mean_directions, own_directions

Tensor = torch.Tensor

# By bits. Either way the scales cost a quarter of a bit, and blocks of 32 would slow the kernels by a sixth.
DEFAULT_BLOCK_SIZES = {4: 64, 8: 128}
# The levels to which the search tries to send a block's peak. The last level is -8, so most of them clip it.
_PEAK_LEVELS = (-7.3, -7.85, -8.4, -9.0)
# A scale that served one column alone would spoil the others, which are to make up for that column.
_MOST_IMPORTANCE = 16.0
# Of a row with feedback, over its size. Normal values come to about 0.1.
_MOST_ERROR = 0.22
_ROWS_AT_ONCE = 1024
# Columns that are rounded together cannot make up for each other, so the most important go nearly alone.
_FIRST_GROUPS, _GROUP = (1, 1, 1, 1, 2, 2, 4, 4, 16, 32), 64


def fitting_block(wanted: int, *widths: int) -> int:
    """The largest block size up to `wanted` that divides every width, or 0 if none does."""
    return max((b for b in INTEGER_BLOCKS if b <= wanted and not any(w % b for w in widths)), default=0)


def expert_codes(
    read: Callable[[int], Tensor],
    experts: int,
    bits: int,
    block_size: int,
    gating: str | None = None,
    known: Mapping[int, Tensor] | None = None,
    byte_scale_type: torch.dtype = torch.float32,
) -> Iterator[tuple[Tensor, Tensor]]:
    """The codes and scales of each matrix of a stack, which is read one at a time.

    First matrices have a `gating`. `known` has, for some experts, a few inputs that they are sure to meet.
    """
    mean = mean_directions(map(read, range(experts)), gating) if gating and bits == 4 else None
    for expert, rows in enumerate(map(read, range(experts))):
        if bits == 8:
            parts = rows.split(_ROWS_AT_ONCE // 4)
            yield _joined(nearest_bytes(part, block_size, byte_scale_type) for part in parts)
            continue
        inputs = [known[expert]] if known and expert in known else []
        # The second matrix's own directions say next to nothing of its inputs.
        inputs += [] if mean is None else [mean, own_directions(rows)]
        yield fitted_nibbles(rows, block_size, torch.cat(inputs) if inputs else None)


def nearest_bytes(rows: Tensor, block_size: int, scale_type: torch.dtype) -> tuple[Tensor, Tensor]:
    """uint8 codes [N, K] and scales [N, blocks]. A `block_size` of 0 makes a row one block."""
    blocks = rows.float().contiguous().unflatten(-1, (-1, block_size or rows.shape[-1]))
    scales = (_signed_peaks(blocks, -1) / -128).to(scale_type)
    levels = torch.div(blocks, _divisor(scales.float())).round_().clamp_(-128, 127)
    return levels.add_(128).to(torch.uint8).flatten(-2), scales.squeeze(-1)


def rounded_to_bytes(rows: Tensor, block_size: int, scale_type: torch.dtype) -> Tensor:
    """The values that the codes of `nearest_bytes` stand for."""
    codes, scales = nearest_bytes(rows, block_size, scale_type)
    levels = torch.unflatten(codes.float(), -1, (scales.shape[-1], -1)).sub_(128)
    return levels.mul_(scales[..., None].float()).flatten(-2)


def fitted_nibbles(rows: Tensor, block_size: int, inputs: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """uint8 codes [N, K / 2], low nibble first, and bfloat16 scales [N, blocks].

    The codes keep `|error|^2 + |error @ inputs.T|^2` small, where `inputs` is a few rows [R, K].
    """
    width = rows.shape[1]
    inputs = torch.empty(0, width) if inputs is None else inputs
    feedback = _Feedback(inputs, block_size or width)
    return _joined(_fit(part, feedback) for part in rows.split(_ROWS_AT_ONCE))


def _joined(parts: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    codes, scales = zip(*parts, strict=True)
    return torch.cat(codes), torch.cat(scales)


class _Feedback:
    """Rounds columns group by group. Each group first moves so as to cancel the error so far on `inputs`.

    This is GPTQ's rule for the Hessian `I + inputs.T @ inputs`, whose low rank makes it cheap at any width.
    """

    def __init__(self, inputs: Tensor, block_size: int) -> None:
        self.inputs, self.block_size = inputs, block_size
        self.importance = 1 + inputs.square().sum(0)
        self._groups = list(self._plan()) if len(inputs) else []

    def _plan(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each group's columns, its part of the inputs, and how far it moves for a unit of error on them."""
        left = self.importance.argsort(descending=True, stable=True)
        wide = self.inputs.double()
        remaining = torch.eye(len(wide), dtype=wide.dtype) + wide @ wide.T
        sizes = chain(_FIRST_GROUPS, repeat(_GROUP))
        while len(left):
            size = next(sizes)
            columns, left = left[:size], left[size:]
            own = wide[:, columns]
            yield columns, own.float(), torch.linalg.solve(remaining, own).T.float()
            remaining -= own @ own.T

    def levels(self, columns: Tensor, scales: Tensor) -> Tensor:
        """Of `columns` [K, N], with `scales` [blocks, N]."""
        divisors = _divisor(scales)
        if not self._groups:
            return _nearest(columns.unflatten(0, (len(scales), -1)) / divisors[:, None]).flatten(0, 1)
        levels, error = torch.empty_like(columns), torch.zeros(len(self.inputs), columns.shape[1])
        for group, inputs, gains in self._groups:
            values, blocks = columns.index_select(0, group), group // self.block_size
            found = _nearest(values.addmm(gains, error, alpha=-1).div_(divisors.index_select(0, blocks)))
            levels.index_copy_(0, group, found)
            error.addmm_(inputs, found.mul_(scales.index_select(0, blocks)).sub_(values))
        return levels


def _fit(rows: Tensor, feedback: _Feedback) -> tuple[Tensor, Tensor]:
    # With the columns along the first axis, every sum runs over whole vectors.
    columns = rows.T.contiguous().to(torch.float32, copy=True)
    blocks = columns.unflatten(0, (-1, feedback.block_size))
    # In units of each row's peak, no square leaves the range of float32.
    peaks = _signed_peaks(blocks, 1)
    unit = peaks.abs().amax(0)
    columns /= _divisor(unit)
    peaks /= _divisor(unit)

    importance = feedback.importance.clamp(max=_MOST_IMPORTANCE).view(len(blocks), 1, -1)
    scales = torch.cat([_search(*each) for each in zip(blocks, peaks, importance, strict=True)])
    levels = feedback.levels(columns, scales)

    codes = levels[0::2].add(levels[1::2], alpha=16).add_(8 + 16 * 8).to(torch.int16).to(torch.uint8)

    # Clipping and least squares both shrink a row. Unlike noise, that adds up over experts and layers.
    values = levels.view_as(blocks).mul_(scales[:, None]).view_as(columns)
    wanted, got = feedback.inputs @ columns, feedback.inputs @ values
    rounded, kept, energy = values.square().sum(0), values.mul_(columns).sum(0), columns.square_().sum(0)
    growth = (energy + wanted.square().sum(0)) / _divisor(kept + (wanted * got).sum(0))
    scales *= growth.clamp_(0.97, 1.03) * unit
    codes, scales = codes.T.contiguous(), scales.T.to(torch.bfloat16).contiguous()

    # Feedback may move a row far, above all where it counts on a column that is already at the last level.
    if len(feedback.inputs) and (astray := rounded - 2 * kept + energy > _MOST_ERROR**2 * energy).any():
        weaker = feedback.inputs / 2 if feedback.importance.max() > 2 else None
        codes[astray], scales[astray] = fitted_nibbles(rows[astray], feedback.block_size, weaker)
    return codes, scales


def _search(block: Tensor, peaks: Tensor, importance: Tensor) -> Tensor:
    """The scale [1, N] of a block [B, N] that leaves the least weighted error after least squares."""
    relative, levels, work = block / _divisor(peaks), torch.empty_like(block), torch.empty_like(block)
    products, energies = torch.empty(2, len(_PEAK_LEVELS), 1, block.shape[1])
    for level, product, energy in zip(_PEAK_LEVELS, products, energies, strict=True):
        _nearest(torch.mul(relative, level, out=levels))
        torch.mm(importance, torch.mul(levels, relative, out=work), out=product)
        torch.mm(importance, levels.square_(), out=energy)
    scales = products / energies.clamp_(min=1)
    gains = scales * products
    best: Tensor = scales.where(gains == gains.amax(0), torch.inf).amin(0)
    return best * peaks


def _signed_peaks(blocks: Tensor, axis: int) -> Tensor:
    """There is one more negative level than positive, so a scale's sign sends the peak there."""
    low, high = blocks.amin(axis, keepdim=True), blocks.amax(axis, keepdim=True)
    return low.where(-low > high, high)


def _nearest(values: Tensor) -> Tensor:
    return values.round_().clamp_(-8, 7)


def _divisor(scales: Tensor) -> Tensor:
    return scales.where(scales != 0, 1)

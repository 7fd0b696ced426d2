"""Guessing from an expert's first matrices alone in which directions their inputs are large.

Each guess is a few rows [R, K], as `fitted_nibbles` takes them. A wrong one costs little, since it takes
only R of K freedoms.
"""

from collections.abc import Iterable

import torch

Tensor = torch.Tensor

_TINY = 1e-30
_OWN_DIRECTIONS = 16
# These two are lengths, where an input in no special direction has the length 1 in every direction.
_OWN_GAIN, _MEAN_LENGTH = 0.3, 5.0
_ROWS_FOR_MEAN = 1 << 14


def own_directions(rows: Tensor) -> Tensor:
    """The strongest singular directions, since training stretches a matrix along the inputs that it sees."""
    count = min(_OWN_DIRECTIONS, min(rows.shape) // 16)
    low, high = rows.aminmax()
    rows = rows.to(torch.float32, copy=True).div_(max(-float(low), float(high), _TINY))
    basis = rows[torch.linspace(0, len(rows) - 1, count).long()]
    for _ in range(2):
        basis = torch.linalg.qr((basis @ rows.T @ rows).T).Q.T
    images = basis @ rows.T
    mean_energy = (rows.norm().square() / min(rows.shape)).clamp(min=_TINY)
    directions: Tensor = _OWN_GAIN * (images @ images.T / mean_energy) @ basis
    return directions


def mean_directions(matrices: Iterable[Tensor], gating: str) -> Tensor:
    """A layer's inputs have a large mean. It reads only as many of the experts' `matrices` as it needs.

    Gates use that mean as a negative bias, so their mean row points along it, but with its peaks flattened.
    Powers of that row restore them.
    """
    sums, count = [], 0
    for rows in matrices:
        gates = rows[
            {"concat": slice(len(rows) // 2), "interleaved": slice(0, None, 2)}.get(gating, slice(None))
        ]
        sums.append(gates.sum(0, dtype=torch.float32))
        if (count := count + len(gates)) >= _ROWS_FOR_MEAN:
            break
    mean = torch.stack(sums).sum(0).nan_to_num(0, 0, 0)
    mean /= mean.abs().max().clamp(min=_TINY)
    return _MEAN_LENGTH * torch.nn.functional.normalize(torch.stack([mean, mean * mean.abs(), mean**3]))

"""Holding the weights that were written against the checkpoint's.

The self-check's torch model reads what was written, so its logits cannot show a fault in the writing.
"""

import math
from collections.abc import Mapping

import torch

from .errors import ExportError
from .matrices import Matrix
from .meter import Meter, Progress
from .twin import Twin

# float16, as weights or as scales, has next to nothing below this.
_NEGLIGIBLE = 1e-6


def require_likeness(twin: Twin, stored: Mapping[str, Matrix], bits: int, tell: Progress) -> None:
    """Raise unless every value is about as near to its original as rounding to `bits` leaves it."""
    total = sum(math.prod(matrix.shape) for matrix in stored.values())
    meter = Meter(tell, "Comparing the written weights with the original ones", total, in_bytes=False)
    for name, matrix in stored.items():
        for original, written in zip(twin.matrix(name).runs(), matrix.runs(), strict=True):
            if not _is_rounding_of(written.float(), original.float(), bits):
                raise ExportError(
                    f"{name} as written differs from the original by more than {bits} bits explain"
                )
            meter.advance(original.numel())


def _is_rounding_of(written: torch.Tensor, original: torch.Tensor, bits: int) -> bool:
    """Either of two bounds will do.

    Normal values err by about 1.7 / 2^bits of their size, and 4 / 2^bits is allowed. Outliers raise that, but
    the nearest of 2^bits levels is within one step, which is 2 / 2^bits of the largest magnitude. The 4-bit
    search may put that magnitude at level 9 where the levels end at 7, and then scales a row by up to 3%,
    so there two steps are allowed.
    """
    errors = written - original
    if _energy(errors) <= (4 / 2**bits) ** 2 * _energy(original) < math.inf:
        return True
    same = (written == original) | (written.isnan() & original.isnan())
    steps = 2 if bits == 4 else 1
    allowed = steps * 2 / 2**bits * float(original.nan_to_num(0, 0, 0).abs().max())
    return bool((same | (errors.abs() <= max(allowed, _NEGLIGIBLE))).all())


def _energy(values: torch.Tensor) -> float:
    flat = values.reshape(-1)
    return float(flat @ flat)

"""Whether the disk has room for an export, and for its download."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from moespec.files import nearest_existing, require_space
from .codes import block_of
from .matrices import Matrix

# A 16-bit scale for 64 weights, or in some layers for 32.
_SCALE_BITS = 0.35


@dataclass(frozen=True)
class Room:
    """For an export to `folder`, with the `dtype` or the `bits` that the user asked for."""

    folder: Path
    dtype: torch.dtype | None = None
    bits: int | None = None

    def planned_bytes(self, experts: Iterable[Matrix], others: Iterable[Matrix] = ()) -> int:
        """About what these matrices will take."""
        bits = sum(self._bits(stack, self.dtype or stack.dtype, _SCALE_BITS) for stack in experts)
        # Under either quantiser, most of these keep 8 bits.
        least = torch.float32 if self.dtype == torch.float32 else None
        bits += sum(self._bits(matrix, least or matrix.dtype, 8 - (self.bits or 0)) for matrix in others)
        return round(bits / 8)

    def require(self, planned: int) -> None:
        require_space(self.folder, planned)

    def require_for_download(self, outlines: Sequence[Matrix], download: int, cache: Path) -> None:
        """`outlines` are the experts as the configuration has them, whose stored format is not yet known."""
        planned = self.planned_bytes(outlines)
        if not (self.bits or self.dtype):
            planned = min(planned, download)
        require_space(cache, download)
        is_one_disk = nearest_existing(cache).stat().st_dev == nearest_existing(self.folder).stat().st_dev
        self.require(planned + download * is_one_disk)

    def _bits(self, matrix: Matrix, as_floats: torch.dtype, extra: float) -> float:
        """`extra` is what a weight takes beyond the quantiser's own bits."""
        if self.bits:
            return math.prod(matrix.shape) * (self.bits + extra)
        if matrix.ndim > 2 and not self.dtype:
            return sum(self._bits(expert, as_floats, extra) for expert in matrix)
        # An expert may have its codes the other way round, and its gate and up may differ in their format.
        ways = () if self.dtype else (matrix.parts, matrix.mT.parts)
        if parts := next((each for each in ways if all(part.coding for part in each)), None):
            return sum(math.prod(part.shape) * _coded_bits(part) for part in parts)
        return math.prod(matrix.shape) * 8 * min(as_floats.itemsize, 4)


def _coded_bits(matrix: Matrix) -> float:
    """Of one weight, with its share of a scale and a zero point."""
    assert matrix.coding is not None
    coding, (rows, columns) = matrix.coding, matrix.shape[-2:]
    down, across = block_of(coding)
    per_block = 8 * (coding.scale_dtype.itemsize + coding.has_zeros)
    return int(coding.attrs["bits"]) + per_block / ((down or rows) * (across or columns))

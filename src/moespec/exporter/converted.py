"""Matrices that are computed from others as they are read."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch

from .matrices import ALL, Matrix

Tensor = torch.Tensor


class ByRows(Matrix):
    """A conversion in which each row comes from the same row of the source."""

    def __init__(
        self, source: Matrix, shape: Sequence[int], dtype: torch.dtype, convert: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(shape, dtype)
        self.source, self.convert = source, convert

    def read(self, rows: slice = ALL) -> Tensor:
        return self.convert(self.source.read(rows))


class AsWhole(ByRows):
    """A conversion that needs all of its source, as a transposition does."""

    def read(self, rows: slice = ALL) -> Tensor:
        return _converted(self) if rows == ALL else _converted(self)[rows]


# A matrix is read a few rows at a time, from its codes, scales and zero points.
@lru_cache(maxsize=4)
def _converted(matrix: AsWhole) -> Tensor:
    return matrix.convert(matrix.source.read())

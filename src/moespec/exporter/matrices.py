"""Weights that are read only when asked for, and only as far as asked.

A `Matrix` is one matrix, or a stack of them with one for each expert. A checkpoint's vectors have the same
interface. Taking an expert, transposing, joining and stacking read nothing.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any

import torch

ALL = slice(None)
# Small enough to stay in the cache while it is converted.
_RUN_ELEMENTS = 1 << 18

Tensor = torch.Tensor


@dataclass(frozen=True)
class Coding:
    """How a quantised matrix is stored, in the terms of spec/quantization.md."""

    attrs: Mapping[str, Any]
    """`bits`, and whichever of `weight_type`, `block_rows` and `block_size` select the format."""
    scale_dtype: torch.dtype
    has_zeros: bool = False


@dataclass(frozen=True)
class Coded:
    """One quantised matrix [N, K], in the standard's layout."""

    codes: Tensor
    """uint8 [N, K * bits / 8]."""
    scales: Tensor
    """[blocks down, blocks across]. Each of the matrix's `parts` has blocks of its own."""
    zeros: Tensor | None = None
    """uint8, in the shape of the scales."""
    tensor_scales: Tensor | None = None
    """float32, one for each of the matrix's `parts`."""


class Matrix(ABC):
    """`dtype` is that of `read`'s values. It is float32 for a quantised matrix, which has a `coding`."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, coding: Coding | None = None) -> None:
        self.shape, self.dtype, self.coding = tuple(shape), dtype, coding

    @abstractmethod
    def read(self, rows: slice = ALL) -> Tensor:
        """The values of a run along the first axis, on the CPU. The caller must not write to them."""

    def coded(self) -> Coded | None:
        """The codes of a single matrix, if it has a `coding`. Of a stack, ask each expert."""
        return None

    def __getitem__(self, expert: int) -> "Matrix":
        """One of a stack. A subclass with codes, or one that can read less than an expert, overrides this."""
        return _OneOf(self, range(len(self))[expert])

    @property
    def mT(self) -> "Matrix":
        """With the last two axes swapped. It has no `coding`, but transposing it again gives this back."""
        return _Transposed(self)

    @property
    def parts(self) -> Sequence["Matrix"]:
        """The matrices, such as gate and up, whose rows a single matrix joins."""
        return (self,)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Matrix"]:
        return (self[index] for index in range(len(self)))

    def runs(self) -> Iterator[Tensor]:
        """All the values, in order, as small runs of whole rows of one matrix."""
        if self.ndim > 2:
            for matrix in self:
                yield from matrix.runs()
        else:
            step = max(16, _RUN_ELEMENTS // max(1, math.prod(self.shape[1:])))
            for start in range(0, len(self), step):
                yield self.read(slice(start, min(start + step, len(self))))


class InMemory(Matrix):
    def __init__(self, values: Tensor) -> None:
        super().__init__(values.shape, values.dtype)
        self._values = values.detach()

    def read(self, rows: slice = ALL) -> Tensor:
        return (self._values if rows == ALL else self._values[rows]).cpu()

    def __getitem__(self, expert: int) -> Matrix:
        return InMemory(self._values[expert])

    @property
    def mT(self) -> Matrix:
        return InMemory(self._values.mT)


class Stacked(Matrix):
    """Matrices of one shape, along a new first axis. It has a `coding` if they all have the same."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        _require_equal("stacked", [matrix.shape for matrix in matrices])
        super().__init__((len(matrices), *matrices[0].shape), *_in_common(matrices))
        self._matrices = matrices

    def read(self, rows: slice = ALL) -> Tensor:
        return torch.stack([matrix.read().to(self.dtype) for matrix in self._matrices[rows]])

    def __getitem__(self, expert: int) -> Matrix:
        return self._matrices[expert]

    @property
    def mT(self) -> Matrix:
        return Stacked([matrix.mT for matrix in self._matrices]) if self.ndim > 2 else super().mT


class Joined(Matrix):
    """The rows of several matrices, one after another. It has a `coding` if they all have the same."""

    def __init__(self, parts: Sequence[Matrix]) -> None:
        _require_equal("joined", [part.shape[1:] for part in parts])
        super().__init__((sum(map(len, parts)), *parts[0].shape[1:]), *_in_common(parts))
        self._parts = [piece for part in parts for piece in part.parts]

    @property
    def parts(self) -> Sequence[Matrix]:
        return self._parts

    def read(self, rows: slice = ALL) -> Tensor:
        start, stop, _ = rows.indices(len(self))
        pieces = [
            part.read(slice(max(start - first, 0), min(stop - first, len(part)))).to(self.dtype)
            for part, first in zip(self._parts, accumulate(map(len, self._parts), initial=0), strict=False)
            if start < first + len(part) and first < stop
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def coded(self) -> Coded | None:
        if self.coding is None:
            return None
        fields = zip(*(vars(part.coded()).values() for part in self._parts), strict=True)
        joined: list[Any] = [None if field[0] is None else torch.cat(field) for field in fields]
        return Coded(*joined)


class _OneOf(Matrix):
    def __init__(self, stack: Matrix, index: int) -> None:
        super().__init__(stack.shape[1:], stack.dtype)
        self._stack, self._index = stack, index

    def read(self, rows: slice = ALL) -> Tensor:
        return self._stack.read(slice(self._index, self._index + 1))[0][rows]

    def runs(self) -> Iterator[Tensor]:
        return InMemory(self.read()).runs()


class _Transposed(Matrix):
    def __init__(self, matrix: Matrix) -> None:
        *leading, rows, columns = matrix.shape
        super().__init__((*leading, columns, rows), matrix.dtype)
        self._matrix = matrix

    def read(self, rows: slice = ALL) -> Tensor:
        return self._matrix.read(rows).mT if self.ndim > 2 else self._matrix.read().mT[rows]

    def __getitem__(self, expert: int) -> Matrix:
        return self._matrix[expert].mT if self.ndim > 2 else super().__getitem__(expert)

    @property
    def mT(self) -> Matrix:
        return self._matrix

    def runs(self) -> Iterator[Tensor]:
        # Each row needs all of the matrix, so that is read once.
        return super().runs() if self.ndim > 2 else InMemory(self.read()).runs()


def _require_equal(how: str, shapes: Sequence[tuple[int, ...]]) -> None:
    for shape in shapes:
        if shape != shapes[0]:
            raise ValueError(f"sizes {list(shapes[0])} and {list(shape)} cannot be {how}")


def _in_common(matrices: Sequence[Matrix]) -> tuple[torch.dtype, Coding | None]:
    coding = matrices[0].coding
    dtypes = {matrix.dtype for matrix in matrices}
    if len(dtypes) > 1 and not all(each.is_floating_point and each.itemsize > 1 for each in dtypes):
        raise ValueError(f"they mix {' and '.join(sorted(map(str, dtypes)))}")
    dtype = reduce(torch.promote_types, dtypes)
    return dtype, coding if all(matrix.coding == coding for matrix in matrices) else None

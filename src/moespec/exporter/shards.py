"""The files of a checkpoint's weights, as tensors that are read on demand."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from .errors import ExportError
from .matrices import ALL, Matrix


class Raw(Matrix):
    """A tensor that lies in a file. It is read, not mapped, so the process never holds more than it uses."""

    def __init__(self, path: Path, offset: int, shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(shape, dtype)
        self._path, self._offset = path, offset
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def read(self, rows: slice = ALL) -> torch.Tensor:
        start, stop, _ = rows.indices(len(self) if self.shape else 1)
        count = max(stop - start, 0)
        data = torch.empty(count * self._row_bytes, dtype=torch.uint8)
        with self._path.open("rb") as file:
            file.seek(self._offset + start * self._row_bytes)
            if file.readinto(data.numpy().data) != len(data):
                raise ExportError(f"{self._path} became shorter during the export")
        return data.view(self.dtype).reshape((count, *self.shape[1:]) if self.shape else ())

    def __getitem__(self, expert: int) -> "Raw":
        offset = self._offset + range(len(self))[expert] * self._row_bytes
        return Raw(self._path, offset, self.shape[1:], self.dtype)

"""Writing matrices to the external data file, a slice at a time."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir
import torch

from moespec.runtime.folder import DATA_FILE
from .errors import ExportError
from .matrices import InMemory, Matrix
from .shards import Raw

# onnxruntime maps a tensor instead of reading it when its offset suits the system: 64 KiB suits all.
_MAPPED_ALIGNMENT = 1 << 16
_SMALL_ALIGNMENT = 64

_ONNX_TYPES = {
    torch.float32: ir.DataType.FLOAT,
    torch.float16: ir.DataType.FLOAT16,
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.uint8: ir.DataType.UINT8,
    torch.float8_e4m3fn: ir.DataType.FLOAT8E4M3FN,
    torch.int8: ir.DataType.INT8,
}


class DataFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def add(
        self, name: str, matrix: Matrix | torch.Tensor, dtype: torch.dtype = torch.float32
    ) -> ir.ExternalTensor:
        def narrowed(piece: torch.Tensor) -> torch.Tensor:
            stored = piece.to(dtype)
            if dtype != piece.dtype and dtype != torch.float32 and (stored.isinf() & piece.isfinite()).any():
                raise ExportError(f"{name} has values beyond the range of {dtype}")
            return stored

        runs = (matrix if isinstance(matrix, Matrix) else InMemory(matrix)).runs()
        return self.write(name, dtype, matrix.shape, map(narrowed, runs))

    def add_stacks(
        self, name: str, count: int, pieces: Iterable[Mapping[str, torch.Tensor]]
    ) -> dict[str, ir.ExternalTensor]:
        """Several stacks of `count` at once, such as codes and scales, from one expert's at a time."""
        stacks: dict[str, ir.ExternalTensor] = {}
        end = self._file.tell()
        for index, piece in enumerate(pieces):
            for part, values in piece.items():
                if index == 0:
                    stacks[part], end = _placed(f"{name}.{part}", values.dtype, (count, *values.shape), end)
                self._file.seek((stacks[part].offset or 0) + index * values.nbytes)
                self._file.write(_bytes_of(values))
        self._file.seek(end)
        return stacks

    def write(
        self, name: str, dtype: torch.dtype, shape: Sequence[int], pieces: Iterable[torch.Tensor]
    ) -> ir.ExternalTensor:
        tensor, end = _placed(name, dtype, shape, self._file.tell())
        self._file.write(bytes(end - tensor.nbytes - self._file.tell()))
        for piece in pieces:
            self._file.write(_bytes_of(piece))
        return tensor

    def read_back(self, tensor: ir.ExternalTensor) -> Matrix:
        """What was written, as it lies in the file."""
        self._file.flush()
        dtype = next(ours for ours, theirs in _ONNX_TYPES.items() if theirs == tensor.dtype)
        return Raw(Path(self._file.name), tensor.offset or 0, tensor.shape.numpy(), dtype)


def _placed(name: str, dtype: torch.dtype, shape: Sequence[int], after: int) -> tuple[ir.ExternalTensor, int]:
    """A tensor at the next offset that suits it, and where it ends."""
    length = math.prod(shape) * dtype.itemsize
    offset = after + -after % (_MAPPED_ALIGNMENT if length >= _MAPPED_ALIGNMENT else _SMALL_ALIGNMENT)
    tensor = ir.ExternalTensor(
        DATA_FILE, offset, length, _ONNX_TYPES[dtype], shape=ir.Shape(shape), name=name
    )
    return tensor, offset + length


def _bytes_of(values: torch.Tensor) -> memoryview:
    return values.reshape(-1).contiguous().view(torch.uint8).numpy().data


def reshaped(tensor: ir.ExternalTensor, name: str, shape: Sequence[int]) -> ir.ExternalTensor:
    """The same bytes of the file under another shape."""
    return ir.ExternalTensor(
        tensor.location, tensor.offset, tensor.length, tensor.dtype, shape=ir.Shape(shape), name=name
    )


def as_one_expert(matrix: ir.ExternalTensor, rows: slice) -> ir.ExternalTensor:
    """A run of a matrix's rows, where it lies in the file, as a stack of one."""
    (count, columns), taken = matrix.shape.numpy(), rows.stop - rows.start
    row_bytes = matrix.nbytes // count
    offset, shape = (matrix.offset or 0) + rows.start * row_bytes, ir.Shape([1, taken, columns])
    name = f"{matrix.name}.from{rows.start}" if rows.start else f"{matrix.name}.stack"
    return ir.ExternalTensor(matrix.location, offset, taken * row_bytes, matrix.dtype, shape=shape, name=name)

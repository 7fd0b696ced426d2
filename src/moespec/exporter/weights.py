"""Writing matrices to the external data file, a slice at a time."""

import math
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import onnx_ir as ir
import torch

from moespec.runtime.folder import DATA_FILE
from .errors import ExportError
from .matrices import InMemory, Matrix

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

    def write(
        self, name: str, dtype: torch.dtype, shape: Sequence[int], pieces: Iterable[torch.Tensor]
    ) -> ir.ExternalTensor:
        length = math.prod(shape) * dtype.itemsize
        alignment = _MAPPED_ALIGNMENT if length >= _MAPPED_ALIGNMENT else _SMALL_ALIGNMENT
        self._file.write(bytes(-self._file.tell() % alignment))
        offset = self._file.tell()
        for piece in pieces:
            self._file.write(piece.reshape(-1).contiguous().view(torch.uint8).numpy().data)
        return ir.ExternalTensor(
            DATA_FILE, offset, length, _ONNX_TYPES[dtype], shape=ir.Shape(shape), name=name
        )


def reshaped(tensor: ir.ExternalTensor, name: str, shape: Sequence[int]) -> ir.ExternalTensor:
    """The same bytes of the file under another shape."""
    return ir.ExternalTensor(
        tensor.location, tensor.offset, tensor.length, tensor.dtype, shape=ir.Shape(shape), name=name
    )

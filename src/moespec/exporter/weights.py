"""Writing matrices to the external data file, a slice at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

import onnx_ir as ir
import torch

from moespec.runtime.folder import DATA_FILE
from . import turned
from .errors import ExportError
from .quantize import Quantizer

# onnxruntime maps a tensor instead of reading it when its offset suits the system: 64 KiB suits all.
_MAPPED_ALIGNMENT = 1 << 16
_SMALL_ALIGNMENT = 64
_SLICE_ELEMENTS = 1 << 18

_ONNX_TYPES = {
    torch.float32: ir.DataType.FLOAT,
    torch.float16: ir.DataType.FLOAT16,
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.uint8: ir.DataType.UINT8,
    torch.int8: ir.DataType.INT8,
}


class DataFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def add(self, name: str, matrix: torch.Tensor, dtype: torch.dtype = torch.float32) -> ir.ExternalTensor:
        def narrowed(piece: torch.Tensor) -> torch.Tensor:
            stored = piece.to(dtype)
            if dtype != piece.dtype and dtype != torch.float32 and (stored.isinf() & piece.isfinite()).any():
                raise ExportError(f"{name} has values beyond the range of {dtype}")
            return stored

        return self._write(name, dtype, matrix.shape, map(narrowed, _slices(matrix)))

    def add_quantized(
        self, name: str, matrix: torch.Tensor, quantizer: Quantizer
    ) -> tuple[ir.ExternalTensor, ir.ExternalTensor]:
        """Codes and scales."""
        scales: list[torch.Tensor] = []

        def encoded(piece: torch.Tensor) -> torch.Tensor:
            codes, piece_scales = _encoded(name, piece, quantizer.encode)
            scales.append(piece_scales)
            return codes

        *leading, width = matrix.shape
        shape = (*leading, width * quantizer.bits // 8)
        codes = self._write(f"{name}.codes", torch.uint8, shape, map(encoded, _slices(matrix)))
        return codes, self._write(f"{name}.scales", torch.float32, (*leading, scales[0].shape[-1]), scales)

    def add_turned(self, name: str, matrix: torch.Tensor) -> tuple[ir.ExternalTensor, ir.ExternalTensor]:
        """Codes [K, N] and scales [N] of a matrix [N, K]."""
        pieces = [_encoded(name, piece, turned.encode) for piece in _slices(matrix)]
        codes, scales = (torch.cat(parts) for parts in zip(*pieces, strict=True))
        return self.add(f"{name}.columns", codes.T, torch.int8), self.add(f"{name}.column_scales", scales)

    def _write(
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


def _encoded(
    name: str, rows: torch.Tensor, encode: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
) -> tuple[torch.Tensor, torch.Tensor]:
    codes, scales = encode(rows.float())
    if not scales.isfinite().all():
        raise ExportError(f"{name} has values that are not finite, so it cannot be quantised")
    return codes, scales


def _slices(matrix: torch.Tensor) -> Iterator[torch.Tensor]:
    """Runs of whole rows, in order, each small enough to stay in the cache while it is converted."""
    if matrix.ndim > 2:
        for part in matrix:
            yield from _slices(part)
    else:
        for rows in matrix.split(max(16, _SLICE_ELEMENTS // math.prod(matrix.shape[1:]))):
            yield rows.cpu()

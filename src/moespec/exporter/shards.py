"""The files of a checkpoint's weights, as tensors that are read on demand."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch

from moespec.text import shorten
from .errors import ExportError, first_line
from .matrices import ALL, InMemory, Matrix

# safetensors' own limit.
_MAX_HEADER_BYTES = 100_000_000
_LFS_POINTER = b"version https://git-lfs"
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "F8_E8M0": torch.float8_e8m0fnu, "F4": torch.float4_e2m1fn_x2,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U64": torch.uint64,
    "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8, "BOOL": torch.bool, "C64": torch.complex64,
}  # fmt: skip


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
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset + start * self._row_bytes)
                if file.readinto(data.numpy().data) != len(data):
                    raise ExportError(f"{self._path} became shorter during the export")
        except OSError as error:
            raise ExportError(f"cannot read {self._path}: {error.strerror or error}") from error
        return data.view(self.dtype).reshape((count, *self.shape[1:]) if self.shape else ())

    def __getitem__(self, expert: int) -> "Raw":
        offset = self._offset + range(len(self))[expert] * self._row_bytes
        return Raw(self._path, offset, self.shape[1:], self.dtype)


def read_shard(path: Path) -> dict[str, Matrix]:
    """The tensors of a file of safetensors', or of torch's. Only its list of them is read."""
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ValueError("it is a Git LFS pointer; `git lfs pull` fetches the weights")
        return _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickled(path)
    except Exception as error:  # json and torch name a damaged file in many ways
        raise ExportError(f"cannot load {path}: {first_line(error)}") from error


def _read_pickled(path: Path) -> dict[str, Matrix]:
    """torch's older format, which is no zip archive, cannot be mapped and is read whole."""
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    if not isinstance(tensors, dict) or not all(isinstance(each, torch.Tensor) for each in tensors.values()):
        raise ValueError("it does not hold tensors by name")
    return {name: InMemory(tensor) for name, tensor in tensors.items()}


def _read_safetensors(path: Path) -> dict[str, Matrix]:
    """The library maps a whole file, and does not say where in it a tensor lies."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if 8 + length > size:
            raise ValueError("it is cut short, or is not a safetensors file")
        if length > _MAX_HEADER_BYTES:
            raise ValueError(f"its header has {length:,} bytes, more than the limit of {_MAX_HEADER_BYTES:,}")
        try:
            header = json.loads(file.read(length))
            header.pop("__metadata__", None)
        except (ValueError, AttributeError, TypeError, RecursionError):
            raise ValueError("its header is damaged, or it is not a safetensors file") from None

    tensors: dict[str, Matrix] = {}
    end = 0
    for begin, count, name, shape, dtype in sorted(_entry(*item) for item in header.items()):
        if begin != end:
            raise ValueError(f"{shorten(name, 200)} does not begin where the tensor before it ends")
        tensors[name], end = Raw(path, 8 + length + begin, shape, dtype), begin + count
    if (needed := 8 + length + end) != size:
        fault = "is cut short" if size < needed else "is too long"
        raise ValueError(f"it {fault}: it has {size:,} bytes, and its header calls for {needed:,}")
    return tensors


def _entry(name: str, entry: Any) -> tuple[int, int, str, list[int], torch.dtype]:
    """A tensor's offset, its number of bytes, and what it is."""
    match entry:
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [int(begin), int(end)]} if len(
            shape
        ) <= 64 and all(type(size) is int and 0 <= size < 2**63 for size in shape):
            if kind not in _DTYPES:
                raise ValueError(f"{shorten(name, 200)} has the unknown type {shorten(kind, 20)}")
            if kind == "F4" and shape:
                shape[-1] //= 2  # torch counts pairs
            if math.prod(shape) * _DTYPES[kind].itemsize == end - begin:
                return begin, end - begin, name, shape, _DTYPES[kind]
    raise ValueError(f"the shape and the offsets of {shorten(name, 200)} are damaged")

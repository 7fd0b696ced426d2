"""The files of a checkpoint's weights, as tensors that are read on demand."""

import math
from collections.abc import Sequence
from pathlib import Path
from zipfile import ZIP_STORED, ZipFile, is_zipfile

import torch
from safetensors import safe_open

from moespec.files import is_lfs_pointer
from moespec.text import shorten
from .errors import ExportError, first_line
from .matrices import ALL, InMemory, Matrix

# Of a file of torch's. safetensors has the same limit for its header.
_MAX_LIST_BYTES = 100_000_000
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
    """The tensors of a .safetensors file, or of one that torch saved. Their values are not read yet."""
    try:
        if is_lfs_pointer(path):
            raise ValueError("it is a Git LFS pointer; `git lfs pull` fetches the weights")
        return _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickled(path)
    except (ValueError, PermissionError, MemoryError) as error:
        raise ExportError(f"cannot load {path}: {first_line(error)}") from error
    except Exception as error:  # torch names a damaged file in many ways
        raise ExportError(f"cannot load {path}: it is cut short or damaged ({first_line(error)})") from error


def _read_pickled(path: Path) -> dict[str, Matrix]:
    """torch's older format, which is no zip archive, cannot be mapped and is read whole."""
    if is_mapped := is_zipfile(path):
        with ZipFile(path) as archive:
            for member in archive.infolist():
                # torch would map the compressed bytes, and take them for the weights.
                if member.compress_type != ZIP_STORED:
                    raise ValueError("it is a compressed zip file, which torch.save does not write")
                if member.filename.endswith(".pkl") and member.file_size > _MAX_LIST_BYTES:
                    raise ValueError(f"its list of tensors is over the limit of {_MAX_LIST_BYTES:,} bytes")
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
    if not isinstance(tensors, dict) or not all(isinstance(each, torch.Tensor) for each in tensors.values()):
        raise ValueError("it does not hold tensors by name")
    return {name: InMemory(tensor) for name, tensor in tensors.items()}


def _read_safetensors(path: Path) -> dict[str, Matrix]:
    """The library checks that the tensors follow one another, and fill the file to its end."""
    tensors: dict[str, Matrix] = {}
    offset = path.stat().st_size
    with safe_open(path, "numpy") as file:
        for name in reversed(file.offset_keys()):
            entry = file.get_slice(name)
            kind, shape = entry.get_dtype(), entry.get_shape()
            if kind == "F4" and shape[-1] % 2 == 0:
                shape[-1] //= 2  # torch counts pairs
            elif kind == "F4" or kind not in _DTYPES:
                raise ValueError(f"{shorten(name, 200)} is {kind} {shape}, which torch cannot hold")
            offset -= math.prod(shape) * _DTYPES[kind].itemsize
            tensors[name] = Raw(path, offset, shape, _DTYPES[kind])
    return tensors

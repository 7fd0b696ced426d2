"""NumPy arrays to torch tensors and back, bit for bit, bfloat16 and float8 included."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
import torch

from moespec.spec.tensors import Array, dtype_of

TorchTensors: TypeAlias = dict[str, torch.Tensor]

# torch does not know NumPy's versions of these types, so they cross as integers of their size.
_CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "uint8"}


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def torch_view(array: Array) -> torch.Tensor:
    """A tensor on the array's own memory."""
    name = array.dtype.name
    return torch.from_numpy(array.view(_CARRIERS.get(name, name))).view(torch_dtype(name))


def to_torch(array: Array, device: torch.device | str = "cpu") -> torch.Tensor:
    """A contiguous copy on the device."""
    return torch_view(np.array(array, order="C")).to(device)


def to_numpy(tensor: torch.Tensor) -> Array:
    """The values on the host. This waits for the device."""
    host, name = tensor.detach().cpu().contiguous(), dtype_name(tensor)
    if name in _CARRIERS:
        return np.asarray(host.view(torch_dtype(_CARRIERS[name])).numpy().view(dtype_of(name)))
    return host.numpy()


def same_bytes(first: Array, second: Array) -> bool:
    bits = f"u{first.itemsize}"
    return first.dtype == second.dtype and np.array_equal(first.view(bits), second.view(bits))


@contextmanager
def float32_precision(*, tf32: bool) -> Iterator[None]:
    """Make float32 products on a GPU follow the adapter's declaration, whatever the environment asks."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before

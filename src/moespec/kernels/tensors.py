"""NumPy arrays to torch tensors and back, bit for bit, bfloat16 included."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
import torch

from moespec.spec.tensors import BFLOAT16, Array

TorchTensors: TypeAlias = dict[str, torch.Tensor]


def to_torch(array: Array, device: torch.device | str = "cpu") -> torch.Tensor:
    """A contiguous copy on the device."""
    copy = np.array(array, order="C")
    if copy.dtype == BFLOAT16:
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(copy).to(device)


def to_numpy(tensor: torch.Tensor) -> Array:
    """The values on the host. This waits for the device."""
    host = tensor.detach().cpu().contiguous()
    if host.dtype == torch.bfloat16:
        return np.asarray(host.view(torch.int16).numpy().view(BFLOAT16))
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

"""Arithmetic by torch's own operators, in the storage type as eager model code has it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from moespec.spec.tensors import Array
from .codes import E4M3, CodeType
from .styles import ALL_ROUNDINGS, Style


@dataclass(frozen=True)
class TorchStyle(Style):
    name: str = "torch"
    roundings: frozenset[str] = ALL_ROUNDINGS - {"scale"}

    def dot(self, rows: Array, weights: Array, dtype: np.dtype[Any]) -> Array:
        left, right = (torch.tensor(each).to(getattr(torch, dtype.name)) for each in (rows, weights))
        return functional.linear(left, right).float().numpy()

    def sigmoid(self, z: Array, *, coarse: bool = False) -> Array:
        # torch.sigmoid rounds a tensor's last few elements differently, which breaks exact ties.
        return (1 + torch.tensor(-z).exp()).reciprocal().numpy()

    def tanh(self, z: Array) -> Array:
        return torch.tensor(z).tanh().numpy()

    def nearest_levels(self, quotients: Array, kind: CodeType) -> Array:
        """torch has no cast to E2M1."""
        if kind is not E4M3:
            return super().nearest_levels(quotients, kind)
        return torch.tensor(quotients).to(torch.float8_e4m3fn).float().numpy()

    def softmax(self, logits: Array, epsilon: float = 0.0) -> Array:
        return torch.tensor(logits).softmax(-1).numpy()

    def activate(self, z: Array, name: str, alpha: float = 1.0) -> Array:
        if name in ("gelu", "gelu_tanh"):
            return functional.gelu(torch.tensor(z), approximate="none" if name == "gelu" else "tanh").numpy()
        if name == "silu" and alpha == 1:
            return functional.silu(torch.tensor(z)).numpy()
        return super().activate(z, name, alpha)


@dataclass(frozen=True)
class TorchRouterStyle(TorchStyle):
    """A router as models write it, on torch.sigmoid and torch.topk."""

    name: str = "torch-topk"
    any_tie: bool = True
    any_order: bool = True

    def sigmoid(self, z: Array, *, coarse: bool = False) -> Array:
        return torch.tensor(z).sigmoid().numpy()

    def softplus(self, z: Array) -> Array:
        return functional.softplus(torch.tensor(z)).numpy()

    def best(self, keys: Array, count: int) -> Array:
        return torch.tensor(keys).topk(count, sorted=not self.any_order).indices.numpy()

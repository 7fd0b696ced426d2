"""Correct NumPy kernels, in any style of arithmetic, cut into small named steps that a fault can replace."""

import pkgutil
from importlib import import_module
from typing import Any

import numpy as np

from moespec.conformance.backend import Backend, all_dtypes
from moespec.spec.registry import OPSET_VERSION
from moespec.spec.tensors import Attrs, Tensors
from .base import KERNELS, Kernel
from .styles import FLOAT32, Style

__all__ = ["KERNELS", "CorrectBackend", "Kernel"]

for _module in pkgutil.iter_modules([f"{__path__[0]}/kernels"]):
    import_module(f"{__name__}.kernels.{_module.name}")


class CorrectBackend(Backend):
    """Every operator that the style's options concern, in that style, with all ranks in this process."""

    opset = OPSET_VERSION

    def __init__(self, style: Style = FLOAT32) -> None:
        self.style, self.name = style, style.name
        self.options = style.options
        ops = [op for op, kernel in KERNELS.items() if set(self.options) <= set(kernel.options)]
        self.supports = {op: ["float32"] for op in ops} if style.tf32 else all_dtypes(ops, self.opset)
        self._memory: dict[Any, Any] = {}

    def kernel_for(self, op: str, inputs: Tensors, attrs: Attrs) -> type[Kernel]:
        return KERNELS[op]

    def run_ranks(self, op: str, inputs: list[Tensors], attrs: Attrs) -> list[Tensors]:
        kernel = self.kernel_for(op, inputs[0], attrs)(inputs, attrs, self.style, self._memory)
        if self.refuses_invalid:
            kernel.check()
        with np.errstate(all="ignore"):
            return kernel.run_ranks()

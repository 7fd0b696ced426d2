"""`--backend torch`: every operator in plain torch operators, on the device that the user names."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from moespec.conformance import Attrs, all_dtypes
from moespec.kernels import plain
from .base import TorchDeviceBackend

if TYPE_CHECKING:
    from moespec.kernels.tensors import TorchTensors


class TorchBackend(TorchDeviceBackend):
    """Runs on the device that MOESPEC_TORCH_DEVICE names, and on the CPU if that is not set."""

    name = "torch"
    opset = plain.OPSET
    supports = all_dtypes(plain.OPERATORS, opset)
    views = True

    def __init__(self, device: str | None = None) -> None:
        super().__init__(device or os.environ.get("MOESPEC_TORCH_DEVICE") or "cpu")
        if self.device.type == "mps":
            # Apple's GPUs have no float64, no float8 and no collectives.
            self.supports = {
                op: [dtype for dtype in dtypes if dtype != "float64"]
                for op, dtypes in self.supports.items()
                if "AlltoAll" not in op
            }
            added = {"DispatchFFNCombine": ["world_size == 1"]}
            if self.opset > 1:
                no_nvfp4 = "block_size != 16 and activation_scheme != 'nvfp4'"
                added |= {op: [no_nvfp4] for op in ("QuantizedExperts", "QuantizedRaggedMatMul")}
                added |= {"ExpertParallelExperts": ["world_size == 1", no_nvfp4]}
            self.limits = {op: [*self.limits.get(op, ()), *added.get(op, ())] for op in self.supports}

    def compute(self, op: str, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
        return plain.run(op, tensors, attrs, self.groups)

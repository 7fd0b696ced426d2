"""`--backend torch`: every operator in plain torch operators, on the device that the user names."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ...spec.tensors import Attrs
from .base import EVERY_OPERATOR, TorchDeviceBackend

if TYPE_CHECKING:
    from .tensors import TorchTensors


class TorchBackend(TorchDeviceBackend):
    """Runs on the device that MOESPEC_TORCH_DEVICE names, and on the CPU if that is not set."""

    name = "torch"
    supports = EVERY_OPERATOR

    def __init__(self, device: str | None = None) -> None:
        super().__init__(device or os.environ.get("MOESPEC_TORCH_DEVICE") or "cpu")
        if self.device.type == "mps":
            # Apple's GPUs have no float64 and no collectives.
            self.supports = {
                op: [dtype for dtype in dtypes if dtype != "float64"]
                for op, dtypes in EVERY_OPERATOR.items()
                if "AlltoAll" not in op
            }
            self.limits = {"DispatchFFNCombine": ["world_size == 1"]}

    def compute(self, op: str, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
        from .operators import run

        return run(op, tensors, attrs, self.groups)

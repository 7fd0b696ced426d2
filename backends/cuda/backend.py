"""`--backend cuda` and `--backend cuda-interpreter`: the same kernels, on a GPU and without one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from moespec.backends.torch import TorchDeviceBackend, TritonBackend
from moespec.backends.torch.base import require
from moespec.conformance import Attrs, Unavailable, all_dtypes
from moespec.kernels import triton as kernels

if TYPE_CHECKING:
    from moespec.kernels.tensors import TorchTensors


class _OurKernels(TritonBackend):
    opset = kernels.OPSET
    supports = all_dtypes(kernels.OPERATORS, opset)
    limits = {"TopKRouter": (f"E <= {kernels.MOST_ROUTED_EXPERTS}",)}
    options: Sequence[str] = ("fp8_accumulator",)
    views = True

    def compute(self, op: str, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
        return kernels.run(op, tensors, attrs, self.groups)


class CudaBackend(_OurKernels):
    name = "cuda"

    def __init__(self) -> None:
        torch, _ = require("torch", "cuda"), require("triton", "cuda")
        if torch.version.cuda is None:
            raise Unavailable(
                f"torch {torch.__version__} is not built for CUDA; on a machine with an NVIDIA GPU, install "
                "a CUDA build of torch; without one, use the backend cuda-interpreter"
            )
        # This name always means a GPU, whatever TRITON_INTERPRET says.
        TorchDeviceBackend.__init__(self, extra="cuda")
        major, minor = torch.cuda.get_device_capability(self.device)
        if major < 8:
            raise Unavailable(f"the kernels need compute capability 8.0 or later, not {major}.{minor}")
        if major != 9:
            # Only Hopper's kernels multiply in FP8, so the others are held to float32 sums.
            self.options = [option for option in self.options if option != "fp8_accumulator"]

    def describe(self) -> Mapping[str, str]:
        import torch

        major, minor = torch.cuda.get_device_capability(self.device)
        return {**super().describe(), "architecture": f"sm_{major}{minor}", "cuda": str(torch.version.cuda)}


class CudaTf32Backend(CudaBackend):
    """float32 products on the tensor cores, declared as such."""

    name = "cuda-tf32"
    options = ("fp8_accumulator", "tf32")


class CudaInterpreterBackend(_OurKernels):
    name = "cuda-interpreter"
    simulated = True

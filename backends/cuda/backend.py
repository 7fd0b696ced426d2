"""`--backend cuda` and `--backend cuda-interpreter`: the same kernels, on a GPU and without one."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from moespec.backends.torch.base import TorchDeviceBackend, require
from moespec.conformance import Attrs, Unavailable, all_dtypes
from moespec.kernels import triton as kernels

if TYPE_CHECKING:
    from moespec.kernels.tensors import TorchTensors


class _TritonBackend(TorchDeviceBackend):
    opset = kernels.OPSET
    supports = all_dtypes(kernels.OPERATORS, opset)
    limits = {"TopKRouter": (f"E <= {kernels.MOST_ROUTED_EXPERTS}",)}
    options: Sequence[str] = ("fp8_accumulator",)
    views = True

    def compute(self, op: str, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
        return kernels.run(op, tensors, attrs, self.groups)

    def describe(self) -> Mapping[str, str]:
        return {**super().describe(), "triton": require("triton", "cuda").__version__}


class CudaBackend(_TritonBackend):
    name = "cuda"

    def __init__(self) -> None:
        torch, triton = require("torch", "cuda"), require("triton", "cuda")
        if torch.version.cuda is None:
            raise Unavailable(
                f"torch {torch.__version__} is not built for CUDA; on a machine with an NVIDIA GPU, install "
                "a CUDA build of torch and 'moespec[cuda]'; without one, use the backend cuda-interpreter"
            )
        super().__init__("cuda", "cuda")
        if triton.knobs.runtime.interpret:
            raise Unavailable("TRITON_INTERPRET is set, so the kernels would run on the CPU; unset it")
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


class CudaInterpreterBackend(_TritonBackend):
    name = "cuda-interpreter"
    simulated = True

    def __init__(self) -> None:
        super().__init__("cpu", "cuda")
        if "triton" not in sys.modules:
            os.environ["TRITON_INTERPRET"] = "1"
        if not require("triton", "cuda").knobs.runtime.interpret:
            raise Unavailable(
                "this process has already imported triton as a compiler; start it with TRITON_INTERPRET=1"
            )
        from .interpreter import repair

        repair()

    def describe(self) -> Mapping[str, str]:
        return {**super().describe(), "device": "CPU, under Triton's interpreter; no GPU was used"}

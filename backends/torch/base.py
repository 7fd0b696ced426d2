"""What the adapters built on torch share: choosing the device, and moving tensors to it and back."""

from __future__ import annotations

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from moespec.conformance import Attrs, Backend, Misbehaved, Tensors, Unavailable, all_dtypes, memory_of

if TYPE_CHECKING:
    import torch

    from moespec.kernels.tensors import TorchTensors


def require(module: str, extra: str) -> ModuleType:
    """Import a library that an adapter needs, or say how to install it."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise Unavailable(
            f"{module} cannot be imported ({error}); in moespec's checkout, run: pip install '.[{extra}]'"
        ) from error


def interpreter_is_asked_for() -> bool:
    """As Triton reads it. Importing Triton to ask would settle the matter for the process."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class TorchDeviceBackend(Backend, ABC):
    """An adapter whose kernels take and return torch tensors on one device. Subclasses write `compute`."""

    device: Any = None
    """A torch device such as "cuda" or "xpu:1". Without an index, LOCAL_RANK gives it."""

    launcher = "torch"

    def __init_subclass__(cls) -> None:
        """Views and the opset are claimed of one piece of code. A subclass with other code claims anew."""
        super().__init_subclass__()
        if cls._has_other_code_than_claimant_of("views"):
            cls.views = False
        if cls.opset != 1 and cls._has_other_code_than_claimant_of("opset"):
            later = all_dtypes(opset=cls.opset).keys() - all_dtypes().keys()
            cls.supports = {op: dtypes for op, dtypes in cls.supports.items() if op not in later}
            cls.opset = 1

    @classmethod
    def _has_other_code_than_claimant_of(cls, claim: str) -> bool:
        claimant = next(base for base in cls.__mro__ if claim in vars(base))
        return any(getattr(claimant, name, None) is not getattr(cls, name) for name in ("run", "compute"))

    def __init__(self, device: str | None = None, extra: str = "torch") -> None:
        require("torch", extra)
        if not (device := device or self.device):
            raise Unavailable('the adapter needs a `device`, such as "cuda" or "cpu"')
        self.device = _select_device(device)
        if self.device.type != "cpu" and interpreter_is_asked_for() and not self.simulated:
            raise Unavailable("TRITON_INTERPRET is set, so Triton kernels would run on the CPU; unset it")
        transports = require("torch.distributed", extra).Backend.default_device_backend_map
        self.torch_backend = transports.get(self.device.type, self.torch_backend)

    @abstractmethod
    def compute(self, op: str, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
        """`run`, on the device, where the outputs must be too. Without `views`, tensors are contiguous."""

    def run(self, op: str, inputs: Tensors, attrs: Attrs) -> Tensors:
        import torch

        from moespec.kernels.tensors import float32_precision, same_bytes, to_numpy, to_torch

        memories = {name: memory_of(array) for name, array in inputs.items()}
        blocks = {name: to_torch(memory.flat, self.device) for name, memory in memories.items()}
        tensors = {
            name: blocks[name].as_strided(inputs[name].shape, memory.strides, memory.offset)
            for name, memory in memories.items()
        }
        with torch.no_grad(), float32_precision(tf32="tf32" in self.options):
            outputs = self.compute(op, tensors, attrs)
        # The kernels saw copies, so the suite's own check of the inputs cannot see this.
        for name, memory in memories.items():
            if not same_bytes(to_numpy(blocks[name]), memory.flat):
                message = f"{op} modified its input {name}, or the memory beside it, on the device"
                raise Misbehaved(message, modified_input=True)
        for name, tensor in outputs.items():
            if tensor.device.type != self.device.type:
                raise Misbehaved(f"{op} left its output {name} on {tensor.device}, not on {self.device}")
        return {name: to_numpy(tensor) for name, tensor in outputs.items()}

    def describe(self) -> Mapping[str, str]:
        import torch

        device_name = getattr(torch.get_device_module(self.device), "get_device_name", None)
        device = f"{device_name(self.device)} ({self.device})" if device_name else str(self.device)
        return {"device": device, "torch": str(torch.__version__)}


def _select_device(name: str) -> torch.device:
    import torch

    try:
        device = torch.device(name)
        module = torch.get_device_module(device)
    except RuntimeError as error:
        raise Unavailable(f"torch {torch.__version__} has no device {name!r}: {error}") from error
    if device.type == "cpu":
        return device
    if not module.is_available():
        raise Unavailable(
            f"torch {torch.__version__} finds no {device.type} device; "
            f"it needs the hardware, its driver and a build of torch for {device.type}"
        )
    index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
    if index >= module.device_count():
        raise Unavailable(
            f"this process needs {device.type}:{index}, but torch finds {module.device_count()} "
            f"{device.type} device(s); each rank needs its own"
        )
    if hasattr(module, "set_device"):
        module.set_device(index)
    return torch.device(device.type, index)

"""The adapter in plain torch operators, and the base of every adapter built on torch.

Importing this package does not import torch, so that claims can be listed where it is missing.
"""

from .backend import TorchBackend
from .base import TorchDeviceBackend
from .triton import TritonBackend, repair_triton_interpreter

__all__ = ["TorchBackend", "TorchDeviceBackend", "TritonBackend", "repair_triton_interpreter"]

"""The adapter for Huawei's own operators on Ascend NPUs. It has not yet run on one.

Importing this package imports neither torch nor torch_npu.
"""

from .backend import AscendBackend

__all__ = ["AscendBackend"]

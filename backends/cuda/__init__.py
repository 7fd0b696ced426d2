"""The adapters of our Triton kernels.

Importing this package imports neither torch nor triton.
"""

from .backend import CudaBackend, CudaInterpreterBackend, CudaTf32Backend

__all__ = ["CudaBackend", "CudaInterpreterBackend", "CudaTf32Backend"]

"""Our Triton kernels for NVIDIA GPUs, and their adapters.

Importing this package imports neither torch nor triton.
"""

from .backend import CudaBackend, CudaInterpreterBackend, CudaTf32Backend

__all__ = ["CudaBackend", "CudaInterpreterBackend", "CudaTf32Backend"]

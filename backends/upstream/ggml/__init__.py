"""`--backend ggml`: the CPU kernels of llama.cpp's tensor library."""

from .backend import GgmlBackend

__all__ = ["GgmlBackend"]

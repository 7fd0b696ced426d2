"""Reading quantised checkpoints: the tensors that make up a quantised weight become one lazy matrix."""

from .checkpoint import ZeroBias, as_matrices
from .settings import Quantization, read_quantization

__all__ = ["Quantization", "ZeroBias", "as_matrices", "read_quantization"]

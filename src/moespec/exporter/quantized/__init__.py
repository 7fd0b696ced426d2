"""Reading quantised checkpoints: the tensors that make up a quantised weight become one lazy matrix."""

from .checkpoint import ZeroBias, logical
from .settings import Quantization, read_quantization

__all__ = ["Quantization", "ZeroBias", "logical", "read_quantization"]

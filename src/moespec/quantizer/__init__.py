"""Finding the codes and scales of weights. Needs torch, and nothing of transformers."""

from importlib.util import find_spec

from moespec.errors import MoespecError

if find_spec("torch") is None:
    raise MoespecError("quantising needs torch: pip install torch")

from .experts import quantize_experts

__all__ = ["quantize_experts"]

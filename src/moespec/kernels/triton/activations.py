"""The activations that end a matrix product."""

import triton
import triton.language as tl

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
_SILU, _GELU, _GELU_TANH, _RELU, _RELU2 = (tl.constexpr(code) for code in range(len(ACTIVATIONS)))


@triton.jit
def activate(z: tl.tensor, activation: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    """`activation` is a place in ACTIVATIONS. All threads take the same branch, once a tile."""
    if activation == _SILU:
        h = z / (1 + tl.exp(-alpha * z))
    elif activation == _GELU:
        h = 0.5 * z * (1 + tl.erf(z * 0.7071067811865476))
    elif activation == _GELU_TANH:
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        h = z / (1 + tl.exp(-1.5957691216057308 * (z + 0.044715 * z * z * z)))
    elif activation == _RELU:
        h = tl.maximum(z, 0.0)
    else:
        h = tl.maximum(z, 0.0) * tl.maximum(z, 0.0)
    return h

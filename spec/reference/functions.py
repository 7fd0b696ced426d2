"""The scalar functions of the specification, on float64 arrays."""

import math

import numpy as np

from moespec.spec.tensors import Array

_erfc = np.frompyfunc(math.erfc, 1, 1)


def sigmoid(z: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-z)))


def softmax(logits: Array) -> Array:
    """Over the last axis."""
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def sqrt_softplus(z: Array) -> Array:
    return np.asarray(np.sqrt(np.logaddexp(z, 0)))


def soft_cap(z: Array, cap: float) -> Array:
    return np.asarray(cap * np.tanh(z / cap))


def activate(name: str, z: Array, alpha: float = 1.0) -> Array:
    """``alpha`` belongs to silu alone."""
    match name:
        case "identity":
            return z
        case "silu":
            return np.asarray(z * sigmoid(alpha * z))
        case "gelu":
            # 1 + erf(t), written so that it does not cancel for negative t.
            return np.asarray(z / 2 * _erfc(-z / math.sqrt(2)), np.float64)
        case "gelu_tanh":
            # (1 + tanh(t)) / 2 is sigmoid(2t), which does not cancel either.
            return np.asarray(z * sigmoid(2 * math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z)))
        case "relu":
            return np.asarray(np.maximum(z, 0))
        case "relu2":
            return np.asarray(np.maximum(z, 0) ** 2)
    raise ValueError(f"no activation is called {name!r}")

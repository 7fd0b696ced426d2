"""The non-linear functions, each with the error that the specification allows a library."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from moespec.spec.tensors import Array
from .float_types import FLOAT16, FLOAT32, FloatType

DIVISION_RELATIVE = 2.0**-21
EXP_RELATIVE = 2.0**-21
EXP_ABSOLUTE = 2.0**-124
SIGMOID_RELATIVE = 2.0**-21
SIGMOID_ABSOLUTE = 2.0**-22
ROOT_RELATIVE = 2.0**-21
LOG_RELATIVE = 2.0**-20
"""Of log(1 + y), which a kernel may compute from a logarithm, a division and a product."""
TANH_RELATIVE = 2.0**-21
TANH_ABSOLUTE = 2.0**-20
GATE_RELATIVE = 2.0**-20
"""For the factor that an activation puts on z: it covers sigmoid, tanh or erf, and their arguments."""
GATE_ABSOLUTE = 2.0**-20

_LARGEST_EXP_ARGUMENT = 89.0
_SILU_MINIMUM_AT = -1.2784645427610738
_CDF_STEPS, _CDF_RANGE = 1024, 9


@dataclass(frozen=True)
class Activation:
    function: Callable[[Array], Array]
    allowance: Callable[[Array, Array], Array]
    """The error of evaluating it, from the magnitudes of argument and result."""
    turning_point: float | None = None


def sigmoid(z: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-z))
    return result


def sigmoid_scores(logits: Array, stored: FloatType) -> tuple[Array, Array]:
    """The scores and their hard bounds, as an exp, a sum and a division leave them."""
    scores = sigmoid(logits)
    of_exp = EXP_RELATIVE * (1 + np.minimum(np.abs(logits), 1e3) / 2) * (1 - scores)
    relative = of_exp + FLOAT32.unit + DIVISION_RELATIVE + _flushable(logits, stored)
    return scores, scores * np.expm1(relative) + EXP_ABSOLUTE


def coarse_sigmoid_scores(logits: Array, stored: FloatType) -> tuple[Array, Array]:
    """The same for a polynomial or rational approximation, whose error does not shrink with the score."""
    scores = sigmoid(logits)
    return scores, (SIGMOID_RELATIVE + _flushable(logits, stored)) * scores + SIGMOID_ABSOLUTE


def softmax_scores(logits: Array, stored: FloatType) -> tuple[Array, Array]:
    """The softmax over the last axis, and its hard bounds."""
    top = logits.max(axis=-1, keepdims=True)
    powers = np.exp(logits - top)
    scores = powers / powers.sum(axis=-1, keepdims=True)
    # A kernel that subtracts something other than the maximum has arguments as large as the logits.
    argument = np.minimum(top - logits, 1e3) + np.minimum(np.abs(top), _LARGEST_EXP_ARGUMENT) / 2
    of_exp = EXP_RELATIVE * (1 + argument / 2) + _flushable(logits, stored)
    of_sum = (scores * of_exp).sum(axis=-1, keepdims=True) + logits.shape[-1] * FLOAT32.unit
    return scores, scores * np.expm1(of_exp + of_sum + DIVISION_RELATIVE) + EXP_ABSOLUTE


def sqrt_softplus_scores(logits: Array, stored: FloatType) -> tuple[Array, Array]:
    """The scores and their hard bounds. Softplus passes on no more than exp's relative error."""
    softplus = np.logaddexp(logits, 0)
    of_exp = EXP_RELATIVE * (1 + np.minimum(np.abs(logits), 1e3) / 2) / np.maximum(logits, 1)
    relative = of_exp + LOG_RELATIVE + FLOAT32.unit + _flushable(logits, stored)
    error, scores = softplus * np.expm1(relative) + EXP_ABSOLUTE, np.sqrt(softplus)
    highest, lowest = np.sqrt(softplus + error), np.sqrt(np.maximum(softplus - error, 0))
    return scores, np.maximum(highest - scores, scores - lowest) + ROOT_RELATIVE * highest


def soft_cap(cap: float) -> Activation:
    """tanh passes on no more than its argument's relative error."""

    def allowance(z: Array, result: Array) -> Array:
        return (TANH_RELATIVE + DIVISION_RELATIVE) * result + TANH_ABSOLUTE * cap * (z > 0)

    return Activation(lambda z: cap * np.tanh(z / cap), allowance)


def gate_sigmoid(alpha: float) -> Activation:
    """silu's factor by itself."""
    return Activation(lambda z: sigmoid(alpha * z), lambda z, result: GATE_ABSOLUTE + GATE_RELATIVE * result)


def activation(name: str, alpha: float = 1.0) -> Activation:
    match name:
        case "relu":
            return Activation(lambda z: np.maximum(z, 0), lambda z, result: np.zeros(()))
        case "relu2":
            return Activation(lambda z: np.maximum(z, 0) ** 2, lambda z, result: FLOAT32.unit * result)
        case "gelu":
            return Activation(lambda z: z * normal_cdf(z), _gate_allowance, -0.7517915246935645)
        case "gelu_tanh":
            return Activation(lambda z: z * sigmoid(gelu_argument(z)), _gate_allowance, -0.7524614220710163)
        case _:
            turning_point = _SILU_MINIMUM_AT / alpha if alpha else None
            return Activation(lambda z: z * sigmoid(alpha * z), _gate_allowance, turning_point)


def in_float16(exact: Activation, argument: Callable[[Array], Array], steps: int) -> Activation:
    """``z * sigmoid(argument(z))`` with each step in float16; the argument takes ``steps`` roundings."""

    def allowance(z: Array, result: Array) -> Array:
        exponent = np.minimum(argument(z), 20.0)
        # An error in the argument counts only as far as the sigmoid is below 1.
        relative = FLOAT16.unit * (4 + steps * exponent * np.clip(1 - result / np.maximum(z, 1e-300), 0, 1))
        error: Array = result * np.expm1(relative) + z * FLOAT16.tiny
        return error

    return Activation(exact.function, allowance, exact.turning_point)


def gelu_argument(z: Array) -> Array:
    argument: Array = math.sqrt(8 / math.pi) * z * (1 + 0.044715 * z * z)
    return argument


def normal_cdf(z: Array) -> Array:
    """To 1e-15, by a cubic about the nearest point of a table: NumPy has no erf."""
    z = np.clip(z, -_CDF_RANGE, _CDF_RANGE)
    steps = np.rint(np.fmax(z, -_CDF_RANGE) * _CDF_STEPS)  # NaN takes the first point.
    at = steps / _CDF_STEPS
    offset = z - at
    cdf, density = _cdf_table().take(steps.astype(np.intp) + _CDF_RANGE * _CDF_STEPS, axis=1)
    result: Array = cdf + density * offset * (1 - offset * (at / 2 - offset * (at * at - 1) / 6))
    return result


@cache
def _cdf_table() -> Array:
    grid = np.arange(-_CDF_RANGE * _CDF_STEPS, _CDF_RANGE * _CDF_STEPS + 1) / _CDF_STEPS
    cdf = [math.erfc(-z / math.sqrt(2)) / 2 for z in grid]
    return np.stack([np.array(cdf), np.exp(-grid * grid / 2) / math.sqrt(2 * math.pi)])


def _flushable(logits: Array, stored: FloatType) -> Array:
    return np.where(np.abs(logits) < stored.tiny, np.abs(logits), 0.0)


def _gate_allowance(z: Array, result: Array) -> Array:
    return GATE_ABSOLUTE * z + GATE_RELATIVE * result

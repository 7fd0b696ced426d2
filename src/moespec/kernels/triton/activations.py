"""The activations that end a matrix product. All threads take the same branches, once a tile."""

import triton
import triton.language as tl

from .numbers import at_least, at_most

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
_SILU, _GELU, _GELU_TANH, _RELU, _RELU2 = (tl.constexpr(code) for code in range(len(ACTIVATIONS)))


@triton.jit
def activate(z: tl.tensor, activation: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    """`activation` is a place in ACTIVATIONS."""
    if activation == _SILU:
        h = z / (1 + tl.exp(-alpha * z))
    elif activation == _GELU:
        h = 0.5 * z * (1 + tl.erf(z * 0.7071067811865476))
    elif activation == _GELU_TANH:
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        h = z / (1 + tl.exp(-1.5957691216057308 * (z + 0.044715 * z * z * z)))
    else:
        h = at_least(z, 0.0)
        if activation == _RELU2:
            h *= h
    return h


@triton.jit
def soft_cap(values: tl.tensor, height: tl.tensor) -> tl.tensor:
    """height * tanh(values / height), or the values if the height is 0."""
    if height != 0:
        ratio = values / height
        square, power = ratio * ratio, tl.exp(-2 * tl.abs(ratio))
        capped = height * ((1 - power) / (1 + power))
        # Near zero that difference cancels, and tanh's series is exact to float32.
        series = 1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315 - square * (62 / 2835))))
        values = tl.where(square < 0.0625, values * series, tl.where(values < 0, -capped, capped))
    return values


@triton.jit
def clamped_gate(
    gate: tl.tensor,
    up: tl.tensor,
    activation: tl.tensor,
    alpha: tl.tensor,
    up_offset: tl.tensor,
    limit_before: tl.tensor,
    limit_after: tl.tensor,
) -> tl.tensor:
    """h. A limit that does not apply is infinite."""
    limit = tl.minimum(limit_before, limit_after)
    gate = at_most(activate(at_most(gate, limit_before), activation, alpha), limit_after)
    return gate * (at_most(at_least(up, -limit), limit) + up_offset)

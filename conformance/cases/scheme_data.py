"""Exact data under an activation scheme: quantising changes most values, and every legal way does so alike.

Each block has an *anchor*, its peak, for which all the scheme's rules give one scale, a power of two. No
other value is near a tie, and each result is a single product. A block of h copies from one block of x, with
weights of 1 and 3/4, so that it has an anchor too and must be quantised anew.
"""

from dataclasses import dataclass

import numpy as np

from moespec.spec import elements
from moespec.spec.activation_schemes import ActivationScheme
from moespec.spec.tensors import Array, Tensors
from .generator import Settings
from .integers import HARD_TO_ROUND, hard_to_round, nonzero_integers
from .quantized_data import E2M1, layer_of
from .random import Random, Shape
from .values import one_hot

# Those of E4M3 are in 64ths. fp8_static saturates, and the peak of mxfp4 rounds up to 6.
_ANCHORS = {"fp8_static": 10, "fp8_token": 7, "fp8_block": 7, "nvfp4": 6, "mxfp4": 5.5}
_OTHER_ANCHORS = 6.5
_E4M3_UNIT = 1 / 64
# The value of x that every gate reads.
_GATE_INPUT = 4
_SATURATED_GATE = 64
# A scale of p / 448 has a division's allowance, which only the rounding of a 16-bit result removes.
ROUNDS_AWAY = "activation_scheme not in ('fp8_token', 'fp8_block') or dtype({}) != 'float32'"


@dataclass(frozen=True)
class Anchored:
    """Rows, the column of each block's anchor, and the block's width."""

    values: Array
    anchors: Array
    block: int

    @classmethod
    def draw(
        cls, random: Random, scheme: ActivationScheme, rows: int, width: int, *, signed: bool = True
    ) -> "Anchored":
        block = scheme.block or width
        anchors = _one_in_each_block(random, width, block)
        values = random.choices(_off_the_levels(scheme), (rows, width))
        if signed:
            values *= random.choices((1, 1, 1, -1, -1, 0), values.shape)
        values[:, anchors] = _ANCHORS.get(scheme.name, _OTHER_ANCHORS)
        values[:, (anchors[0] + 1) % min(block, width)] = _GATE_INPUT if width > 1 else values[:, 0]
        if scheme.scale:
            values *= random.powers_of_two(0, 1, (rows, len(anchors))).repeat(block, axis=1)[:, :width]
        return cls(values, anchors, block)

    @property
    def gate_column(self) -> int:
        return int(self.anchors[0] + 1) % min(self.block, self.values.shape[1])


def calibrated_scales(random: Random, scheme: ActivationScheme, count: int, size: float = 1) -> Array:
    """For `Anchored` values times ``size``."""
    if scheme.scale:
        return size * random.powers_of_two(-2, 2, (count,))
    return size * _E4M3_UNIT * random.powers_of_two(0, 1, (count,))


def layer(s: Settings, random: Random, scheme: ActivationScheme, ids: Array, first_id: int) -> Tensors:
    """The inputs of QuantizedExperts. Biases are zero, and a token's slots fill different columns.

    With routing weights that are hard to round, every output is a power of two times them instead.
    """
    H, I, L, gated = s["H"], s["I"], s["L"], s["gating"] != "none"
    size = 1 if s["activation"] in ("relu", "relu2") else _SATURATED_GATE
    rounding = s["weights"] in HARD_TO_ROUND
    x = Anchored.draw(random, scheme, s["T"], H, signed=gated)

    # For each unit of h: the column of x that it reads, and its weight in quarters.
    block = scheme.block or I
    anchors = _one_in_each_block(random, I, block)
    source = random.integers(0, len(x.anchors) - 1, (L, len(anchors))).repeat(block, axis=1)[:, :I]
    source[:, :block] *= not rounding
    starts = source * x.block
    columns = starts + random.integers(0, 1 << 20, (L, I)) % np.minimum(x.block, H - starts)
    columns[:, anchors] = x.anchors[source[:, anchors]]
    quarters = random.choices((4, 3, 3, -4, -3) if gated else (4, 3, 3), (L, I))
    # Under mxfp4, a peak of 6 would lie where the rules part, and 4.5 does not.
    quarters[columns == x.anchors[source]] = 3 if scheme.name == "mxfp4" else 4
    plain_unit = (anchors[0] + 1) % min(block, I)
    if rounding:
        columns[:, plain_unit], quarters[:, plain_unit] = x.gate_column, 4
    up = (np.arange(H) == columns[..., None]) * quarters[..., None].astype(np.int8)
    if gated:
        is_open = random.chances(0.9, (L, I, 1))
        is_open[:, [*anchors, plain_unit]] = True
        gate = ((np.arange(H) == x.gate_column) & is_open).astype(np.int8)
        w1 = np.stack([gate, up], axis=1 if s["gating"] == "concat" else 2).reshape(L, 2 * I, H)
    else:
        w1 = up
    units = (size / _GATE_INPUT, 1 / 4) if gated else (size / 4,)

    if rounding:
        w2 = (np.arange(I) == plain_unit) * nonzero_integers(random, 2, (L, H, 1)).astype(np.int8)
        weights = hard_to_round(random, s["weights"], ids.shape, s["dtype"])
    else:
        w2, ids = _apart(random, (L, H, I), ids, first_id)
        weights = random.choices(_routing_weights(scheme, on_input=s["weight_on_input"]), ids.shape)
    count = L if s["per_expert"] else 1
    return {
        "x": x.values,
        "ids": ids,
        "weights": weights,
        "b1": np.zeros(w1.shape[:2]),
        "b2": np.zeros((L, H)),
        "a1": calibrated_scales(random, scheme, count),
        "a2": calibrated_scales(random, scheme, count, size),
        **layer_of(s, "1", w1.shape).exact(random, w1, units),
        **layer_of(s, "2", w2.shape).exact(random, w2, (1 / size,)),
    }


def _apart(random: Random, shape: Shape, ids: Array, first_id: int) -> tuple[Array, Array]:
    """Second matrices that each write some columns only, and ids that give no token a column twice."""
    L, H, _ = shape
    colours = min(2 * ids.shape[1] - 1, L, H)
    written = np.arange(H) % colours == np.arange(L)[:, None] % colours
    w2 = one_hot(random, shape) * (nonzero_integers(random, 3, (L, H)) * written)[..., None].astype(np.int8)
    local = (ids >= first_id) & (ids < first_id + L)
    for colour in range(colours):
        slots = local & ((ids - first_id) % colours == colour)
        ids = np.where(slots & (slots.cumsum(axis=1) > 1), -1, ids)
    return w2, ids


def _routing_weights(scheme: ActivationScheme, *, on_input: bool) -> tuple[float, ...]:
    """A kernel may weigh a row before it quantises it, which moves what a static scale saturates."""
    if scheme.scale:
        return (1, 2) if on_input else (1, 2, 0.5, -1)
    return (1,) if on_input else (1, -1)


def _one_in_each_block(random: Random, width: int, block: int) -> Array:
    starts = np.arange(0, width, block)
    return np.asarray(starts + random.integers(0, 1 << 20, starts.shape) % np.minimum(block, width - starts))


def _off_the_levels(scheme: ActivationScheme) -> Array:
    """Values of 7 bits, well below any anchor. Neither one nor 3/4 of its nearest level is near a tie."""
    is_e2m1 = scheme.element == E2M1
    values = np.arange(5, 76) / 16 if is_e2m1 else np.arange(8, 98) * 4.0

    def is_clear(each: Array) -> Array:
        below, above = (elements.nearest(each * factor, scheme.element) for factor in (0.995, 1.005))
        return np.asarray(below == above)

    clear = is_clear(values) & is_clear(elements.nearest(values, scheme.element) * 0.75)
    return np.asarray(values[clear] * (1 if is_e2m1 else _E4M3_UNIT))

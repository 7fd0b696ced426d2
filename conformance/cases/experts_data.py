"""The inputs of Experts and QuantizedExperts.

Two patterns are exact. "integers" is for relu and relu2. "saturated" is for any activation: each gate is 0
or so large that the activation is the gate itself, to within its allowance; as no term is negative, nothing
cancels, and the rounding of a 16-bit output removes what is left. With ``activation_bits`` 8, x and h have
one magnitude a token besides, which int8 holds in blocks of any size.
"""

import numpy as np

from moespec.spec.tensors import Array, Tensors
from moespec.spec.weight_formats import weight_format
from .case import Signature
from .conditions import Point
from .factors import float32s, reach_limit, round_up
from .generator import Settings
from .integers import STORAGE_BUDGET, Pairing, near_ties, nonzero_integers, past_ties, thin_out, with_scales
from .random import Random
from .routing import expert_ids, poison_unread, routing_weights
from .values import biases, matrices, quantized_matrices, tokens

_EXACT_PATTERNS = ("integers", "saturated")
_SATURATED_GATE = 64
_RANGES = ((3, 3), (2, 3), (2, 2), (1, 2), (1, 1))
_POWERS_OF_TWO = (
    "dtype(x) != 'float32' and activation != 'relu2' and up_offset == 0 and limit == 0"
    " and not present(b1) and not present(b2)"
)
_NEEDS = {
    "distinct": ("k <= E",),
    "integers": (
        "activation in ('relu', 'relu2') and up_offset in (0, 1, -1) and limit in (0, 1, 2)",
        "activation_bits == 0",
    ),
    "saturated": (
        "dtype(x) != 'float32' and activation in ('silu', 'gelu', 'gelu_tanh') and alpha >= 0.5",
        f"up_offset in (0, 1) and limit in (0, {_SATURATED_GATE})",
        "activation_bits == 0 or not present(b1) and up_offset == 0",
    ),
    "near_ties": (
        f"k == 1 and {_POWERS_OF_TWO}",
        "weight_on_input == 0 or activation == 'relu' and gating == 'none'",
        "activation_bits == 0",
    ),
    "past_ties": (f"2 <= k <= 64 and weight_on_input == 0 and {_POWERS_OF_TWO}",),
}
PRODUCTS = "T * k * N * H"


def signature(s: Settings, rank: int) -> Signature:
    T, H, I, L, W = s["T"], s["H"], s["I"], s["L"], s["weight_dtype"]
    N = I if s["gating"] == "none" else 2 * I
    inputs: Signature = {
        "x": (s["dtype"], (T, H)),
        "ids": ("int32", (T, s["k"])),
        "weights": ("float32", (T, s["k"])),
    }
    for layer, rows, columns in (("1", N, H), ("2", H, I)):
        if "bits" in s:
            form = weight_format(s)
            codes, scales = form.stored_shapes((L, rows, columns))
            inputs |= {"w" + layer: ("uint8", codes), "s" + layer: (form.scales[0], scales)}
        else:
            inputs["w" + layer] = (W, (L, rows, columns))
    return inputs | {name: (W, (L, rows)) for name, rows in (("b1", N), ("b2", H)) if s[name]}


def draw(s: Settings, rank: int, random: Random) -> Tensors:
    local = range(s["expert_start"], s["expert_start"] + s["L"])
    ids = expert_ids(random, s["routing"], (s["T"], s["k"]), s["num_experts"] or local.stop, local)
    inputs = (_exact if s["matrix"] in _EXACT_PATTERNS else _real)(s, random, ids)
    if "bits" in s:
        inputs |= {name: weight_format(s).encode(inputs[name]) for name in ("w1", "w2")}
    unread = (inputs["ids"] < local.start) | (inputs["ids"] >= local.stop)
    return inputs | {"weights": poison_unread(s["weights"], inputs["weights"], unread)}


def finish(s: Settings, random: Random) -> None:
    s.setdefault("weight_dtype", s["dtype"])
    end = s.get("expert_start", 0) + s["L"]
    if "after" in s:
        s["num_experts"] = end + s["after"]
    if s["routing"] == "distinct":
        s["k"] = min(s["k"], s.get("num_experts", end))
    if s["matrix"] in _EXACT_PATTERNS:
        saturated = s["matrix"] == "saturated"
        if "up_offset" in s:
            s["up_offset"] = 1.0 if saturated else random.pick((1.0, -1.0))
        if "limit" in s:
            s["limit"] = float(_SATURATED_GATE) if saturated else random.pick((1.0, 2.0))
    elif s["weight_dtype"] == "float32":
        # Narrower kernels may clamp and add in their own type, so only these get values that it cannot hold.
        s |= {name: float32s(s[name] * 1.03)[0] for name in ("limit", "up_offset") if s.get(name, 0) % 1}
    reach_limit(s, s.get("limit", 0))
    if "bits" in s:
        step = s.get("block_size") or 8 // s["bits"]
        s["H"], s["I"] = round_up(s["H"], step), round_up(s["I"], step)
        if s.get("block_size") and s["H"] == s["I"] == step:
            s[random.pick(("H", "I"))] *= 2  # or blocks could not be told from rows


def needs(s: Settings) -> list[str]:
    conditions = [*_NEEDS.get(s["matrix"], ()), *_NEEDS.get(s["weights"], ()), *_NEEDS.get(s["routing"], ())]
    return [each for each in conditions if "bits" in s or "activation_bits" not in each]


def place(point: Point) -> Settings:
    settings = {"I": point["N"] // (1 if point["gating"] == "none" else 2)}
    return settings | {"weight_dtype": point.get("dtype(w1)")}


def _real(s: Settings, random: Random, ids: Array) -> Tensors:
    H, I, L, pattern = s["H"], s["I"], s["L"], s["matrix"]
    N = I if s["gating"] == "none" else 2 * I
    inputs = {
        "x": tokens(random, s["tokens"], (s["T"], H), s["dtype"]),
        "ids": ids,
        "weights": routing_weights(random, s["weights"], ids.shape),
        "b1": biases(random, pattern, (L, N)),
        "b2": biases(random, pattern, (L, H)),
    }
    for layer, shape in (("1", (L, N, H)), ("2", (L, H, I))):
        if "bits" in s:
            drawn = quantized_matrices(random, pattern, shape, s["bits"], _blocks(s, shape[2]))
            inputs["w" + layer], inputs["s" + layer] = drawn
        else:
            inputs["w" + layer] = matrices(random, pattern, shape, s["weight_dtype"])
    return inputs


def _exact(s: Settings, random: Random, ids: Array) -> Tensors:
    H, I, L = s["H"], s["I"], s["L"]
    signed, one_magnitude = s["matrix"] == "integers", bool(s.get("activation_bits"))
    rounding = s["weights"] in ("near_ties", "past_ties")
    unit = 1 if signed else _SATURATED_GATE
    # The widest ranges of x and of the routing weights under which a token's sum fits the budget.
    for largest_x, largest_weight in _RANGES[-2:] if one_magnitude or rounding else _RANGES:
        largest_z = largest_x * (largest_weight if s["weight_on_input"] else 1)
        largest_h, largest_term = _largest_h_and_term(s, largest_z, largest_weight)
        if largest_term * s["k"] <= STORAGE_BUDGET:
            break

    # A quantized weight times each of the factors must be a code.
    background, factors = {4: (3, [1, 2]), 8: (15, [1, 2, 4, 8]), None: (3072 // unit, [])}[s.get("bits")]
    if one_magnitude:
        factors.append(-1 << s["bits"] - 1)
    if one_magnitude or rounding:
        background = 0  # it would not cancel exactly against values that are no integers
    columns, units = Pairing.draw(random, H), Pairing.draw(random, I)
    halves = 1 if s["gating"] == "none" else 2
    signal = nonzero_integers(random, 1, (L, halves, I), signed=signed)
    w1 = columns.weights(random, signal, largest_z, background)[:, :, units.pair]
    b1 = units.inputs(random, (L, halves), -signed, 1)
    signal = nonzero_integers(random, 1, (L, H), signed=signed)
    w2 = units.weights(random, signal, largest_h, background if signed else 0)
    row_unit = np.broadcast_to(np.array([unit, 1][:halves])[:, None], b1.shape)
    if s["gating"] == "interleaved":
        w1, b1, row_unit = w1.swapaxes(1, 2), b1.swapaxes(1, 2), row_unit.swapaxes(1, 2)
    w1, row_unit = w1.reshape(L, -1, H), row_unit.reshape(L, -1, 1)

    weights = nonzero_integers(random, largest_weight, ids.shape, signed=signed)
    if s["weights"] == "near_ties":
        weights = near_ties(random, ids.shape, s["dtype"])
    elif rounding:
        weights = past_ties(ids.shape, s["dtype"])
    inputs = {
        "x": columns.inputs(random, (s["T"],), -largest_x * signed, largest_x),
        "ids": thin_out(random, ids, STORAGE_BUDGET // largest_term),
        "weights": weights if s["weight_on_input"] else weights / 4,
        "b1": b1.reshape(L, -1, 1) * row_unit,
        "b2": random.integers(-signed, 1, (L, H)) * unit,
    }
    if "bits" not in s:
        return inputs | {"w1": w1 * row_unit, "w2": w2}
    if background and H >= 8:
        # Codes are too small to upset a float16 accumulator, so one pair of inputs is large.
        first, second = np.flatnonzero(columns.pair == 0)
        inputs["x"][:, [first, second]] *= 1024
        w1[..., first], w1[..., second] = 3, -3
    w1, s1 = with_scales(random, w1, _blocks(s, H), factors)
    w2, s2 = with_scales(random, w2, _blocks(s, I), factors)
    return inputs | {"w1": w1, "s1": s1 * row_unit, "w2": w2, "s2": s2}


def _largest_h_and_term(s: Settings, largest_product: int, largest_weight: int) -> tuple[int, int]:
    z = largest_product + s["b1"]
    h = z * z if s["activation"] == "relu2" else z
    if s["gating"] != "none":
        h *= z + int(abs(s["up_offset"]))
    return h, (h + s["b2"]) * (1 if s["weight_on_input"] else largest_weight)


def _blocks(s: Settings, columns: int) -> int:
    return columns // int(s["block_size"] or columns)

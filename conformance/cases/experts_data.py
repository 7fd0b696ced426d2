"""The inputs of Experts and QuantizedExperts.

Two patterns are exact. "integers" is for relu and relu2. "saturated" is for any activation: each gate is 0
or so large that the activation is the gate itself, to within its allowance; as no term is negative, nothing
cancels, and the rounding of a 16-bit output removes what is left. With ``activation_bits`` 8, x and h have
one magnitude a token besides, which int8 holds in blocks of any size. Under an activation scheme both give
way to `scheme_data`, and "anchored" asks for that alone.
"""

import math

import numpy as np

from moespec.spec.registry import operator
from moespec.spec.tensors import Array, Tensors
from . import formats, quantized_data, scheme_data
from .case import Signature
from .conditions import Point
from .factors import float32s, reach_limit, round_up
from .generator import Settings
from .integers import (
    HARD_TO_ROUND,
    STORAGE_BUDGET,
    Pairing,
    hard_to_round,
    nonzero_integers,
    thin_out,
    with_scales,
)
from .quantized_data import Stored, layer_of, scheme_of
from .random import Random
from .routing import expert_ids, poison_unread, routing_weights
from .values import biases, matrices, tokens

EXACT_PATTERNS = ("integers", "saturated", "anchored")
_SATURATED_GATE = 64
_RANGES = ((3, 3), (2, 3), (2, 2), (1, 2), (1, 1))
_POWERS_OF_TWO = (
    "dtype(x) != 'float32' and activation != 'relu2' and up_offset == 0 and limit == 0"
    " and not present(b1) and not present(b2)"
)
_NO_SCHEME = "activation_scheme == 'none'"
_ANCHORED = (
    "up_offset == 0 and limit == 0 and alpha >= 0.5 and H > 1 and (activation != 'relu2' or gating != 'none')"
    f" and ({scheme_data.ROUNDS_AWAY.format('x')})"
)
_ANY_EXACT = ("gate_softcap == 0 and up_softcap == 0 and norm_epsilon == 0", f"{_NO_SCHEME} or {_ANCHORED}")
_NEEDS = {
    "anchored": (f"not {_NO_SCHEME}",),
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
        f"{_NO_SCHEME} or weight_on_input == 0 and I > 1",
    ),
    "past_ties": (f"2 <= k <= 64 and weight_on_input == 0 and {_POWERS_OF_TWO}", f"{_NO_SCHEME} or I > 1"),
}
PRODUCTS = "T * k * N * H"
LATER_DEFAULTS: Settings = {"expert_map": None}
_ORDER = tuple(operator("QuantizedExperts").inputs)


def signature(s: Settings, rank: int) -> Signature:
    T, H, I, L, W = s["T"], s["H"], s["I"], s["L"], s["weight_dtype"]
    N = I if s["gating"] == "none" else 2 * I
    inputs: Signature = {
        "x": (s["dtype"], (T, H)),
        "ids": ("int32", (T, s["k"])),
        "weights": ("float32", (T, s["k"])),
    }
    stored = _stored(s)
    if stored:
        inputs |= stored[0].signature() | stored[1].signature()
        inputs |= quantized_data.calibrated_signature(s, L, "a1", "a2")
    else:
        inputs |= {"w1": (W, (L, N, H)), "w2": (W, (L, H, I))}
    inputs |= {name: (W, (L, rows)) for name, rows in (("b1", N), ("b2", H)) if s[name]}
    if s["expert_map"]:
        inputs["expert_map"] = ("int32", (s["num_experts"] or L,))
    if s["norm_epsilon"]:
        inputs["gamma"] = ("float32", (L, H))
    return dict(sorted(inputs.items(), key=lambda item: _ORDER.index(item[0])))


def draw(s: Settings, rank: int, random: Random) -> Tensors:
    local = range(s["expert_start"], s["expert_start"] + s["L"])
    ids = expert_ids(random, s["routing"], (s["T"], s["k"]), s["num_experts"] or local.stop, local)
    if s["matrix"] not in EXACT_PATTERNS:
        inputs = _real(s, random, ids)
    elif scheme := scheme_of(s):
        inputs = scheme_data.layer(s, random, scheme, ids, local.start)
    else:
        inputs = _exact(s, random, ids)
    unread = (inputs["ids"] < local.start) | (inputs["ids"] >= local.stop)
    inputs["weights"] = poison_unread(s["weights"], inputs["weights"], unread)
    if s["norm_epsilon"]:
        shape = s["L"], s["H"]
        inputs["gamma"] = random.uniform(0.4, 1.6, shape) * random.choices((1, 1, 1, -1), shape)
    return inputs | _mapped(s, random, inputs["ids"]) if s["expert_map"] else inputs


def encode(s: Settings, values: Tensors) -> Tensors:
    return values | {name: each for stored in _stored(s) for name, each in stored.encoded(values).items()}


def finish(s: Settings, random: Random) -> None:
    s.setdefault("weight_dtype", s["dtype"])
    end = s.get("expert_start", 0) + s["L"]
    if "after" in s:
        s["num_experts"] = end + s["after"]
    if s["routing"] == "distinct":
        s["k"] = min(s["k"], s.get("num_experts", end))
    if s["matrix"] in EXACT_PATTERNS:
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
        step = formats.width_step(s)
        s["H"], s["I"] = round_up(s["H"], step), round_up(s["I"], step)
        if s["matrix"] in EXACT_PATTERNS and scheme_of(s):
            s["H"] = max(s["H"], 2)
        # Small calls grow, or blocks could seldom be told from rows.
        if formats.has_partial_blocks(s) and max(s["H"], s["I"]) <= 128 and s["T"] < 1024 and s["L"] < 32:
            s |= {name: s[name] + 128 for name in random.pick(("", "H", "I", "HI", "HI", "HI"))}
        elif step > 2 and s["H"] == s["I"] == step:
            s[random.pick(("H", "I"))] *= 2


def needs(s: Settings) -> list[str]:
    conditions = [*_NEEDS.get(s["matrix"], ()), *_NEEDS.get(s["weights"], ()), *_NEEDS.get(s["routing"], ())]
    conditions += _ANY_EXACT if s["matrix"] in EXACT_PATTERNS else ()
    return [*conditions, *quantized_data.needs(s, "s1", "z1")]


def place(point: Point) -> Settings:
    settings = {"I": point["N"] // (1 if point["gating"] == "none" else 2)}
    settings |= quantized_data.settings_at(point, "s1", "z1") if "A" in point else {}
    mapped = "scattered" if point.get("present(expert_map)") else None
    return settings | {"weight_dtype": point.get("dtype(w1)"), "expert_map": mapped}


def _stored(s: Settings) -> list[Stored]:
    """Both matrices, if they are quantised."""
    H, I, L = s["H"], s["I"], s["L"]
    shapes = {"1": (L, I if s["gating"] == "none" else 2 * I, H), "2": (L, H, I)}
    return [layer_of(s, layer, shape) for layer, shape in shapes.items() if "bits" in s]


def _mapped(s: Settings, random: Random, ids: Array) -> Tensors:
    """Gives new ids to the experts, of which the first were the local ones, and the map that undoes that."""
    experts, local = s["num_experts"] or s["L"], s["L"]
    renamed = random.permutations((experts,))
    if s["expert_map"] == "strided":
        renamed = np.argsort(np.arange(experts) % -(-experts // local), kind="stable")
    places = np.where(np.arange(experts) < local, np.arange(experts), -1)
    if s["expert_map"] == "aliased":
        places[local::2] = random.integers(0, local - 1, places[local::2].shape)
    elif s["expert_map"] == "empty":
        places[:] = -1
    return {"ids": np.where(ids < 0, -1, renamed[ids]), "expert_map": places[np.argsort(renamed)]}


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
    if "bits" not in s:
        shapes = {"w1": (L, N, H), "w2": (L, H, I)}
        return inputs | {
            name: matrices(random, pattern, each, s["weight_dtype"]) for name, each in shapes.items()
        }
    first, second = _stored(s)
    # Only the last product has room for results of every size.
    inputs |= first.real(random, "normal" if pattern == "every_scale" else pattern)
    inputs |= second.real(random, pattern)
    if quantized_data.calibrated_signature(s, L, "a1"):
        exponents = s.get("exponents", {})
        of_x = exponents.get("x", 0)
        of_h = (of_x + exponents.get("s1", 0)) * (1 if s["gating"] == "none" else 2)
        for name, peak in (("a1", math.ldexp(3.5, of_x)), ("a2", math.ldexp(6, of_h))):
            inputs[name] = quantized_data.calibrated_scales(random, s, L, peak)
    return inputs


def _exact(s: Settings, random: Random, ids: Array) -> Tensors:
    H, I, L = s["H"], s["I"], s["L"]
    signed, one_magnitude = s["matrix"] == "integers", bool(s.get("activation_bits"))
    rounding = s["weights"] in HARD_TO_ROUND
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
    if rounding:
        weights = hard_to_round(random, s["weights"], ids.shape, s["dtype"])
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
    one, two = _stored(s)
    if one.form.name not in ("int4", "int8") or s["zeros"]:
        return inputs | one.exact(random, w1, (unit, 1)) | two.exact(random, w2)
    w1, s1 = with_scales(random, w1, one.blocks[-1], factors)
    w2, s2 = with_scales(random, w2, two.blocks[-1], factors)
    return inputs | {"w1": one.form.encode(w1), "s1": s1 * row_unit, "w2": two.form.encode(w2), "s2": s2}


def _largest_h_and_term(s: Settings, largest_product: int, largest_weight: int) -> tuple[int, int]:
    z = largest_product + s["b1"]
    h = z * z if s["activation"] == "relu2" else z
    if s["gating"] != "none":
        h *= z + int(abs(s["up_offset"]))
    return h, (h + s["b2"]) * (1 if s["weight_on_input"] else largest_weight)

"""Cases of ExpertChoiceMoE. Softmax weights are never exact, so only a capacity of 0 is."""

import numpy as np

from moespec.conformance.cases.case import Signature
from moespec.conformance.cases.factors import (
    ALIGNED,
    FLOATS,
    OFF,
    around_tiles,
    batches,
    beyond_float16,
    levels,
    only,
    past,
    twins,
)
from moespec.conformance.cases.generator import Factor, Generator, Group, Settings
from moespec.conformance.cases.random import Random
from moespec.conformance.cases.values import FINE_SUMS, HARD_TOKENS, biases, matrices, tokens
from moespec.spec.tensors import Array, Tensors


def _gate(random: Random, s: Settings) -> Array:
    B, S, E = shape = s["B"], s["S"], s["E"]
    # Each token's own offset leaves its probabilities alone, and upsets a ranking by logit.
    gate: Array = random.normal(shape, 1.2) + random.normal((B, S, 1), 2)
    match s["gate"]:
        case "ties":
            return gate[:, random.integers(0, 2, (S,))]
        case "equal":
            return gate[:, :1].repeat(S, axis=1)
        case "huge":
            return gate + random.choices((-200, -95, 95, 200), (B, S, 1))
        case "spread":
            return gate * 12
        case "close":
            return random.normal(shape, 1 / 256)
        case "last_chosen" | "repeats":
            if s["gate"] == "repeats":
                gate = gate[:, random.integers(0, S // 3, (S,))]
            gate[:, -1:], gate[:, -1:, -1] = 0, 6
        case "poisoned":
            gate[0, random.integer(0, S - 1), random.integer(0, E - 1)] = np.nan
            gate[-1, -1] = random.pick((np.inf, -np.inf))
    return gate


def _draw(s: Settings, rank: int, random: Random) -> Tensors:
    H, I, E, dtype, pattern = s["H"], s["I"], s["E"], s["dtype"], s["matrix"]
    poisoned = s["tokens"] == "poisoned"
    x = tokens(random, "normal" if poisoned else s["tokens"], (s["B"] * s["S"], H), dtype)
    if poisoned:
        x[0], x[-1, -1] = np.nan, np.inf
    # Where the experts' own precision is the point, a faint x keeps the residual from hiding it.
    gain = 1 if pattern == "normal" else 256
    return {
        "x": x.astype(np.float32) / gain,
        "gate": _gate(random, s),
        "bmm0": matrices(random, pattern, (E, I, H), dtype).astype(np.float32).mT * gain,
        "bias0": biases(random, pattern, (E, 1, I)),
        "bmm1": matrices(random, pattern, (E, H, I), dtype).astype(np.float32).mT * 4,
        "bias1": biases(random, pattern, (E, 1, H)),
    }


def _signature(s: Settings, rank: int) -> Signature:
    B, S, H, I, E = (s[name] for name in "BSHIE")
    shapes = {
        "x": (B, S, H),
        "gate": (B, S, E),
        "bmm0": (E, H, I),
        "bias0": (E, 1, I),
        "bmm1": (E, I, H),
        "bias1": (E, 1, H),
    }
    return {name: (s["dtype"], shape) for name, shape in shapes.items()}


def _finish(s: Settings, random: Random) -> None:
    S = s["S"]
    if s["room"] != "default":
        some = random.integer(S // 4, S // 2) + 1
        s["capacity"] = min({"zero": 0, "one": 1, "some": some, "all": S}[s["room"]], S)


_ROOMS: Factor = {"": {}, **{f"capacity_{name}": {"room": name} for name in ("one", "some", "all", "zero")}}
_SOME = only(_ROOMS, "capacity_some")
_SMALL: Settings = {"B": 2, "S": range(16, 24), "H": range(8, 20), "I": range(8, 20), "E": (2, 3)}
_SHAPES: Factor = {"": {}, "aligned": {"S": (32, 64, 128), "H": ALIGNED, "I": ALIGNED, "E": (2, 4, 8)}}
_EDGES: Factor = {
    **{f"{name}_gate": {"gate": name} for name in ("ties", "equal", "huge", "spread")},
    "poisoned_gate": {"gate": "poisoned", "B": 4},
    "poisoned": {"tokens": "poisoned", "B": 4},
    **only(HARD_TOKENS, "scaled", "vanishing", "loud"),
    "no_sequences": {"B": 0},
    "no_tokens": {"S": 0},
    "one_expert": {"E": 1},
}
_FINE: Factor = {
    "activation": {"matrix": "one_hot", "tokens": "wide", "E": 2},
    "close_gate": {"gate": "close"},
    **{name: {**data, "H": past(1024), "I": 8, "E": 2, "B": 1} for name, data in FINE_SUMS.items()},
    "small_terms_second": {"matrix": "positive", "I": past(1024), "H": 16, "E": 2},
}
_NARROW = range(4, 12)
_LONG: Factor = {
    "S1024": {"S": past(1024), "B": 2, "H": _NARROW, "I": _NARROW},
    "S4096": {"S": past(4096), "B": 1, "H": _NARROW, "I": _NARROW, "gate": "ties"},
    "S65536": {"S": past(65536), "B": 1, "H": 1, "I": 2, "E": 2},
    "B64": {"B": past(64), "S": range(16, 24), "H": _NARROW, "I": _NARROW},
    "H4096": {"H": past(4096), "I": _NARROW, "B": 1, "S": 17, "E": 2},
    "I4096": {"I": past(4096), "H": _NARROW, "B": 1, "S": 17, "E": 2},
    "E384": {"E": 384, "H": _NARROW, "I": _NARROW, "B": 1},
    "all128": {"S": past(128), "H": past(256), "I": past(128), "B": 2, "E": 2},
}

GENERATORS = {
    "ExpertChoiceMoE": Generator(
        defaults={
            "B": (1, 2, 3),
            "S": range(17, 80),
            "H": range(9, 50),
            "I": range(9, 50),
            "E": range(2, 7),
            "tokens": "normal",
            "matrix": "normal",
            "gate": "last_chosen",
            "room": "default",
        },
        options={
            "dtype": FLOATS,
            "act_type": levels("act_type", ("gelu", "relu")),
            "room": only(_ROOMS, "", "capacity_some"),
        },
        groups=[
            Group("dense", "small", settings=_SMALL, tier="quick"),
            Group("exact", "short", {"room": OFF}, settings={**_SMALL, "S": range(8, 16)}, tier="quick"),
            Group("exact", "residual", {"room": only(_ROOMS, "capacity_zero")}),
            Group(
                "dense",
                "mix",
                {"room": only(_ROOMS, "", "capacity_one", "capacity_some", "capacity_all"), "shape": _SHAPES},
                cross=None,
                strength=3,
            ),
            Group(
                "dense",
                "tiles",
                {"sizes": around_tiles("S", "H", "I"), "room": _SOME},
                settings={"E": 2, "gate": "repeats"},
            ),
            Group("edge", "at", {"edge": _EDGES}),
            twins(
                {"B": 2, "S": 32, "H": 16, "I": 24, "E": 3},
                {"relu": {"act_type": "relu"}, **only(_ROOMS, "capacity_all")},
            ),
            beyond_float16(
                {}, {"x": 24, "bmm0": -24, "bmm1": 24, "bias1": 24}, {"bmm0": 24, "bias0": 24, "bmm1": -24}
            ),
            Group("precision", "fine", {"data": _FINE, "room": _SOME, "act_type": {"gelu": {}}}),
            Group("dense", "long", {"size": _LONG}, settings={"gate": "repeats"}),
            Group("model", "ernie", {"room": OFF}, settings={"S": 128, "H": 48, "I": 192, "E": 32, "B": 2}),
            Group(
                "model",
                "real_ernie",
                {"room": OFF},
                settings={"S": 128, "H": 768, "I": 3072, "E": 32, "B": 10},
                tier="large",
            ),
            *batches("S", {"B": 1, "H": 64, "I": (64, 128), "E": (2, 4)}),
        ],
        finish=_finish,
        signature=_signature,
        draw=_draw,
        needs=lambda s: ["S >= 3"] * (s["gate"] == "ties"),
        products="B * E * C * H * I",
    )
}

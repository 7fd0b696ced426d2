"""Cases of DispatchFFNCombine, on one rank and on several."""

import numpy as np

from moespec.conformance.cases.case import Signature
from moespec.conformance.cases.conditions import Point
from moespec.conformance.cases.experts_factors import PAIRS
from moespec.conformance.cases.factors import (
    ALIGNED,
    BFLOAT16_ONLY,
    FLOATS,
    NARROW_FLOATS,
    OFF,
    OR_DENSE,
    TILES,
    around_tiles,
    batches,
    flag,
    on_ranks,
    only,
    past,
    reach_limit,
    tuning_ranges,
    twins,
)
from moespec.conformance.cases.generator import Factor, Factors, Generator, Group, Settings
from moespec.conformance.cases.integers import (
    STORAGE_BUDGET,
    Pairing,
    near_ties,
    nonzero_integers,
    thin_out,
    with_scales,
)
from moespec.conformance.cases.models import layers, whole_layers
from moespec.conformance.cases.random import Random
from moespec.conformance.cases.routing import ROUNDING, ROUTINGS, expert_ids, poison_unread, routing_weights
from moespec.conformance.cases.values import FINE_SUMS, HARD_TOKENS, quantized_matrices, tokens
from moespec.spec.tensors import Array, Tensors


def _draw(s: Settings, rank: int, random: Random) -> Tensors:
    T, L = s["T"][rank], s["L"]
    home = range(rank * L, rank * L + L) if s["stay_home"] else None
    ids = expert_ids(random, s["routing"], (T, s["k"]), s["world_size"] * L, home)
    inputs = (_exact if s["matrix"] == "integers" else _real)(s, random, ids)
    if not s["transB"]:
        inputs |= {name: inputs[name].mT for name in ("weight1", "weight2")}
    active = np.ones(T, bool)
    if s["mask"] is not None:
        # The setting is the share of active tokens. The first is never among them, and the last is if any is.
        active = random.chances(s["mask"], (T,))
        active[:1], active[-1:] = False, s["mask"] > 0
    if s["weights"] == "unread":
        inputs["x"][~active] = np.nan
    unread = (inputs["expert_idx"] < 0) | ~active[:, None] | (s["max_output_size"] == 0)
    return inputs | {"x_active_mask": active, "probs": poison_unread(s["weights"], inputs["probs"], unread)}


def _real(s: Settings, random: Random, ids: Array) -> Tensors:
    H, I, L = s["H"], s["I"], s["L"]
    weight1, scale1 = quantized_matrices(random, s["matrix"], (L, 2 * I, H), bits=8, blocks=1)
    weight2, scale2 = quantized_matrices(random, s["matrix"], (L, H, I), bits=8, blocks=1)
    return {
        "x": tokens(random, s["tokens"], (len(ids), H), s["dtype"]),
        "weight1": weight1,
        "weight2": weight2,
        "scale1": scale1,
        "scale2": scale2,
        "expert_idx": ids,
        "probs": routing_weights(random, s["weights"], ids.shape),
    }


def _exact(s: Settings, random: Random, ids: Array) -> Tensors:
    """Data that both quantisations leave alone, since x and h are integers that peak at 127, times 2^n.

    Column 0 of x is 127 and column 1 is 1. Every gate is 64 times column 1, which saturates it, and unit 0
    passes column 0 on. No term is negative, so a 16-bit output rounds away what division and sigmoid leave.
    """
    T, H, I, L = len(ids), s["H"], s["I"], s["L"]
    # A token meets the weights of other ranks, so all ranks pair their columns alike.
    columns, units = Pairing.draw(Random(s["seed"], H), H - 2), Pairing.draw(random, I - 1)
    x = np.hstack(
        [
            np.full((T, 1), 127),
            np.ones((T, 1)),
            columns.inputs(random, (T,), 0, 2 if s["weights"] == "near_ties" else 3),
        ]
    )
    w1, w2 = np.zeros((L, 2 * I, H), np.int16), np.zeros((L, H, I), np.int16)
    w1[:, :I, 1], w1[:, I, 0] = 1, 1
    w1[:, I + 1 :, 2:] = columns.weights(random, random.integers(1, 2, (L, I - 1)), 3, 15)[:, units.pair]
    w2[:, :, 1:] = units.weights(random, random.integers(1, 2, (L, H)), 6, 15)
    weight1, scale1 = with_scales(random, w1, blocks=1, choices=(1, 2, 4, 8))
    weight2, scale2 = with_scales(random, w2, blocks=1, choices=(1, 2, 4, 8))
    scale1[:, :I] *= 64
    largest_term = 3 * 2 * 2 * 2  # x, two signals and a probability
    probs = nonzero_integers(random, 2, ids.shape, signed=False) / 4
    return {
        "x": x * random.choices((1, 2), (T, 1)),
        "weight1": weight1,
        "weight2": weight2,
        "scale1": scale1,
        "scale2": scale2 / 64,
        "expert_idx": thin_out(random, ids, STORAGE_BUDGET // largest_term),
        "probs": near_ties(random, ids.shape, s["dtype"]) if s["weights"] == "near_ties" else probs,
    }


def _signature(s: Settings, rank: int) -> Signature:
    T, H, I, L = s["T"][rank], s["H"], s["I"], s["L"]
    signature: Signature = {
        "x": (s["dtype"], (T, H)),
        "weight1": ("int8", (L, 2 * I, H) if s["transB"] else (L, H, 2 * I)),
        "weight2": ("int8", (L, H, I) if s["transB"] else (L, I, H)),
        "expert_idx": ("int32", (T, s["k"])),
        "scale1": ("float32", (L, 2 * I)),
        "scale2": ("float32", (L, H)),
        "probs": ("float32", (T, s["k"])),
    }
    return signature if s["mask"] is None else {**signature, "x_active_mask": ("bool", (T,))}


def _finish(s: Settings, random: Random) -> None:
    ranks, T = s.get("world_size", 1), s["T"]
    if ranks > 1:
        s["group"] = "ep"
    s["T"] = [T if s["load"] == "equal" else random.integer(T // 4, T) for _ in range(ranks)]
    if s["load"] in ("idle_first", "idle_last"):
        s["T"][0 if s["load"] == "idle_first" else -1] = 0
    slots = sum(s["T"]) * s["k"]
    rooms = {
        "zero": 0,
        "cut": slots // (2 * ranks),
        "one_short": slots - 1,
        "all": slots,
        "ample": ranks * T * s["k"] + 100,
    }
    s["max_output_size"] = max(rooms[s["room"]], 0)
    reach_limit(s, s.get("swiglu_limit", 0))


def _needs(s: Settings) -> list[str]:
    exact = ["dtype(x) != 'float32' and swiglu_limit == 0 and H >= 3 and I >= 2"] * (
        s["matrix"] == "integers"
    )
    return exact + ["k == 1"] * (s["weights"] == "near_ties")


def _place(point: Point) -> Settings:
    return {"I": point["N"] // 2, "mask": 0.75 if point["present(x_active_mask)"] else None}


_LOADS: Factor = {"": {}, **{name: {"load": name} for name in ("unequal", "idle_first", "idle_last")}}
_EXACT: Factors = {"dtype": NARROW_FLOATS, "limit": OFF}
_INTEGERS: Settings = {"matrix": "integers"}
_SMALL: Settings = {"T": range(4, 10), "H": range(8, 34), "I": range(8, 20), "L": 2}
_SHAPES: Factor = {
    "": {},
    "aligned": {"H": (128, 256), "I": ALIGNED[:2], "L": (2, 4)},
    "decode": {"T": 1, "H": range(60, 140), "mask": None},
}
_EDGES: Factor = {
    **only(ROUTINGS, "no_expert", "dropped", "repeated", "first", "ends"),
    "no_tokens": {"T": 0},
    "exactly_full": {"routing": "last", "room": "all", "mask": None},
    "one_short": {"routing": "last", "room": "one_short", "mask": None},
    "no_room": {"room": "zero", "weights": "unread"},
    "unread": {"weights": "unread", "routing": "mixed", "mask": 0.6},
    "all_masked": {"mask": 0.0},
    **only(HARD_TOKENS, "scaled", "vanishing", "poisoned"),
}
_LOCAL_EDGES: Factor = {
    "one_expert": {"L": 1},
    "runs": {"routing": "runs", "T": 140, "k": 3, "L": 12},
    "faint_weights": {"weights": "faint"},
    "odd_scales": {"matrix": "odd_scales"},
    **only(HARD_TOKENS, "loud", "outliers"),
}
_FINE: Factor = {
    **{name: {**data, "H": past(1024), "I": 8, "L": 2} for name, data in FINE_SUMS.items()},
    "extreme_codes": {"matrix": "extreme", "tokens": "extreme", "H": past(1024), "L": 2},
    "activation": {"matrix": "one_hot", "tokens": "wide", "k": 1},
}
_NARROW = range(4, 12)
_LONG: Factor = {
    "T4096": {"T": past(4096), "H": _NARROW, "I": _NARROW, "k": 2},
    "T65536": {"T": past(65536), "H": 3, "I": 2, "k": 1, "routing": "skewed"},
    "H8192": {"H": past(8192), "I": _NARROW, "T": _NARROW, "L": 2},
    "I4096": {"I": past(4096), "H": _NARROW, "T": _NARROW, "L": 2},
    "L384": {"L": 384, "H": _NARROW, "I": _NARROW, "k": 8, "T": range(8, 12), "room": "all", "mask": None},
    "k32": {"k": past(32), "L": range(40, 70), "H": _NARROW, "I": _NARROW},
    "all128": {"T": past(128), "H": past(256), "I": past(128), "L": 2, "k": 2},
}
_BUSY: Factor = {
    "T512": {"T": past(512), "H": range(30, 40), "I": _NARROW, "k": 2, "room": "all", "mask": None},
    "L32": {"L": past(32), "k": 8, "H": _NARROW, "I": _NARROW},
    "H2048": {"H": past(2048), "I": _NARROW, "T": _NARROW},
    "I1024": {"I": past(1024), "H": _NARROW, "T": _NARROW},
    "stay_home": {"routing": "ends", "stay_home": 1},
}
_TWINS: Factor = {"limit": {"swiglu_limit": 0.625}, "overflow": {"room": "cut"}}
_CROWDED: Settings = {"routing": "last", "room": "all", "mask": None, "k": 1}
_ALL_RANKS = on_ranks(2, 4, 8)
_SPREAD: Settings = {"L": (1, 2, 3), "T": range(6, 24)}
# The corner that serving stacks use, and that is all some kernels take.
_USUAL: Factors = {"dtype": BFLOAT16_ONLY, "room": OFF, "routing": OFF}
_USUAL_SIZES: Settings = {"T": range(6, 24), "H": (64, 96, 128), "I": (16, 32), "L": (2, 3), "k": (2, 4)}

GENERATORS = {
    "DispatchFFNCombine": Generator(
        defaults={
            "T": range(9, 50),
            "H": range(9, 70),
            "I": range(9, 50),
            "L": range(2, 7),
            "k": range(1, 5),
            "tokens": "normal",
            "matrix": "normal",
            "routing": "distinct",
            "weights": "positive",
            "mask": None,
            "room": "ample",
            "load": "equal",
            "stay_home": 0,
        },
        options={
            "dtype": FLOATS,
            "transB": flag("transB"),
            "limit": {"": {}, "limit": {"swiglu_limit": (0.625, 0.875, 1.125, 1.5)}},
            "mask": {"": {}, "mask": {"mask": 0.75}},
            "room": {"": {}, "overflow": {"room": "cut"}},
            "routing": {"": {}, "mixed": {"routing": "mixed", "weights": "signed", "k": range(2, 6)}},
        },
        groups=[
            Group("dense", "small", settings=_SMALL, tier="quick"),
            Group("exact", "small", _EXACT, settings=_SMALL | _INTEGERS, tier="quick"),
            Group(
                "dense",
                "small",
                {"ranks": on_ranks(2), "load": _LOADS},
                strength=1,
                settings=_SMALL,
                tier="quick",
            ),
            Group("dense", "mix", {"shape": _SHAPES}, cross=None, strength=3),
            Group("exact", "mix", _EXACT, cross=None, strength=3, settings=_INTEGERS),
            Group("dense", "tiles", {"sizes": around_tiles("T", "H", "I")}, cross=(), settings={"L": (1, 2)}),
            Group(
                "exact",
                "tiles",
                {"sizes": around_tiles("T", "H", "I", sizes=TILES[2:]), **_EXACT},
                cross=(),
                settings={**_INTEGERS, "L": (1, 2)},
            ),
            Group("edge", "at", {"edge": {**_EDGES, **_LOCAL_EDGES}}),
            twins({"T": 16, "H": 32, "I": 16, "L": 3, "k": 2}, _TWINS),
            Group(
                "exact",
                "crowded",
                _EXACT,
                (),
                settings={**_LONG["T65536"], **_INTEGERS, **_CROWDED},
                fallbacks=OR_DENSE,
            ),
            Group("exact", "rounding", _EXACT, ("transB",), settings={**_INTEGERS, **ROUNDING}),
            Group("precision", "fine", {"data": _FINE}),
            Group("exact", "long", {"size": _LONG, **_EXACT}, settings=_INTEGERS),
            Group("dense", "long", {"size": _LONG, "dtype": only(FLOATS, "float32")}),
            Group("exact", "pairs", {"size": PAIRS, **_EXACT}, strength=1, settings=_INTEGERS),
            Group("model", "", {"model": layers(real_size=False), "dtype": BFLOAT16_ONLY}),
            Group("dense", "mix", {"ranks": _ALL_RANKS, "load": _LOADS}, cross=None, settings=_SPREAD),
            Group("exact", "mix", {"ranks": _ALL_RANKS, **_EXACT}, cross=None, settings=_SPREAD | _INTEGERS),
            Group("edge", "at", {"edge": _EDGES, "ranks": on_ranks(2, 8)}, cross=(), settings=_SPREAD),
            Group("dense", "usual", {"ranks": on_ranks(2), **_USUAL}, settings=_USUAL_SIZES, tier="quick"),
            Group(
                "dense",
                "usual_mix",
                {"ranks": _ALL_RANKS, "load": only(_LOADS, "", "unequal"), **_USUAL},
                cross=None,
                settings=_USUAL_SIZES,
            ),
            Group(
                "exact",
                "usual",
                {"ranks": _ALL_RANKS, **_USUAL, "limit": OFF},
                settings=_USUAL_SIZES | _INTEGERS,
            ),
            Group(
                "exact", "busy", {"ranks": _ALL_RANKS, "size": _BUSY, **_EXACT}, settings=_SPREAD | _INTEGERS
            ),
            Group(
                "model",
                "real",
                {"model": layers(real_size=True), "dtype": BFLOAT16_ONLY},
                settings={"T": range(33, 64)},
                tier="large",
            ),
            Group(
                "model",
                "real_ranks8",
                {"dtype": BFLOAT16_ONLY},
                settings={"world_size": 8, "T": 256, "H": 2048, "I": 768, "L": 16, "k": 8},
                tier="large",
            ),
            *batches("T", {"H": 64, "I": (32, 64), "L": (2, 3)}, {"ranks": {"": {}, **on_ranks(2)}}),
            Group(
                "exact",
                "tuned",
                {"range": tuning_ranges("T"), **_EXACT},
                strength=1,
                settings={**_INTEGERS, "H": 64, "I": 32},
                since=2,
                fallbacks=OR_DENSE,
            ),
            Group("model", "whole", {"model": whole_layers()}, since=2, keeps=("E", "k")),
        ],
        finish=_finish,
        signature=_signature,
        draw=_draw,
        needs=_needs,
        place=_place,
        products="world_size * T * k * N * H",
    )
}

"""Cases of Dispatch and GateDispatchPartial, which move data and so are exact whatever their kind."""

import numpy as np

from moespec.conformance.cases.case import Signature
from moespec.conformance.cases.conditions import Point
from moespec.conformance.cases.factors import (
    ALIGNED,
    BFLOAT16_ONLY,
    FLOATS,
    around_tiles,
    batches,
    levels,
    only,
    past,
    round_up,
    tuning_ranges,
    twins,
)
from moespec.conformance.cases.generator import Factor, Factors, Generator, Group, Settings
from moespec.conformance.cases.models import layers, whole_layers
from moespec.conformance.cases.random import Random
from moespec.conformance.cases.routing import ROUTINGS, expert_ids
from moespec.conformance.cases.values import special_values, tokens
from moespec.spec.tensors import FLOAT_TYPES, Tensors

_DEFAULTS: Settings = {
    "T": range(9, 70),
    "H": (*range(3, 70, 5), *ALIGNED),
    "E": range(3, 13),
    "k": range(2, 6),
    "tokens": "normal",
}
_ROUTING = levels("routing", ("distinct", "mixed"))
_EDGES: Factor = {
    **ROUTINGS,
    "runs": {"routing": "runs", "T": range(150, 200), "k": 3, "E": 12},
    "no_tokens": {"T": 0},
    "one_token": {"T": 1},
    "one_slot": {"k": 1},
    "one_expert": {"E": 1, "k": 1},
    "every_expert": {"E": (8, 16), "k": 16},
}
_LONG: Factor = {
    "T1024": {"T": past(1024), "H": past(128), "E": range(33, 70)},
    "T4096": {"T": past(4096), "H": range(4, 17), "k": 8, "E": range(257, 300)},
    "T65536": {"T": past(65536), "H": (1, 2, 3), "k": 2, "E": past(256), "routing": "skewed"},
    "H8192": {"H": past(8192), "T": range(3, 9)},
    "H65536": {"H": past(65536), "T": 3, "k": 2},
    "E384": {"E": 384, "T": range(100, 200), "k": 8},
    "E1024": {"E": past(1024), "T": range(100, 200), "k": 8},
    "E65536": {"E": past(65536), "H": range(2, 9)},
    "k64": {"k": past(64), "E": range(80, 140), "H": range(3, 20)},
}
# Just over 2^31 elements are written.
_PAST_INT32: Settings = {"T": past(32768), "k": 8, "H": 8192, "E": 64, "routing": "distinct"}


def _groups(*, roomy: Settings, edges_by: str) -> list[Group]:
    """``roomy`` are the settings under which the operator drops nothing."""
    return [
        Group("exact", "small", settings={"T": range(5, 12), "H": range(3, 20)}, tier="quick"),
        Group("edge", "small", cross=("routing",), settings={"T": 0}, tier="quick"),
        Group("dense", "mix", cross=None, strength=3),
        Group("exact", "tiles", {"sizes": around_tiles("T", "H", "E")}, cross=()),
        Group("edge", "at", {"edge": _EDGES}, cross=(edges_by,)),
        Group("precision", "special", settings={**roomy, "tokens": "special"}),
        Group("exact", "long", {"size": _LONG}, settings=roomy),
        Group(
            "exact", "wide", cross=("routing",), settings={**roomy, "T": past(1024), "H": past(1024), "k": 2}
        ),
        Group("model", "", {"model": layers(real_size=False)}, cross=(), settings={"T": range(100, 200)}),
        Group(
            "model",
            "real",
            {"model": layers(real_size=True)},
            cross=(),
            settings={"T": past(1024)},
            tier="large",
        ),
        Group(
            "exact", "past_int32", {"dtype": BFLOAT16_ONLY}, settings={**roomy, **_PAST_INT32}, tier="large"
        ),
        *batches("T", {"H": 64}),
        Group("exact", "tuned", {"range": tuning_ranges("T")}, cross=(), settings={"H": 64}, since=2),
        Group("model", "whole", {"model": whole_layers()}, since=2),
    ]


def _draw_dispatch(s: Settings, rank: int, random: Random) -> Tensors:
    return {
        "x": tokens(random, s["tokens"], (s["T"], s["H"]), s["dtype"]),
        "ids": expert_ids(random, s["routing"], (s["T"], s["k"]), s["E"]),
    }


def _dispatch_signature(s: Settings, rank: int) -> Signature:
    return {"x": (s["dtype"], (s["T"], s["H"])), "ids": ("int32", (s["T"], s["k"]))}


def _finish_dispatch(s: Settings, random: Random) -> None:
    s["num_experts"] = s["E"]


def _draw_partial(s: Settings, rank: int, random: Random) -> Tensors:
    slots = (s["T"], s["k"])
    local = range(s["expert_start_index"], s["expert_end_index"])
    # Weights play no part in what is kept, so zero, negative and NaN ones are among them.
    unusual = special_values(random, slots, "float32")
    return {
        "x": tokens(random, s["tokens"], (s["T"], s["H"]), s["dtype"]),
        "combine_weights": np.where(random.chances(0.3, slots), unusual, random.uniform(0, 1, slots)),
        "expert_id": expert_ids(random, s["routing"], slots, s["E"], local),
    }


def _partial_signature(s: Settings, rank: int) -> Signature:
    slots = (s["T"], s["k"])
    return {
        "x": (s["dtype"], (s["T"], s["H"])),
        "combine_weights": ("float32", slots),
        "expert_id": ("int32", slots),
    }


def _finish_partial(s: Settings, random: Random) -> None:
    E = s["num_experts"] = s["E"]
    s["k"] = min(s["k"], E)
    start = random.integer(1, E // 2) if s["shard"] in ("inner", "last") and E > 1 else 0
    end = random.integer(start + 1, max(E - 1, start + 1)) if s["shard"] in ("inner", "first") else E
    s["expert_start_index"], s["expert_end_index"] = start, end
    if s["room"] in ("exactly_full", "one_short"):
        s["T"], s["routing"] = round_up(s["T"], E), "balanced"
    slots = s["T"] * s["k"]
    share = -(-slots // E)
    s["capacity"] = {
        "zero": 0,
        "one": 1,
        "tight": max(share * 2 // 3, 1),
        "one_short": max(share - 1, 0),
        "exactly_full": share,
        "ample": (share + share // 8 + 3) if s["use_pad"] else slots + 1,
        "vast": 1 << 33,
    }[s["room"]]


def _place(point: Point) -> Settings:
    return {"E": point["num_experts"]}


def _rooms(*names: str) -> Factor:
    return {f"capacity_{name}": {"room": name} for name in names}


_PARTIAL_OPTIONS: Factors = {
    "dtype": levels("dtype", (*FLOAT_TYPES, "float64")),
    "mode": {"": {}, "padded": {"use_pad": 1}, "reverse": {"reverse_token_drop": 1}},
    "shard": {"": {}, **{f"{name}_shard": {"shard": name} for name in ("first", "inner", "last")}},
    "room": levels("room", ("tight", "ample")),
    "routing": _ROUTING,
}
_TWIN: Settings = {"T": 24, "H": 16, "E": 6, "k": 2, "routing": "distinct"}
_PARTIAL_TWINS: Factor = {
    **only(_PARTIAL_OPTIONS["mode"], "padded", "reverse"),
    **only(_PARTIAL_OPTIONS["shard"], "first_shard", "last_shard"),
    **_rooms("one"),
}

GENERATORS = {
    "Dispatch": Generator(
        defaults=_DEFAULTS,
        options={"dtype": FLOATS, "routing": _ROUTING},
        groups=[
            *_groups(roomy={}, edges_by="dtype"),
            Group("edge", "no_slots", settings={"k": 0}),
            Group(
                "exact",
                "filled",
                {"size": only(_LONG, "H8192", "E384", "k64"), "routing": only(_ROUTING, "distinct")},
                since=2,
            ),
            twins(_TWIN, {"more_experts": {"E": 9}}),
        ],
        finish=_finish_dispatch,
        signature=_dispatch_signature,
        draw=_draw_dispatch,
        place=_place,
    ),
    "GateDispatchPartial": Generator(
        defaults={**_DEFAULTS, "use_pad": 0, "reverse_token_drop": 0, "shard": "whole"},
        options=_PARTIAL_OPTIONS,
        conflicts=[("padded", "capacity_vast")],
        groups=[
            *_groups(roomy={"room": "ample", "shard": "whole"}, edges_by="mode"),
            twins({**_TWIN, "room": "tight"}, _PARTIAL_TWINS),
            Group("edge", "limit", {"room": _rooms("zero", "one", "vast")}, cross=("dtype", "mode")),
            Group(
                "edge", "limit", {"room": _rooms("one_short", "exactly_full")}, ("dtype", "mode"), strength=3
            ),
            Group(
                "exact",
                "cut",
                {"size": only(_LONG, "T1024", "T4096", "T65536", "E384", "k64")},
                cross=("mode",),
                settings={"room": "tight"},
            ),
        ],
        finish=_finish_partial,
        signature=_partial_signature,
        draw=_draw_partial,
        place=_place,
    ),
}

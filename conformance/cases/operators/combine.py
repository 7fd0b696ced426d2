"""Cases of Combine."""

import numpy as np

from moespec.conformance.cases.case import Signature
from moespec.conformance.cases.factors import (
    ALIGNED,
    BFLOAT16_ONLY,
    FLOATS,
    NARROW_FLOATS,
    around_tiles,
    batches,
    levels,
    only,
    past,
    tuning_ranges,
)
from moespec.conformance.cases.generator import Factor, Generator, Group, Settings
from moespec.conformance.cases.integers import STORAGE_BUDGET, near_ties, nonzero_integers
from moespec.conformance.cases.models import layers, whole_layers
from moespec.conformance.cases.random import Random
from moespec.conformance.cases.routing import ROUNDING, routing_weights
from moespec.conformance.cases.values import HARD_TOKENS, tokens
from moespec.spec.tensors import Array, Tensors


def _index(random: Random, s: Settings) -> Array:
    slots, R = (s["T"], s["k"]), s["R"]
    if R == 0 or s["k"] == 0:
        return np.full(slots, -1)
    if R == s["T"] * s["k"]:
        index = random.permutations((R,)).reshape(slots)
    else:
        index = random.integers(0, R - 1, slots)
        index[-1:, -1] = R - 1
    if s["index"] in ("dropped", "unread"):
        index[random.chances(0.25, slots)] = -1
        index[::5] = -1
    return index


def _draw(s: Settings, rank: int, random: Random) -> Tensors:
    slots, shape = (s["T"], s["k"]), (s["R"], s["H"])
    index = _index(random, s)
    if s["tokens"] == "integers":
        largest = STORAGE_BUDGET // (3 * s["k"])
        rows = nonzero_integers(random, largest, shape)
        weights = nonzero_integers(random, 3, slots) / 4
    elif s["weights"] == "near_ties":
        rows = random.powers_of_two(-3, 3, shape) * random.choices((1, -1), shape)
        weights = near_ties(random, slots, s["dtype"])
    else:
        rows = tokens(random, s["tokens"], shape, s["dtype"])
        weights = routing_weights(random, s["weights"], slots)
    if s["index"] == "unread":
        # Nothing about a slot that adds nothing may be looked at: its weight, its index, or its row.
        weightless = random.chances(0.3, slots)
        weights = np.where(
            weightless, random.choices((0.0, -0.0), slots), np.where(index < 0, np.nan, weights)
        )
        stray = random.choices((0, 0, s["R"] - 1, s["R"], -5, (1 << 31) - 1, -(1 << 31)), slots)
        index = np.where(weightless, stray, np.where((index == 0) | (index == s["R"] - 1), -1, index))
        rows[np.setdiff1d(np.arange(s["R"]), index[~weightless])] = np.nan
    return {"rows": rows, "weights": weights, "index": index}


def _signature(s: Settings, rank: int) -> Signature:
    slots = (s["T"], s["k"])
    return {"rows": (s["dtype"], (s["R"], s["H"])), "weights": ("float32", slots), "index": ("int32", slots)}


def _finish(s: Settings, random: Random) -> None:
    slots = s["T"] * s["k"]
    s.setdefault("R", slots // 3 + 1 if s["index"] == "shared" else slots)


def _needs(s: Settings) -> list[str]:
    if s["weights"] == "near_ties":
        return ["dtype(rows) != 'float32' and k == 1"]
    return [f"3 * k <= {STORAGE_BUDGET}"] * (s["tokens"] == "integers")


_INTEGERS: Settings = {"tokens": "integers"}
_SMALL: Settings = {"T": range(5, 12), "H": range(3, 20)}
_EDGES: Factor = {
    "no_tokens": {"T": 0},
    "no_tokens_some_rows": {"T": 0, "R": 5},
    "no_rows": {"R": 0},
    "no_rows_unread": {"R": 0, "index": "unread"},
    "unread": {"index": "unread"},
    "one_token": {"T": 1, "index": "permuted"},
    "no_slots": {"k": 0},
    "one_slot": {"k": 1},
    "faint_weights": {"weights": "faint"},
    "unit_weights": {"weights": "ones"},
    **only(HARD_TOKENS, "scaled", "vanishing"),
    "poisoned": {"tokens": "poisoned", "k": 2},
}
_FINE: Factor = {
    "small_terms": {"tokens": "near_one", "weights": "one_large", "k": range(16, 40)},
    "cancelling": {"tokens": "near_one", "weights": "signed", "k": 2},
    "one_term": {"k": 1, "T": range(100, 200), "H": 128},
    "one_sum": {"k": 2, "weights": "ones", "T": range(100, 200), "H": 128},
}
_LONG: Factor = {
    "T1024": {"T": past(1024), "H": past(64), "k": 2},
    "T4096": {"T": past(4096), "H": range(2, 9), "k": 8},
    "T65536": {"T": past(65536), "H": (1, 2, 3), "k": 2},
    "H8192": {"H": past(8192), "T": range(3, 9)},
    "H65536": {"H": past(65536), "T": 2, "k": 2},
    "k8": {"k": range(9, 17)},
    "k64": {"k": past(64), "H": range(3, 20)},
}

GENERATORS = {
    "Combine": Generator(
        defaults={
            "T": range(9, 70),
            "H": (*range(3, 70, 5), *ALIGNED),
            "k": range(2, 9),
            "tokens": "normal",
        },
        options={
            "dtype": FLOATS,
            "index": levels("index", ("permuted", "dropped", "shared")),
            "weights": levels("weights", ("positive", "signed")),
        },
        groups=[
            Group("dense", "small", settings=_SMALL, tier="quick"),
            Group("exact", "small", settings={**_SMALL, **_INTEGERS}, tier="quick"),
            Group(
                "edge",
                "small",
                {"edge": only(_EDGES, "unread", "no_rows")},
                (),
                settings=_SMALL,
                tier="quick",
            ),
            Group("dense", "mix", cross=None, strength=3),
            Group("exact", "tiles", {"sizes": around_tiles("T", "H")}, settings=_INTEGERS),
            Group("exact", "rounding", {"dtype": NARROW_FLOATS}, ("index",), settings=ROUNDING),
            Group("edge", "at", {"edge": _EDGES}),
            Group("precision", "fine", {"data": _FINE}),
            Group("exact", "long", {"size": _LONG, "index": {"": {"index": "permuted"}}}, settings=_INTEGERS),
            Group("dense", "long", {"size": only(_LONG, "T1024", "H8192", "k64")}),
            Group(
                "exact",
                "wide",
                {"dtype": BFLOAT16_ONLY},
                settings={**_INTEGERS, "T": past(1024), "H": past(1024), "k": 2},
            ),
            Group("model", "", {"model": layers(real_size=False)}, cross=()),
            Group(
                "model",
                "real",
                {"model": layers(real_size=True)},
                cross=(),
                settings={"T": past(512)},
                tier="large",
            ),
            Group(
                "dense",
                "past_int32",
                {"dtype": BFLOAT16_ONLY},
                settings={"R": past(1 << 18), "H": 8192, "T": 256},
                tier="large",
            ),
            *batches("T", {"H": 64}),
            Group(
                "exact", "tuned", {"range": tuning_ranges("T")}, (), settings={**_INTEGERS, "H": 64}, since=2
            ),
            Group("model", "whole", {"model": whole_layers()}, since=2),
        ],
        finish=_finish,
        signature=_signature,
        draw=_draw,
        needs=_needs,
        products="64 * T * k * H",
    )
}

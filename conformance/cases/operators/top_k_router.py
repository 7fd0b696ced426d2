"""Cases of TopKRouter. None is exact, since no score is."""

from itertools import product

import numpy as np

from moespec.conformance.cases.case import Signature
from moespec.conformance.cases.conditions import Point
from moespec.conformance.cases.factors import (
    FLOATS,
    OFF,
    TILES,
    around_tiles,
    batches,
    beyond_float16,
    flag,
    float32s,
    levels,
    of_opset_2,
    only,
    past,
    tuning_ranges,
    twins,
)
from moespec.conformance.cases.generator import Factor, Factors, Generator, Group, Settings
from moespec.conformance.cases.models import MODELS
from moespec.conformance.cases.random import Random, Shape
from moespec.conformance.cases.routing import expert_ids
from moespec.spec.tensors import Array, Tensors

_ROWS = (
    "ties",
    "equal",
    "minus_infinity",
    "few_finite",
    "poisoned",
    "huge",
    "spread",
    "low",
    "underflow",
    "close",
    "ascending",
)
# A sigmoid of -12.9 is 2.5e-6, of which LFM2's epsilon is a large part.
_BEST_LOGITS: tuple[float, ...] = (
    -150,
    -100,
    -85,
    -70,
    -60,
    -46,
    -35,
    -28,
    -22,
    -18,
    -16,
    -14,
    -12.9,
    -11,
    -9,
    -7,
    -5,
    -3,
    -1,
)
_BEST_LOGITS += (0, 1, 3, 5, 8, 11, 14, 17, 19.5, 21, 25, 45, 87, 90, 200, 10000)


def _logits(random: Random, pattern: str, shape: Shape, dtype: str) -> Array:
    T, E = shape
    logits = random.normal(shape, 1.5).astype(np.float64)
    match pattern:
        case "assorted":
            patterns = random.shuffled((*_ROWS, "ties", "ties", "normal", "normal", "normal"))
            for first, name in enumerate(patterns):
                rows = logits[first :: len(patterns)]
                rows[:] = _logits(random, name, rows.shape, dtype)
        case "ties":
            logits = np.take_along_axis(logits, random.integers(0, min(E, 3) - 1, shape), axis=1)
        case "equal":
            logits[:] = logits[:, :1]
        case "minus_infinity" | "few_finite":
            logits[random.chances(0.3 if pattern == "minus_infinity" else 0.9, shape)] = -np.inf
            logits[np.arange(T), random.integers(0, E - 1, (T,))] = 0.5
        case "poisoned":
            poison = random.integers(0, 4, (T, 1))
            one = np.arange(E) == random.choices((0, E // 2, E - 1), (T, 1))
            kinds = [poison == 0, poison == 1, (poison == 2) & one, (poison == 3) & one]
            logits = np.select(kinds, [np.nan, -np.inf, np.nan, np.inf], logits)
        case "huge":
            logits += random.choices((12, 60, 100, 1000, 30000), (T, 1))
        case "spread":
            logits *= random.choices((4, 30, 3000), (T, 1))
        case "low":
            logits -= random.uniform(5, 26, (T, 1))
        case "faint":
            logits = logits / 3 - 15
        case "underflow":
            logits -= random.choices((50, 110, 200, 30000), (T, 1))
        case "close":
            # Neither scores nor float32 logits survive rounding to 16 bits, and float32 scores do.
            logits = random.permutations(shape) / 8192 + (dtype == "float32")
        case "whole_range":
            # Each token has another best logit, since exp, softplus and epsilon act differently at each.
            best = np.resize(random.shuffled(_BEST_LOGITS), (T, 1)) + random.uniform(-0.2, 0.2, (T, 1))
            logits += best - logits.max(axis=1, keepdims=True)
        case "ascending":
            logits.sort(axis=1)
    return logits


def _bias(random: Random, s: Settings) -> Array:
    E = s["E"]
    bias = random.normal((E,), 1 if s["bias_on_logits"] else 1 / E if s["score"] == "softmax" else 0.2)
    if s["logits"] != "normal":
        bias = random.choices(bias[: 2 + E // 16], (E,))  # or no tie would survive it
    match s["bias"]:
        case "negative":
            return bias - 3  # every selection score is below a sentinel of 0 or -1
        case "large":
            return bias + 12
        case "abyss":
            return random.uniform(-2e30, -1e30, (E,))
        case "fine":
            return 1 + random.permutations((E,)) / 8192
        case "poisoned":
            bias[random.integer(0, E - 1)] = random.pick((np.nan, np.inf, -np.inf))
    return bias


def _draw(s: Settings, rank: int, random: Random) -> Tensors:
    inputs = {"logits": _logits(random, s["logits"], (s["T"], s["E"]), s["dtype"]), "bias": _bias(random, s)}
    if s["given_ids"]:
        inputs["given_ids"] = expert_ids(random, s["given_ids"], (s["T"], s["k"]), s["E"])
    return inputs


def _signature(s: Settings, rank: int) -> Signature:
    bias: Signature = {"bias": ("float32", (s["E"],))} if s["bias"] else {}
    given: Signature = {"given_ids": ("int32", (s["T"], s["k"]))} if s["given_ids"] else {}
    return {"logits": (s["dtype"], (s["T"], s["E"])), **bias, **given}


def _place(point: Point) -> Settings:
    return {
        "bias": "small" if point["present(bias)"] else None,
        "given_ids": "mixed" if point.get("present(given_ids)") else None,
    }


def _finish(s: Settings, random: Random) -> None:
    groups = s.get("num_groups", 1)
    size = max(s["E"] // groups, 2 if s.get("group_score") == "top2_sum" else 1)
    if groups > 1:
        s["top_groups"] = min(s.get("top_groups", random.integer(1, groups - 1)), groups)
    s["E"] = size * groups
    s["k"] = min(s["k"], size * s.get("top_groups", 1))


_ALL = 1 << 20
_GROUPS = (2, 3, 4, 5, 8)
_OPTIONS: Factors = {
    "dtype": FLOATS,
    "score": levels("score", ("softmax", "sigmoid")),
    "normalize": flag("normalize"),
    "scale": {"": {}, "scale": {"scale": float32s(2.5, 2.827, 0.37, 16, 1.01)}},
    "groups": {
        "": {},
        "max": {"num_groups": _GROUPS},
        "top2_sum": {"num_groups": _GROUPS, "group_score": "top2_sum"},
    },
    "bias": {"": {}, "bias": {"bias": "small"}, "negative_bias": {"bias": "negative"}},
}
_EDGES: Factor = {
    "no_tokens": {"T": 0},
    "one_token": {"T": 1, "logits": "normal"},
    "one_slot": {"k": 1},
    "every_expert": {"k": _ALL},
    "smallest_groups": {"E": 1},
    "every_group": {"num_groups": _GROUPS, "top_groups": _ALL},
    "many_groups": {"num_groups": (16, 33, 40, 64), "E": 256},
    "few_of_many_groups": {"num_groups": past(64), "E": 520, "top_groups": (2, 3, 4), "k": 9},
    "abyss_bias": {"bias": "abyss"},
    "poisoned_bias": {"bias": "poisoned"},
    **levels("logits", ("ties", "minus_infinity", "poisoned", "underflow")),
}
_FINE: Factor = {
    **levels("logits", ("close", "low")),
    "fine_bias": {"bias": "fine", "logits": "equal"},
}
# Sigmoid routers work at such logits and biases, where a score vanishes beside its bias.
_SWAMPED: Factor = {
    "faint": {"logits": "faint"},
    "large_bias": {"bias": "large"},
    "faint_large_bias": {"logits": "faint", "bias": "large"},
}
_LONG: Factor = {
    "T1024": {"T": past(1024), "E": range(33, 70), "logits": "normal"},
    "T4096": {"T": past(4096), "E": range(6, 17)},
    "E384": {"E": 384},
    "E512": {"E": 512, "T": past(128)},
    "E1024": {"E": past(1024), "T": range(16, 24)},
    "k32": {"k": past(32), "E": range(300, 400), "T": range(16, 24)},
}
_HUGE: Factor = {
    "T65536": {"T": past(65536), "E": (6, 7), "k": 2, "logits": "normal"},
    "T2048_E128": {"T": past(2048), "E": (128, 160), "k": 8, "logits": "normal"},
    "E4096": {"E": past(4096), "T": range(16, 20), "k": past(128)},
}
_MODELS: Factor = {
    name: {"E": model.E, "k": model.k, "normalize": 1, **model.router} for name, model in MODELS.items()
}
_TWINS: Factor = {
    "k": {"k": 3},
    "sigmoid": {"score": "sigmoid"},
    "normalize": {"normalize": 1},
    "scale": {"scale": 2.5},
    "groups4": {"num_groups": 4, "top_groups": 1},
    "groups8": {"num_groups": 8, "top_groups": 1},
    "two_groups": {"num_groups": 8, "top_groups": 2},
    "top2_sum": {"num_groups": 8, "top_groups": 2, "group_score": "top2_sum"},
}
_NO_OPTIONS: Factors = {name: OFF for name in _OPTIONS if name != "dtype"}
_ASSORTED = {"logits": "assorted", "T": range(48, 80)}

_SOFTPLUS = levels("score", ("sqrt_softplus",))
_CHOICES: Factor = {
    "logit_bias": {"bias": "small", "bias_on_logits": 1},
    "given_ids": {"given_ids": ("distinct", "mixed", "mixed")},
}
# The first shows at ordinary logits, and the others only at low ones.
_EPSILONS: Factor = {
    label: {"normalize": 1, "epsilon": float32s(*values)}
    for label, values in (("epsilon", (0.125, 0.3, 1)), ("epsilon_6", (1e-6,)), ("epsilon_20", (1e-20,)))
}
_OPTIONS_2: Factors = {
    "score": {**_OPTIONS["score"], **_SOFTPLUS},
    "normalize": {**_OPTIONS["normalize"], **only(_EPSILONS, "epsilon")},
    "bias": {**only(_OPTIONS["bias"], "", "bias"), **_CHOICES},
}
_GIVEN: Factor = {
    **levels("given_ids", ("no_expert", "repeated", "dropped", "ends")),
    "no_tokens": {"T": 0},
    "E1024": _LONG["E1024"],
    "k32": _LONG["k32"],
}
_MODELS_2: Factor = {
    "lfm2": {"E": 32, "k": 4, "score": "sigmoid", "bias": "small", **_EPSILONS["epsilon_6"]},
    "deepseek_v4": {
        "E": 256,
        "k": 6,
        "score": "sqrt_softplus",
        "bias": "small",
        "normalize": 1,
        "scale": 1.5,
    },
    "deepseek_v4_hash": {
        "E": 256,
        "k": 6,
        "score": "sqrt_softplus",
        "given_ids": "distinct",
        "normalize": 1,
        "scale": 1.5,
    },
}
_TWINS_2: Factor = {
    **_SOFTPLUS,
    "logit_bias": {"bias_on_logits": 1},
    "epsilon": {"epsilon": 0.25},
    "other_epsilon": {"epsilon": 0.5},
}
_WHOLE_RANGE: Settings = {"logits": "whole_range", "T": range(70, 100)}
_OPSET_2 = of_opset_2(
    Group("dense", "small", cross=None, strength=1, settings={"T": range(3, 9)}, tier="quick"),
    Group(
        "precision",
        "small",
        {"normalize": only(_EPSILONS, "epsilon_6")},
        ("score",),
        1,
        _WHOLE_RANGE | {"T": 35, "E": 8},
        "quick",
    ),
    Group("dense", "mix", cross=None),
    *batches(
        "T", {"E": (8, 32, 64, 256), "k": (1, 2, 4, 6, 8)}, cross=("dtype", "score", "bias"), strength=1
    ),
    Group("edge", "assorted", cross=("dtype", "score", "normalize", "bias"), settings=_ASSORTED),
    Group(
        "edge",
        "at",
        {"edge": _EDGES, "score": _SOFTPLUS, "bias": only(_OPTIONS["bias"], "", "bias")},
        strength=1,
        settings=_ASSORTED,
    ),
    Group(
        "edge",
        "given",
        {"edge": _GIVEN, "bias": OFF, "groups": OFF},
        strength=1,
        settings=_ASSORTED | {"given_ids": "mixed"},
    ),
    Group(
        "edge",
        "logit_bias",
        {
            "data": {
                **levels("bias", ("negative", "large", "poisoned")),
                **_FINE,
                **only(_EDGES, "ties", "minus_infinity"),
            },
            "bias": OFF,
            "groups": OFF,
        },
        strength=1,
        settings=_CHOICES["logit_bias"],
    ),
    Group(
        "precision",
        "whole_range",
        {"normalize": {**_OPTIONS["normalize"], **_EPSILONS}},
        ("dtype", "score"),
        settings=_WHOLE_RANGE,
    ),
    Group("precision", "fine", {"data": {**_FINE, **_SWAMPED}, "score": _SOFTPLUS, "bias": OFF}, strength=1),
    Group("edge", "long", {"size": _LONG, "score": _SOFTPLUS}, ("bias",), 1, _ASSORTED),
    twins({"T": 24, "E": 32, "k": 4, "bias": "small", "normalize": 1}, _TWINS_2, only(FLOATS, "float32")),
    Group("model", "", {"model": _MODELS_2, **_NO_OPTIONS}, settings={"T": range(100, 200)}),
)

GENERATORS = {
    "TopKRouter": Generator(
        defaults={
            "T": range(20, 70),
            "E": (*range(8, 72, 3), 8, 16, 32, 64, 128),
            "k": range(2, 10),
            "logits": "normal",
            "bias": None,
        },
        options=_OPTIONS,
        later_options={2: _OPTIONS_2},
        later_defaults={"given_ids": None},
        conflicts=list(product(("max", "top2_sum"), _CHOICES)),
        groups=[
            Group("dense", "small", strength=1, cross=None, settings={"T": range(3, 9)}, tier="quick"),
            Group("edge", "small", settings={**_ASSORTED, "T": 16, "E": range(8, 20)}, tier="quick"),
            Group("dense", "mix", cross=None, strength=3),
            Group("edge", "assorted", cross=None, strength=4, settings=_ASSORTED),
            Group("edge", "at", {"edge": _EDGES}, settings=_ASSORTED),
            Group(
                "edge",
                "tiles",
                {"sizes": around_tiles("T", "E", sizes=(*TILES[1:], 4)), "groups": OFF},
                cross=(),
                settings={**_ASSORTED, "k": range(1, 18)},
            ),
            twins({"T": 24, "E": 32, "k": 4}, _TWINS),
            beyond_float16({}, {"logits": 24}),
            Group("precision", "fine", {"data": _FINE}, cross=("dtype", "score")),
            Group("edge", "long", {"size": _LONG}, cross=None, settings=_ASSORTED),
            Group("edge", "huge", {"size": _HUGE}, settings=_ASSORTED),
            Group("model", "", {"model": _MODELS, **_NO_OPTIONS}, settings={"T": range(100, 200)}),
            Group(
                "model",
                "prefill",
                {"model": _MODELS, **_NO_OPTIONS},
                cross=(),
                settings={"T": past(16384)},
                tier="large",
            ),
            Group("dense", "T65536_E384", settings={"T": past(65536), "E": 384}, tier="large"),
            *batches("T", {"E": (8, 16, 32, 64, 128, 256), "k": (1, 2, 4, 6, 8)}),
            Group(
                "dense",
                "tuned",
                {"range": tuning_ranges("T")},
                settings={"E": (32, 64), "k": (2, 4)},
                since=2,
            ),
            Group(
                "precision",
                "swamped",
                {"data": _SWAMPED, "bias": OFF},
                ("dtype", "score", "normalize"),
                4,
                since=2,
            ),
            *_OPSET_2,
        ],
        finish=_finish,
        signature=_signature,
        draw=_draw,
        place=_place,
    )
}

"""Cases of Experts."""

from moespec.conformance.cases import experts_data
from moespec.conformance.cases.experts_factors import (
    CAPPED,
    CONFLICTS,
    DEFAULTS,
    EDGES,
    EXACT_2,
    FAST,
    FEW_EXPERTS,
    FINE,
    HUGE,
    INTEGERS,
    LONG,
    MANY_ROWS,
    MAP_EDGES,
    MAPS,
    NORM,
    ONE_HOT,
    OPTIONS,
    OPTIONS_2,
    OR_SMOOTH,
    PAIRS,
    PAST_INT32,
    PLAIN,
    PLAIN_2,
    RARER,
    RECTIFIED,
    ROUNDED,
    SATURATED,
    SHAPES,
    SMALL,
    SMALL_EDGES,
    SMOOTH,
    TILES,
    TUNED,
    USUAL,
    WHOLE_MODELS,
    WIDE,
    models,
    oversights,
    twins_2,
)
from moespec.conformance.cases.factors import (
    BFLOAT16_ONLY,
    FLOATS,
    NARROW_FLOATS,
    OFF,
    OR_DENSE,
    batches,
    float32s,
    of_opset_2,
    only,
    tuning_ranges,
)
from moespec.conformance.cases.generator import Factor, Factors, Generator, Group, Settings
from moespec.conformance.cases.routing import ROUNDING

_MIXED_TYPES: Factor = {
    f"{narrow}_weights": {"dtype": "float32", "weight_dtype": narrow} for narrow in NARROW_FLOATS
}
_NARROW = {"dtype": NARROW_FLOATS}
_USUAL = {"dtype": FLOATS, **USUAL}
# Most tokens use neither of the two experts that are not finite, and must keep their results.
_BAD_EXPERTS: Settings = {"matrix": "poisoned", "L": range(8, 12), "k": 2, "T": range(20, 40)}
_AVOIDING: Factor = {"dropped": {"routing": "dropped"}, "shard": {"expert_start": 3, "after": 3}}

_ADDITIONS: Factor = {**only(CAPPED, "caps"), **only(MAPS, "map"), **NORM}
_ALONE: Factors = {**PLAIN_2, "addition": _ADDITIONS}
_CAPPED: Factors = {"limit": CAPPED, "activation": only(OPTIONS["activation"], "silu", "silu_alpha")}
_NORMED: Factor = {
    **only(EDGES, "scaled", "vanishing", "poisoned", "no_expert", "repeated"),
    "H4096": LONG["H4096"],
    "H1": {"H": 1},
    # The mean square is about as large as epsilon; and the squares pass float16's range.
    "epsilon": {"norm_epsilon": float32s(1e-6), "exponents": {"w2": -9}, "b2": 0},
    "large": {"exponents": {"w2": 8}},
}
_OPSET_2 = of_opset_2(
    Group("dense", "small", {**_ALONE, "dtype": FLOATS}, strength=1, settings=SMALL, tier="quick"),
    Group("exact", "small", {**RECTIFIED, **EXACT_2, "shard": MAPS}, (), 1, SMALL | INTEGERS, "quick"),
    Group("dense", "mix", cross=None),
    *batches("T", FAST, {"limit": {**OFF, **CAPPED}}, ("dtype", "shard", "norm"), 1),
    Group(
        "exact",
        "map",
        {**RECTIFIED, **EXACT_2, "shard": MAPS},
        strength=1,
        settings=INTEGERS,
        fallbacks=OR_SMOOTH,
    ),
    Group("edge", "map", {"edge": MAP_EDGES, "shard": OFF}, strength=1),
    Group("edge", "norm", {"edge": _NORMED, "norm": NORM, "dtype": FLOATS}),
    Group("edge", "caps", {"data": only(EDGES, "loud", "poisoned", "vanishing"), **_CAPPED}, strength=1),
    Group("precision", "caps", {**_CAPPED, "norm": OFF, "dtype": FLOATS}, settings=ONE_HOT),
    # Under a cap far above most values, a tanh must be accurate near 0.
    Group(
        "precision",
        "wide_caps",
        {**PLAIN_2, "dtype": FLOATS},
        settings=ONE_HOT | {"gate_softcap": 30.0, "up_softcap": 50.0},
    ),
    Group("dense", "tiles", {"sizes": TILES, **PLAIN_2}, strength=1, settings=FEW_EXPERTS | NORM["norm"]),
    Group("dense", "long", {"size": only(LONG, "T1024", "I4096", "k32", "all128"), **_ALONE}, strength=1),
    *twins_2({}),
)

GENERATORS = {
    "Experts": Generator(
        defaults=DEFAULTS,
        options={"dtype": {**FLOATS, **_MIXED_TYPES}, **OPTIONS},
        later_options={2: OPTIONS_2},
        later_defaults=experts_data.LATER_DEFAULTS,
        conflicts=CONFLICTS,
        groups=[
            Group("dense", "small", cross=("dtype", "activation"), strength=1, settings=SMALL, tier="quick"),
            Group("dense", "small_usual", _USUAL, settings=SMALL, tier="quick"),
            Group("exact", "small", RECTIFIED, strength=1, settings=SMALL | INTEGERS, tier="quick"),
            Group("edge", "small", {"edge": SMALL_EDGES}, cross=(), settings=SMALL, tier="quick"),
            Group("dense", "mix", {"shape": SHAPES}, cross=None, strength=3),
            Group("dense", "usual", {"shape": SHAPES, **_USUAL}),
            Group("exact", "mix", RECTIFIED, cross=None, settings=INTEGERS),
            Group(
                "exact", "saturated", {"shape": SHAPES, **_NARROW, **SMOOTH}, strength=3, settings=SATURATED
            ),
            Group("exact", "usual", {"shape": {**SHAPES, **LONG}, **USUAL, **_NARROW}, settings=SATURATED),
            Group("exact", "rounding", {**_NARROW, **ROUNDED}, settings=ROUNDING),
            Group("exact", "tiles", {"sizes": TILES, **RECTIFIED}, settings=FEW_EXPERTS | INTEGERS),
            Group("dense", "tiles", {"sizes": TILES, **_USUAL}, settings=FEW_EXPERTS),
            Group("edge", "at", {"edge": EDGES}, cross=("weight_on_input",)),
            Group("edge", "usual", {"edge": EDGES, **_USUAL}),
            Group("edge", "loud", cross=("dtype", "activation"), settings={"tokens": "loud"}),
            Group("precision", "activation", cross=("dtype", "activation"), settings=ONE_HOT),
            Group("precision", "fine", {"data": FINE}),
            Group("dense", "long", {"size": LONG, **_USUAL}),
            Group("dense", "long_smooth", {"size": LONG, **RARER}, cross=()),
            Group("exact", "long", {"size": LONG, **RECTIFIED}, settings=INTEGERS),
            Group(
                "exact",
                "huge",
                {"size": HUGE, "dtype": FLOATS, **RECTIFIED},
                settings=INTEGERS,
                fallbacks=OR_SMOOTH,
            ),
            Group(
                "exact", "pairs", {"size": PAIRS, "dtype": FLOATS, **RECTIFIED}, strength=1, settings=INTEGERS
            ),
            Group("dense", "pairs", {"size": PAIRS, **_USUAL}),
            Group("dense", "huge", {"size": HUGE, **_USUAL}, strength=1),
            *oversights("w1", "w2", {}),
            Group("dense", "wide", _USUAL, settings=WIDE),
            Group("model", "", {**models(real_size=False), "dtype": FLOATS}),
            Group("model", "real", {**models(real_size=True), "dtype": BFLOAT16_ONLY}, tier="large"),
            Group(
                "dense", "past_int32", {"dtype": BFLOAT16_ONLY, **PLAIN}, settings=PAST_INT32, tier="large"
            ),
            *batches("T", FAST),
            Group(
                "dense", "tuned", {"range": tuning_ranges("T", up_to=128), **_USUAL}, settings=TUNED, since=2
            ),
            Group(
                "exact",
                "tuned",
                {"range": tuning_ranges("T", above=128), **_NARROW, **USUAL},
                settings=TUNED | SATURATED,
                since=2,
                fallbacks=OR_DENSE,
            ),
            Group(
                "dense",
                "tuned",
                {"range": tuning_ranges("T", above=128), **USUAL, "dtype": only(FLOATS, "float32")},
                settings=TUNED | {"H": 32},
                since=2,
            ),
            Group(
                "exact",
                "rows",
                {"size": MANY_ROWS, **_NARROW, **USUAL},
                settings=SATURATED,
                since=2,
                fallbacks=OR_DENSE,
            ),
            Group("dense", "rows", {"size": MANY_ROWS, **USUAL, "dtype": only(FLOATS, "float32")}, since=2),
            Group(
                "model",
                "whole",
                {**WHOLE_MODELS, "dtype": FLOATS},
                settings={"T": range(33, 64)},
                since=2,
                keeps=("E", "k"),
            ),
            Group("edge", "bad_experts", {"slots": _AVOIDING, **_USUAL}, settings=_BAD_EXPERTS, since=2),
            *_OPSET_2,
        ],
        finish=experts_data.finish,
        signature=experts_data.signature,
        draw=experts_data.draw,
        needs=experts_data.needs,
        place=experts_data.place,
        products=experts_data.PRODUCTS,
    )
}

"""Cases of Experts."""

from moespec.conformance.cases import experts_data
from moespec.conformance.cases.experts_factors import (
    CONFLICTS,
    DEFAULTS,
    EDGES,
    FAST,
    FEW_EXPERTS,
    FINE,
    HUGE,
    INTEGERS,
    LONG,
    MANY_ROWS,
    ONE_HOT,
    OPTIONS,
    OR_SMOOTH,
    PAIRS,
    PAST_INT32,
    PLAIN,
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
)
from moespec.conformance.cases.factors import (
    BFLOAT16_ONLY,
    FLOATS,
    NARROW_FLOATS,
    OR_DENSE,
    batches,
    only,
    tuning_ranges,
)
from moespec.conformance.cases.generator import Factor, Generator, Group
from moespec.conformance.cases.routing import ROUNDING

_MIXED_TYPES: Factor = {
    f"{narrow}_weights": {"dtype": "float32", "weight_dtype": narrow} for narrow in NARROW_FLOATS
}
_NARROW = {"dtype": NARROW_FLOATS}
_USUAL = {"dtype": FLOATS, **USUAL}

GENERATORS = {
    "Experts": Generator(
        defaults=DEFAULTS,
        options={"dtype": {**FLOATS, **_MIXED_TYPES}, **OPTIONS},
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
        ],
        finish=experts_data.finish,
        signature=experts_data.signature,
        draw=experts_data.draw,
        needs=experts_data.needs,
        place=experts_data.place,
        products=experts_data.PRODUCTS,
    )
}

"""Cases of Experts."""

from moespec.conformance.cases import experts_data
from moespec.conformance.cases.experts_factors import (
    CONFLICTS,
    DEFAULTS,
    EDGES,
    FEW_EXPERTS,
    FINE,
    HUGE,
    INTEGERS,
    LONG,
    ONE_HOT,
    OPTIONS,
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
    USUAL,
    WIDE,
    models,
    oversights,
)
from moespec.conformance.cases.factors import BFLOAT16_ONLY, FLOATS, NARROW_FLOATS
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
            Group("exact", "huge", {"size": HUGE, "dtype": FLOATS, **RECTIFIED}, settings=INTEGERS),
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
        ],
        finish=experts_data.finish,
        signature=experts_data.signature,
        draw=experts_data.draw,
    )
}

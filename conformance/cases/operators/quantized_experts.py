"""Cases of QuantizedExperts. Widths are rounded up to whole blocks, so most groups keep blocks small."""

from moespec.conformance.cases import experts_data, formats, quantized_experts_groups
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
    OPTIONS_2,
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
    OFF,
    OR_DENSE,
    batches,
    only,
    past,
    tuning_ranges,
)
from moespec.conformance.cases.formats import BLOCKS
from moespec.conformance.cases.generator import Factor, Factors, Generator, Group, Settings
from moespec.conformance.cases.routing import ROUNDING
from moespec.conformance.cases.values import HARD_TOKENS

_BITS: Factor = {"int4": {"bits": 4}, "int8": {"bits": 8}}
_A8: Factor = {"a8": {"activation_bits": 8}}
_FORMAT = ("dtype", "bits", "block_size", "activation_bits")
# The two as one factor, so that every format meets every level of another.
_WEIGHTS: Factors = {
    "bits": {f"{a}_{b}".strip("_"): {**_BITS[a], **BLOCKS[b]} for a in _BITS for b in BLOCKS},
    "block_size": OFF,
}

_ROWS: Factors = {"block_size": OFF}
_SMALL_BLOCKS: Factors = {"block_size": {"": {"block_size": (0, 32)}}}
_EXACT: Factors = {**RECTIFIED, "activation_bits": OFF}
_SATURATED: Factors = {"dtype": NARROW_FLOATS, **SMOOTH, "activation_bits": OFF}
_ONE_MAGNITUDE: Factors = {**_SATURATED, "activation_bits": _A8, "b1": OFF, "up_offset": OFF}
# int8 weights with a scale a row and int8 activations: all that some accelerators take.
_W8A8: Factors = {
    **USUAL,
    **_ROWS,
    "dtype": NARROW_FLOATS,
    "bits": only(_BITS, "int8"),
    "activation_bits": _A8,
}
_REAL: Factors = {"dtype": BFLOAT16_ONLY, "block_size": only(BLOCKS, "block32")}
_LARGEST: Factors = {**_REAL, **PLAIN, "bits": only(_BITS, "int8")}
_WIDE_BLOCKS: Factors = {"block_size": only(BLOCKS, "block64", "block128", "block256")}
_LONG_BLOCKS: Factor = {
    "T256": {"T": past(256), "L": 1, "k": 1},
    "H2048": {"H": past(2048), "T": range(4, 12), "L": 1},
    "I2048": {"I": past(2048), "T": range(4, 12), "L": 1},
}
_LONG_FORMATS: Factor = {
    **only(LONG, "T1024", "H4096", "I4096", "k32", "all128"),
    "L64": {"L": past(64), "k": 8, "T": range(4, 8)},
}
# Both of a token's slots name one expert, so that nothing is rounded but their sum.
_SUM_ROUNDING: Settings = {**SATURATED, "weights": "past_ties", "routing": "last", "k": 2}
# The scales grow, or a kernel that keeps them in float16 could lose them.
_EQUAL_TERMS: Factor = {
    "H16384": {**HUGE["H16384"], "exponents": {"x": -8, "s1": 8}},
    "I16384": {**HUGE["I16384"], "exponents": {"s2": 8}},
}
_CODES: Factor = {
    "odd_scales": {"matrix": "odd_scales"},
    "extreme_codes": {"matrix": "extreme", "tokens": "extreme", "H": past(1024), "I": 32, "L": 2},
    **only(HARD_TOKENS, "scaled", "vanishing", "outliers"),
}

GENERATORS = {
    "QuantizedExperts": Generator(
        defaults=DEFAULTS,
        options={
            "dtype": FLOATS,
            "bits": _BITS,
            "block_size": BLOCKS,
            "activation_bits": {**OFF, **_A8},
            **OPTIONS,
        },
        later_options={2: {**formats.OPTIONS, **OPTIONS_2}},
        later_defaults=experts_data.LATER_DEFAULTS | formats.LATER_DEFAULTS,
        conflicts=[*CONFLICTS, *formats.CONFLICTS],
        groups=[
            Group("dense", "small", _ROWS, ("dtype", "activation"), 1, SMALL, "quick"),
            Group("dense", "small", {"block_size": only(BLOCKS, "block32")}, settings=SMALL, tier="quick"),
            Group("dense", "small_w8", _W8A8, settings=SMALL, tier="quick"),
            Group("exact", "small", {**_EXACT, **_ROWS}, strength=1, settings=SMALL | INTEGERS, tier="quick"),
            Group("edge", "small", {"edge": SMALL_EDGES, **_ROWS}, cross=(), settings=SMALL, tier="quick"),
            Group("dense", "mix", {"shape": SHAPES}, cross=None, settings=FEW_EXPERTS),
            Group("dense", "formats", cross=_FORMAT, strength=4, settings={"L": 2}),
            Group("dense", "usual", {"shape": SHAPES, **USUAL}, cross=_FORMAT, settings={"L": 2}),
            Group("exact", "mix", _EXACT, cross=None, settings=FEW_EXPERTS | INTEGERS),
            Group("exact", "saturated", _SATURATED, ("bits", "block_size"), settings=FEW_EXPERTS | SATURATED),
            Group(
                "exact", "one_magnitude", {**_ONE_MAGNITUDE, **_SMALL_BLOCKS}, ("bits",), settings=SATURATED
            ),
            Group("exact", "w8", {"shape": {**SHAPES, **LONG}, **_W8A8}, settings=SATURATED),
            Group("exact", "rounding", {**_SATURATED, **ROUNDED, **_SMALL_BLOCKS}, settings=ROUNDING),
            Group("exact", "tiles", {"sizes": TILES, **_EXACT, **_ROWS}, settings=FEW_EXPERTS | INTEGERS),
            Group("dense", "tiles", {"sizes": TILES, **_W8A8}, strength=1, settings=FEW_EXPERTS),
            Group("edge", "at", {"edge": EDGES, **_SMALL_BLOCKS}, cross=("bits",)),
            Group("edge", "w8", {"edge": EDGES, **_W8A8}, strength=1),
            Group("edge", "codes", {"data": _CODES}, cross=_FORMAT, settings={"L": 2}),
            Group("edge", "loud", _SMALL_BLOCKS, cross=("activation",), settings={"tokens": "loud"}),
            Group(
                "precision",
                "activation",
                {**_SMALL_BLOCKS, "activation_bits": OFF},
                ("dtype", "activation"),
                settings=ONE_HOT,
            ),
            Group("precision", "a8", {**RARER, **_ROWS, "activation_bits": _A8}, ("bits",), settings=ONE_HOT),
            Group("precision", "fine", {"data": FINE, **_SMALL_BLOCKS}),
            Group(
                "dense",
                "long",
                {"size": LONG, **_SMALL_BLOCKS, **USUAL},
                cross=("bits", "activation_bits"),
                strength=3,
            ),
            Group("dense", "pairs", {"size": PAIRS, **_ROWS, **USUAL}, cross=("activation_bits",)),
            Group("dense", "long_blocks", {"size": _LONG_BLOCKS, **_WIDE_BLOCKS, **RARER}, cross=()),
            Group("exact", "long", {"size": LONG, **_EXACT, **_SMALL_BLOCKS}, settings=INTEGERS),
            Group("exact", "huge", {"size": HUGE, **_EXACT, **_ROWS}, settings=INTEGERS, fallbacks=OR_SMOOTH),
            Group("exact", "huge", {"size": HUGE, **_W8A8}, strength=1, settings=SATURATED),
            Group(
                "dense", "wide", {**USUAL, "block_size": only(BLOCKS, "block128")}, ("bits",), settings=WIDE
            ),
            *oversights("s1", "s2", {"bits": 8}),
            Group("model", "", {**models(real_size=False), **_SMALL_BLOCKS}, cross=("bits",)),
            Group("model", "real", {**models(real_size=True), **_REAL}, tier="large"),
            Group("dense", "past_int32", _LARGEST, settings=PAST_INT32, tier="large"),
            Group(
                "exact",
                "sum_rounding",
                {**USUAL, **_SMALL_BLOCKS, "dtype": NARROW_FLOATS},
                ("activation_bits",),
                settings=_SUM_ROUNDING,
                since=2,
            ),
            Group(
                "precision",
                "equal_terms",
                {"size": _EQUAL_TERMS, **USUAL, **_SMALL_BLOCKS},
                ("dtype", "activation_bits"),
                3,
                {"tokens": "extreme", "matrix": "positive"},
                since=2,
            ),
            Group("dense", "huge", {"size": HUGE, **USUAL, **_ROWS}, strength=1, since=2),
            *batches("T", FAST | {"L": (2, 3)}),
            Group(
                "dense",
                "tuned",
                {"range": tuning_ranges("T", up_to=128), **_WEIGHTS, **USUAL},
                (),
                settings=TUNED | {"L": 2},
                since=2,
            ),
            Group(
                "exact",
                "tuned",
                {"range": tuning_ranges("T", above=128), **_WEIGHTS, **USUAL, "dtype": NARROW_FLOATS},
                settings=TUNED | SATURATED | {"k": 1},
                since=2,
                fallbacks=OR_DENSE,
            ),
            Group(
                "exact",
                "rows",
                {"size": MANY_ROWS, **USUAL, "dtype": NARROW_FLOATS},
                ("block_size",),
                settings=SATURATED,
                since=2,
                fallbacks=OR_DENSE,
            ),
            Group(
                "dense", "long_formats", {"size": _LONG_FORMATS, **_WIDE_BLOCKS, **USUAL}, cross=(), since=2
            ),
            Group(
                "model",
                "whole",
                {**WHOLE_MODELS, **_SMALL_BLOCKS},
                settings={"T": range(33, 64)},
                since=2,
                keeps=("E", "k"),
            ),
            *quantized_experts_groups.GROUPS,
        ],
        finish=experts_data.finish,
        signature=experts_data.signature,
        draw=experts_data.draw,
        encode=experts_data.encode,
        needs=experts_data.needs,
        place=experts_data.place,
        products=experts_data.PRODUCTS,
    )
}

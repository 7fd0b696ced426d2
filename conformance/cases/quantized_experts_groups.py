"""The cases of what opset 2 adds to QuantizedExperts."""

from . import formats
from .experts_factors import (
    EDGES,
    EXACT_2,
    FEW_EXPERTS,
    FINE,
    HUGE,
    INTEGERS,
    LONG,
    MANY_ROWS,
    MAP_EDGES,
    ONE_HOT,
    OPTIONS,
    PAST_INT32,
    PLAIN_2,
    RECTIFIED,
    SATURATED,
    SMALL,
    SMOOTH,
    TILES,
    USUAL,
    models,
    twins_2,
)
from .factors import (
    BFLOAT16_ONLY,
    FLOATS,
    NARROW_FLOATS,
    OFF,
    OR_DENSE,
    batch_sizes,
    batches,
    beyond_float16,
    of_opset_2,
    only,
    tuning_ranges,
    twins,
)
from .formats import COMMON, SHIPPED, fixed, where, without
from .generator import Factor, Factors, Group, Settings
from .models import as_shipped
from .routing import ROUNDING

_COMMON = fixed(COMMON)
_USUAL: Factors = {**USUAL, "norm": OFF}
_SCHEMES = fixed(where(SHIPPED))
_ANCHORED: Settings = {"matrix": "anchored"}
_WITH_ANCHORS: Factors = {
    "activation": {"": {"activation": ("silu", "silu", "relu", "gelu", "gelu_tanh")}},
    "up_offset": OFF,
    "limit": OFF,
    "norm": OFF,
}
# Under a scheme this data is anchored too.
_EXACT_USUAL: Factors = {**_COMMON, **_USUAL, "dtype": NARROW_FLOATS}
_NO_SCHEME: Factors = {"activation_bits": only(formats.ACTIVATIONS, "x_float"), **EXACT_2}
_FORMAT = ("bits", "block_size", "scales")
_IN_BLOCKS = fixed(formats.EXACT_IN_BLOCKS)
_PARTIAL: Factor = {
    f"H{H}_I{I}": {"H": H, "I": I} for H, I in zip(formats.PARTIAL, formats.PARTIAL[::-1], strict=True)
}
_GATING: Factors = {"gating": OPTIONS["gating"]}
_FAST: Settings = {"H": 128, "I": (64, 128), "L": (2, 3), "k": (1, 2, 2)}
_TWO: Settings = {"L": 2, "k": (1, 2), "T": range(9, 30)}
_TWIN: Settings = {**formats.FORMATS["fp8_row"], "T": 16, "H": 256, "I": 32, "L": 2, "k": 2}
_HUGE: Factor = {
    f"{size}_{label}": {**{**HUGE, **MANY_ROWS}[size], **COMMON[label]}
    for size, label in (
        ("T65536", "fp8_row_x_fp8_token"),
        ("H16384", "fp8_block_x_fp8_block"),
        ("H16384", "fp8_row_x_fp8_token"),
        ("I16384", "fp8_row_x_fp8_token"),
        ("I16384", "mxfp4_x_mxfp8"),
        ("L1024", "nvfp4_x_nvfp4"),
        ("one_experts_rows32768", "fp8_tensor_x_fp8_static"),
    )
}
_SLOTS: Settings = {"k": (8, 9, 10), "L": 12, "T": range(6, 12), "H": 64, "I": 32}
_NEW_FORMATS = without(formats.FORMATS, only(formats.FORMATS, "int8", "int4"))
_ROUTINGS = only(EDGES, *(label for label in EDGES if label not in formats.HARD_ROWS))
_BYTE_SCALES = fixed(only(SHIPPED, "mxfp4_x_float", "mxfp8_x_mxfp8", "nvfp4_x_float"))
_EVERY_SCALE: Factor = {
    "low": {"scale_codes": [0, 127], "exponents": {"s1": 20}},
    "high": {"scale_codes": [127, 254], "exponents": {"s1": -2}},
}


def _models(*, real_size: bool) -> Factors:
    shipped = as_shipped(models(real_size=real_size)["model"])
    return {**fixed(OFF), "model": shipped, **PLAIN_2, "dtype": BFLOAT16_ONLY}


GROUPS = of_opset_2(
    Group("dense", "small", {}, ("dtype", "bits", "activation_bits"), 1, SMALL, "quick"),
    Group(
        "exact",
        "small",
        {**_SCHEMES, **_WITH_ANCHORS, "dtype": NARROW_FLOATS},
        (),
        1,
        SMALL | _ANCHORED,
        "quick",
    ),
    Group(
        "exact",
        "small",
        {**fixed(without(formats.EXACT, where(SHIPPED))), **RECTIFIED, **EXACT_2},
        (),
        1,
        SMALL | INTEGERS,
        "quick",
    ),
    Group("dense", "mix", {"batch": batch_sizes("T")}, cross=None, settings={"L": 2, "k": (1, 2)}),
    *batches("T", _FAST, fixed(SHIPPED), ("dtype",), 1),
    Group("dense", "usual", {**fixed(SHIPPED), **_USUAL}, settings=_TWO | {"tokens": "uneven"}),
    Group("exact", "formats", {**_NO_SCHEME, **RECTIFIED}, ("dtype", *_FORMAT), 1, FEW_EXPERTS | INTEGERS),
    Group(
        "exact",
        "saturated",
        {**_NO_SCHEME, **SMOOTH, "dtype": NARROW_FLOATS},
        _FORMAT,
        1,
        FEW_EXPERTS | SATURATED,
    ),
    Group(
        "exact",
        "schemes",
        {"activation_bits": formats.QUANTISING, **_WITH_ANCHORS, "dtype": NARROW_FLOATS},
        ("gating",),
        settings=_ANCHORED,
    ),
    Group(
        "exact",
        "float32",
        {**fixed(where(formats.EXACT_IN_FLOAT32)), **_WITH_ANCHORS, "dtype": only(FLOATS, "float32")},
        settings=_ANCHORED,
    ),
    Group(
        "exact",
        "tiles",
        {"sizes": TILES, **_EXACT_USUAL},
        strength=1,
        settings=FEW_EXPERTS | SATURATED,
        fallbacks=OR_DENSE,
    ),
    Group(
        "exact",
        "partial",
        {"sizes": _PARTIAL, **_EXACT_USUAL, **_IN_BLOCKS, **_GATING},
        strength=1,
        settings=_TWO | SATURATED,
    ),
    Group("dense", "partial", {"sizes": _PARTIAL, **_IN_BLOCKS, **_GATING}, strength=1, settings=_TWO),
    Group("edge", "at", {"edge": _ROUTINGS, **_COMMON, **_USUAL}, strength=1),
    Group(
        "edge",
        "map",
        {"edge": only(MAP_EDGES, "aliased", "empty", "unread"), **_COMMON, "shard": OFF},
        strength=1,
    ),
    Group(
        "edge", "rows", {"data": formats.HARD_ROWS, **fixed(where(COMMON)), **_USUAL}, cross=(), settings=_TWO
    ),
    Group(
        "edge",
        "codes",
        {"data": formats.HARD_CODES, **_COMMON, **_USUAL},
        cross=(),
        settings={"L": (6, 8), "k": (1, 2)},
    ),
    Group("edge", "high_zeros", {"dtype": BFLOAT16_ONLY}, settings=formats.HIGH_ZEROS, plain=True),
    Group(
        "edge",
        "calibration",
        {"data": formats.MISCALIBRATED, **fixed(where(SHIPPED, "fp8_static", "nvfp4")), **_USUAL},
        cross=(),
    ),
    Group(
        "edge",
        "every_scale",
        {"data": _EVERY_SCALE, **_BYTE_SCALES, **PLAIN_2, "dtype": only(FLOATS, "float32", "bfloat16")},
        strength=1,
        settings={"matrix": "every_scale", "H": 64, "I": 32, "L": 2, "k": 1},
    ),
    Group("precision", "quantiser", {**_SCHEMES, **_USUAL}, strength=1, settings=ONE_HOT | {"L": 2}),
    Group("precision", "fine", {"data": FINE, **_COMMON, **_USUAL}, strength=1, settings={"T": 8}),
    *(
        beyond_float16(
            {**SHIPPED[label], **_TWO},
            {"x": 24, "s1": -24},
            {"s1": 12, "s2": -24},
            {"s2": 24},
            dtypes=BFLOAT16_ONLY,
            name=f"range_{label}",
        )
        for label in ("fp8_block_x_float", "nvfp4_x_nvfp4")
    ),
    twins(_TWIN, formats.TWINS, BFLOAT16_ONLY),
    *twins_2(formats.FORMATS["int8"]),
    Group("dense", "calibrated", formats.PER_EXPERT, _FORMAT, 1, _TWO),
    Group("dense", "scales", {**_NO_SCHEME, **_USUAL}, ("dtype", "scales"), settings=_TWO),
    Group(
        "dense",
        "a8",
        {
            "batch": {"one": {"T": 1}, **batch_sizes("T")},
            "activation_bits": only(formats.ACTIVATIONS, "x_a8"),
            **_USUAL,
            "bits": _NEW_FORMATS,
        },
        (),
        settings={"L": 2, "k": 2},
    ),
    Group(
        "exact",
        "slots",
        {**_SCHEMES, **_USUAL, "dtype": NARROW_FLOATS},
        (),
        1,
        _SLOTS | _ANCHORED,
        fallbacks=OR_DENSE,
    ),
    Group(
        "exact",
        "rounding",
        {**_SCHEMES, **_USUAL, "dtype": NARROW_FLOATS},
        (),
        1,
        _ANCHORED | ROUNDING | {"L": 2},
    ),
    Group("dense", "slots", {**_SCHEMES, **_USUAL}, (), 1, _SLOTS),
    Group(
        "precision",
        "lone_codes",
        {**fixed(SHIPPED), **_USUAL},
        (),
        1,
        {"matrix": "lone_codes", "H": 128, "I": 64, "L": 2, "k": 1, "T": 12},
    ),
    Group(
        "exact", "long", {"size": LONG, **_EXACT_USUAL}, strength=1, settings=SATURATED, fallbacks=OR_DENSE
    ),
    Group(
        "exact",
        "huge",
        {"size": _HUGE, "dtype": BFLOAT16_ONLY},
        settings=SATURATED,
        plain=True,
        fallbacks=OR_DENSE,
    ),
    Group("dense", "long", {"size": LONG, **_COMMON, **_USUAL}, strength=1),
    Group(
        "exact",
        "tuned",
        {"range": tuning_ranges("T"), **_EXACT_USUAL},
        strength=1,
        settings={"H": 64, "I": 32, "L": 3, "k": 1} | SATURATED,
        fallbacks=OR_DENSE,
    ),
    Group("model", "", _models(real_size=False)),
    Group("model", "real", _models(real_size=True), tier="large"),
    Group(
        "dense",
        "past_int32",
        {"dtype": BFLOAT16_ONLY},
        settings=PAST_INT32 | COMMON["fp8_block_x_fp8_block"],
        tier="large",
        plain=True,
    ),
)

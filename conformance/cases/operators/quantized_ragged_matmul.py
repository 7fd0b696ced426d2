"""Cases of QuantizedRaggedMatMul. The dtype uint8 stands for rows that arrive as codes."""

from moespec.conformance.cases import formats, quantized_ragged_data, ragged
from moespec.conformance.cases.factors import (
    BFLOAT16_ONLY,
    FLOATS,
    NARROW_FLOATS,
    OFF,
    OR_DENSE,
    around_tiles,
    batches,
    beyond_float16,
    flag,
    of_opset_2,
    only,
    past,
    roomy,
    tuning_ranges,
    twins,
)
from moespec.conformance.cases.formats import COMMON, SHIPPED, fixed, pair, where
from moespec.conformance.cases.generator import Factor, Factors, Generator, Group, Settings
from moespec.conformance.cases.models import as_shipped, layers
from moespec.conformance.cases.ragged import EDGES, INTEGERS, LONG, SHAPES, SMALL
from moespec.conformance.cases.values import FINE_SUMS

_CODES: Factor = {"uint8": {"dtype": "uint8"}}
_INT8_ROWS = pair("int8", "int8_token")
_SHIPPED: Factor = {**SHIPPED, **_INT8_ROWS}
_ACTIVATIONS: Factor = {**formats.ACTIVATIONS, **formats.SCHEME_LEVELS}
_OPTIONS: Factors = {
    "dtype": {**FLOATS, **_CODES},
    **formats.OPTIONS,
    "activation_bits": _ACTIVATIONS,
    "out_type": {"": {}, **{f"to_{name}": {"out_type": name} for name in ("float32", "float16")}},
    "padded": flag("padded"),
    "bias": flag("bias"),
    "rows": ragged.SPARE_ROWS,
}
_CONFLICTS = [
    *formats.CONFLICTS,
    *(
        ("uint8", label)
        for label, each in {**_ACTIVATIONS, **_SHIPPED}.items()
        if "activation_scheme" not in each
    ),
    *((dtype, label) for dtype in FLOATS for label in ("x_int8_token", *_INT8_ROWS)),
]

_ANY = fixed(_SHIPPED)
_COMMON = fixed({**COMMON, **_INT8_ROWS})
# Exact data under a scale of p / 448 needs a 16-bit result, unless the rows are codes.
_NARROW_OR_CODES: Factors = {"dtype": {**NARROW_FLOATS, **_CODES}}
_EXACT: Factors = {**fixed({**formats.EXACT, **_INT8_ROWS}), **_NARROW_OR_CODES}
_EXACT_COMMON: Factors = {**_COMMON, **_NARROW_OR_CODES}
_AS_CODES: Factors = {**fixed({**where(COMMON), **_INT8_ROWS}), "dtype": _CODES}
_OUT_TYPES: Factors = {"dtype": _CODES, "out_type": only(_OPTIONS["out_type"], "to_float32", "to_float16")}
_WIDE_RESULT: Factors = {"dtype": {**only(FLOATS, "float32", "bfloat16"), **_CODES}, "out_type": OFF}
_EVERY_SCALE: Factor = {
    "low": {"scale_codes": [0, 127], "exponents": {"rows": 40}},
    "high": {"scale_codes": [127, 254], "exponents": {"rows": -3}},
}
_BYTE_SCALES = fixed(only(SHIPPED, "mxfp4_x_float", "mxfp8_x_mxfp8", "nvfp4_x_float", "nvfp4_x_nvfp4"))
_PARTIAL: Factor = {
    f"K{K}_N{N}": {"K": K, "N": N} for K, N in zip(formats.PARTIAL, formats.PARTIAL[::-1], strict=True)
}
_IN_BLOCKS = fixed(formats.EXACT_IN_BLOCKS)
_HUGE = only(LONG, "R65536", "K16384", "N8192", "E1024")
# For each dtype, a format that lets the other sizes stay small.
_NARROWEST: Factor = {
    dtype: {"dtype": dtype, **each}
    for dtype, each in (
        ("float32", COMMON["fp8_tensor_x_fp8_static"]),
        ("float16", formats.FORMATS["int4_zeros"]),
        ("bfloat16", COMMON["fp8_row_x_fp8_token"]),
        ("uint8", COMMON["fp8_block_x_fp8_block"]),
    )
}
_FAST: Settings = {"K": (128, 256), "N": (64, 128, 256), "E": (2, 3)}
_FEW: Settings = {"E": (2, 3)}
_TWIN: Settings = {**formats.FORMATS["fp8_row"], "R": 24, "K": 256, "N": 32, "E": 3}
_BFLOAT16: Factors = {"dtype": BFLOAT16_ONLY}


def _models(*, real_size: bool) -> Factors:
    sizes = {
        name: {"K": layer["H"], "N": 2 * layer["I"], "E": layer["L"]}
        for name, layer in layers(real_size=real_size).items()
    }
    return {**fixed(OFF), "model": as_shipped(sizes), **_BFLOAT16}


def _beyond_float16() -> list[Group]:
    opposed, biased = {"rows": 24, "scales": -24}, {"scales": 24, "bias": 24}
    ways = {
        "range": ("fp8_block_x_float", BFLOAT16_ONLY, opposed),
        "range_fp8": ("fp8_block_x_fp8_block", _CODES, opposed),
        "range_fp4": ("nvfp4_x_nvfp4", _CODES, opposed),
        "range_bias": ("mxfp4_x_float", BFLOAT16_ONLY, biased),
    }
    return [
        beyond_float16({**SHIPPED[label], **_FEW, "bias": int("bias" in way)}, way, dtypes=dtypes, name=name)
        for name, (label, dtypes, way) in ways.items()
    ]


GENERATORS = {
    "QuantizedRaggedMatMul": Generator(
        defaults=ragged.DEFAULTS,
        options=_OPTIONS,
        later_defaults=formats.LATER_DEFAULTS,
        conflicts=_CONFLICTS,
        groups=of_opset_2(
            Group(
                "dense",
                "small",
                cross=("dtype", "bits", "activation_bits"),
                strength=1,
                settings=SMALL,
                tier="quick",
            ),
            Group("exact", "small", _EXACT_COMMON, strength=1, settings=SMALL | INTEGERS, tier="quick"),
            Group("dense", "mix", cross=None, settings=_FEW),
            Group("dense", "calibrated", formats.PER_EXPERT, ("bits", "block_size", "scales"), 1, _FEW),
            Group("dense", "out_type", _OUT_TYPES, ("bits",), settings=_FEW),
            *batches("R", _FAST, _ANY, ("dtype",), 1),
            Group("dense", "shapes", {"shape": SHAPES, **_COMMON}, strength=2, cross=(), settings=_FEW),
            Group("exact", "mix", _EXACT, settings=_FEW | INTEGERS),
            Group(
                "exact",
                "float32",
                {**fixed(formats.EXACT_IN_FLOAT32), "dtype": only(FLOATS, "float32")},
                settings=_FEW | INTEGERS,
            ),
            Group(
                "exact",
                "formats",
                {"activation_bits": only(_ACTIVATIONS, "x_float", "x_mxfp8")},
                ("bits", "block_size", "scales"),
                1,
                _FEW | INTEGERS,
            ),
            Group(
                "exact",
                "tiles",
                {"sizes": around_tiles("R", "K", "N"), **_EXACT_COMMON},
                strength=1,
                settings=_FEW | INTEGERS,
            ),
            Group(
                "exact",
                "partial",
                {"sizes": _PARTIAL, **_IN_BLOCKS, **_NARROW_OR_CODES},
                strength=1,
                settings=_FEW | INTEGERS,
            ),
            Group("dense", "partial", {"sizes": _PARTIAL, **_IN_BLOCKS}, strength=1, settings=_FEW),
            Group("edge", "at", {"edge": only(EDGES, *list(EDGES)[:7]), **_COMMON}, strength=1),
            Group(
                "edge",
                "rows",
                {"data": formats.HARD_ROWS, **fixed(where(SHIPPED)), "dtype": FLOATS},
                strength=1,
                settings=_FEW,
            ),
            Group(
                "edge",
                "bad_rows",
                {"data": only(formats.HARD_ROWS, "poisoned", "vanishing"), **_AS_CODES},
                settings={"routing": "mixed"},
            ),
            Group("edge", "codes", {"data": formats.HARD_CODES, **_COMMON}, cross=(), settings={"E": (6, 8)}),
            Group("edge", "high_zeros", _BFLOAT16, settings=formats.HIGH_ZEROS, plain=True),
            Group(
                "edge",
                "calibration",
                {
                    "data": formats.MISCALIBRATED,
                    **fixed(where(SHIPPED, "fp8_static", "nvfp4")),
                    "dtype": FLOATS,
                },
                strength=1,
            ),
            Group(
                "edge",
                "every_scale",
                {"data": _EVERY_SCALE, **_BYTE_SCALES, **_WIDE_RESULT, "bias": OFF},
                strength=1,
                settings={"matrix": "every_scale", "N": 64, "E": 2, "K": 64},
            ),
            Group(
                "precision",
                "quantiser",
                {
                    "data": only(formats.HARD_ROWS, "uneven", "vanishing", "loud"),
                    **fixed(where(SHIPPED)),
                    "bias": OFF,
                    "dtype": only(FLOATS, "float32"),
                },
                cross=(),
                settings={"matrix": "one_hot", **_FEW},
            ),
            Group(
                "precision",
                "fine",
                {"data": FINE_SUMS, **_COMMON},
                strength=1,
                settings={"K": past(2048), "N": 16, "E": 2, "R": 16},
            ),
            *_beyond_float16(),
            Group(
                "precision",
                "lone_codes",
                {**_ANY, "bias": OFF},
                strength=1,
                settings={"matrix": "lone_codes", "K": 64, "N": 128, "E": 2, "R": 12},
            ),
            twins(_TWIN, formats.TWINS, BFLOAT16_ONLY),
            Group(
                "exact",
                "long",
                {"size": LONG, **_EXACT_COMMON},
                strength=1,
                settings=INTEGERS,
                fallbacks=OR_DENSE,
            ),
            Group(
                "exact",
                "huge",
                {"size": _HUGE, "dtype": _NARROWEST},
                settings=INTEGERS,
                plain=True,
                fallbacks=OR_DENSE,
            ),
            Group("dense", "long", {"size": only(LONG, "R4096", "K1024", "all256"), **_COMMON}, strength=1),
            Group(
                "exact",
                "tuned",
                {"range": tuning_ranges("R"), **_EXACT_COMMON, "padded": OFF},
                strength=1,
                settings={**INTEGERS, "K": 64, "N": 32, "E": 3},
                fallbacks=OR_DENSE,
            ),
            roomy(ragged.ROOMY, {**COMMON["mxfp4_x_mxfp8"], "K": 64, "N": 32}, BFLOAT16_ONLY),
            Group("model", "", _models(real_size=False)),
            Group("model", "real", _models(real_size=True), settings={"R": past(128)}, tier="large"),
            Group(
                "dense",
                "past_int32",
                {"dtype": _CODES},
                settings={
                    **COMMON["fp8_block_x_fp8_block"],
                    "E": 129,
                    "K": 4096,
                    "N": 4096,
                    "R": 16,
                    "routing": "ends",
                },
                tier="large",
                plain=True,
            ),
        ),
        finish=quantized_ragged_data.finish,
        signature=quantized_ragged_data.signature,
        draw=quantized_ragged_data.draw,
        encode=quantized_ragged_data.encode,
        needs=quantized_ragged_data.needs,
        place=quantized_ragged_data.place,
        rescale=quantized_ragged_data.rescale,
        refit=ragged.refit,
        products=ragged.PRODUCTS,
    )
}

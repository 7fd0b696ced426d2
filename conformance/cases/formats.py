"""The weight formats and activation schemes as factors, and the pairs of them that real kernels ship."""

import math
from itertools import product

from moespec.spec.activation_schemes import SCHEMES
from moespec.spec.weight_formats import FORMAT_ATTRS, weight_format
from .factors import OFF, levels, only
from .generator import Factor, Factors, Settings

# A scale_dtype of None is the format's usual one. With per_expert, each expert has its own calibrated scale.
LATER_DEFAULTS: Settings = {"scale_dtype": None, "zeros": 0, "per_expert": 0}

_INTEGERS = ("int8", "int4", "int8_zeros", "int4_zeros")
FORMATS: Factor = {
    **{
        name: {**attrs, "scale_dtype": weight_format(attrs).scales[0]} for name, attrs in FORMAT_ATTRS.items()
    },
    **{f"{name}_zeros": {**FORMAT_ATTRS[name], "zeros": 1} for name in ("int8", "int4")},
}
BLOCKS: Factor = {"": {}, **{f"block{size}": {"block_size": size} for size in (32, 64, 128, 256)}}
_SCALES: Factor = {
    "": {},
    "s_f16": {"scale_dtype": "float16"},
    "s_bf16": {"scale_dtype": "bfloat16"},
    "s_e8m0": {"scale_dtype": "uint8"},
}
# Labels tell a scheme from the format of the same name.
SCHEME_LEVELS: Factor = {f"x_{name}": {"activation_scheme": name} for name in SCHEMES}
QUANTISING: Factor = {label: each for label, each in SCHEME_LEVELS.items() if label != "x_int8_token"}
ACTIVATIONS: Factor = {"x_float": {}, "x_a8": {"activation_bits": 8}, **QUANTISING}

OPTIONS: Factors = {
    "bits": FORMATS,
    "block_size": BLOCKS,
    "scales": _SCALES,
    "activation_bits": ACTIVATIONS,
    "per_expert": {"": {}, "each": {"per_expert": 1}},
}
CONFLICTS = [
    *((label, "s_e8m0") for label in BLOCKS if label),
    *product([name for name in FORMATS if name not in _INTEGERS], [label for label in BLOCKS if label]),
    *(
        (name, label)
        for (name, attrs), (label, scales) in product(FORMATS.items(), _SCALES.items())
        if label and scales["scale_dtype"] not in weight_format(attrs).scales
    ),
]


def pair(weights: str, scheme: str = "float", **others: object) -> Factor:
    settings = {**FORMATS[weights], **{**ACTIVATIONS, **SCHEME_LEVELS}[f"x_{scheme}"], **others}
    return {f"{weights}_x_{scheme}": settings}


# What most kernels run. These get the edges, the tiles and the long sizes.
COMMON: Factor = {
    **pair("fp8_block", "fp8_block"),
    **pair("fp8_tensor", "fp8_static"),
    **pair("fp8_row", "fp8_token"),
    **pair("mxfp4"),
    **pair("mxfp4", "mxfp8"),
    **pair("mxfp4", "mxfp4"),
    **pair("nvfp4", "nvfp4"),
    **pair("int4_zeros", block_size=(32, 32, 128)),
}
SHIPPED: Factor = {
    **COMMON,
    **pair("fp8_block", "fp8_block_pow2", scale_dtype="uint8"),
    **pair("fp8_block"),
    **pair("mxfp8", "mxfp8"),
    **pair("nvfp4"),
    **pair("int8_zeros", block_size=(0, 64), scale_dtype=("float16", "bfloat16")),
    **pair("int8_block", "a8"),
}

HARD_CODES = levels("matrix", ("every_code", "poisoned", "odd_scales"))
HARD_ROWS = levels("tokens", ("scaled", "vanishing", "poisoned", "loud", "outliers", "uneven", "faint"))
HIGH_ZEROS: Settings = {**FORMATS["int4_zeros"], "block_size": 32, "matrix": "high_zeros"}
# Calibrated scales that are far too small, so that most values saturate; and that differ widely by expert.
MISCALIBRATED: Factor = {
    "saturating": {"calibration": [-4, -3]},
    "spread": {"calibration": [-3, 7], "per_expert": 1},
}
# A calibrated scale for each expert.
PER_EXPERT: Factors = {
    "activation_bits": {"": {"activation_scheme": ("fp8_static", "nvfp4")}},
    "per_expert": only(OPTIONS["per_expert"], "each"),
}
# The widths at which blocks of 128 are partial, or at which gate's last block would reach into up.
PARTIAL = (129, 136, 160, 192, 200, 255, 257, 320)


def where(pairs: Factor, *schemes: str) -> Factor:
    """Those with one of these schemes, or with any if none is named."""
    wanted = schemes or SCHEMES
    return {label: each for label, each in pairs.items() if each.get("activation_scheme") in wanted}


def without(pairs: Factor, others: Factor) -> Factor:
    return {label: each for label, each in pairs.items() if label not in others}


# Exact data exists for these, and for the second in float32 too.
EXACT = without(SHIPPED, pair("int8_block", "a8"))
EXACT_IN_FLOAT32 = without(EXACT, where(EXACT, "fp8_token", "fp8_block"))
EXACT_IN_BLOCKS: Factor = {label: each for label, each in EXACT.items() if each.get("block_rows") == 128}
# Changes to a call on fp8_row weights that keep its signature.
TWINS: Factor = {
    "int": {"weight_type": "int"},
    **only(QUANTISING, "x_fp8_token", "x_fp8_block", "x_fp8_block_pow2", "x_mxfp8", "x_mxfp4"),
}


def fixed(pairs: Factor) -> Factors:
    """One factor that sets both the format and the scheme, in place of the options that set them."""
    return {**{name: OFF for name in OPTIONS if name != "per_expert"}, "bits": pairs}


def width_step(s: Settings) -> int:
    """What must divide a width that is summed over."""
    form, scheme = weight_format(s), SCHEMES.get(s.get("activation_scheme", ""))
    whole = (form.block_columns * (form.block_rows == 1), 8 // form.bits, scheme.block % 128 if scheme else 0)
    return math.lcm(*filter(None, whole))


def has_partial_blocks(s: Settings) -> bool:
    """Whether it has blocks of 128 that need not divide a width."""
    scheme = SCHEMES.get(s.get("activation_scheme", ""))
    return s.get("block_rows") == 128 or bool(scheme and scheme.block == 128)

"""Cases of ExpertParallelExperts.

Those of Experts and QuantizedExperts try the arithmetic at length. These try the exchange, and are small.
"""

from dataclasses import replace
from itertools import product

from moespec.conformance.cases import exchange_data, formats
from moespec.conformance.cases.experts_factors import (
    CAPPED,
    CONFLICTS,
    DEFAULTS,
    EDGES,
    FINE,
    INTEGERS,
    NORM,
    ONE_HOT,
    OPTIONS,
    OPTIONS_2,
    OR_SMOOTH,
    RECTIFIED,
    SATURATED,
)
from moespec.conformance.cases.factors import (
    BFLOAT16_ONLY,
    FLOATS,
    NARROW_FLOATS,
    OFF,
    OR_DENSE,
    batch_sizes,
    beyond_float16,
    levels,
    of_opset_2,
    on_ranks,
    only,
    past,
    tuning_ranges,
    twins,
)
from moespec.conformance.cases.formats import FORMATS, SHIPPED
from moespec.conformance.cases.generator import Factor, Factors, Generator, Group, Settings
from moespec.conformance.cases.models import MODELS, as_shipped, whole_layers
from moespec.conformance.cases.routing import ROUNDING

_TRANSPORTS: Factor = {
    f"sent_{name}": {"transport_scheme": name} for name in ("fp8_token", "fp8_block", "fp8_block_pow2")
}
_OWN_TYPES: Factor = {f"w_{dtype}": {"weight_dtype": dtype} for dtype in FLOATS}
# Between them, these have every value of each attribute of a format.
_WEIGHTS: Factor = {
    **_OWN_TYPES,
    **only(FORMATS, "nvfp4", "mxfp8", "fp8_block", "fp8_tensor"),
    "int4_zeros": FORMATS["int4_zeros"] | {"block_size": 64},
    "int8": FORMATS["int8"] | {"block_size": 256},
}
_EVERY_FORMAT: Factor = {
    f"{name}_{block}".strip("_"): settings | size
    for (name, settings), (block, size) in product(FORMATS.items(), formats.BLOCKS.items())
    if (name, block) not in formats.CONFLICTS
}
_QUANTISED: Factor = {
    **formats.without(formats.ACTIVATIONS, only(formats.ACTIVATIONS, "x_float")),
    "x_nvfp4": {"activation_scheme": "nvfp4", "per_expert": 1, "L": 2},
}
_LOADS = levels("load", ("equal", "unequal", "idle_first", "idle_last", "alone"))
_FIRST_BUSY: Factor = {"": {"load": "first_busy"}}
_ROUTES = levels("route", ("home", "away", "to_first", "to_last", "hot"))
_SHARES: Factor = {
    "": {},
    "named": {"short": 0},
    "uneven": {"short": range(1, 8), "L": (2, 3)},
    **levels("placement", ("dealt", "scattered", "lopsided")),
}
_OPTIONS: Factors = {
    "dtype": FLOATS,
    "stored": _WEIGHTS,
    "rows": {**OFF, **_TRANSPORTS, **_QUANTISED},
    **{name: factor for name, factor in OPTIONS.items() if name != "shard"},
    **{name: OPTIONS_2[name] for name in ("limit", "norm")},
    "shares": _SHARES,
    "load": _LOADS,
}
_CONFLICTS = [
    *CONFLICTS,
    *product(_OWN_TYPES, _QUANTISED),
    *((f"w_{own}", dtype) for own, dtype in product(FLOATS, NARROW_FLOATS) if own != dtype),
]

# SwiGLU on float weights, in equal ranges and with distinct ids: all that most exchanges take.
_USUAL: Factors = {
    **{name: OFF for name in _OPTIONS if name not in ("dtype", "load")},
    "load": {"": {"load": ("equal", "unequal")}},
}
_EXACT: Factors = {**_USUAL, "dtype": NARROW_FLOATS}
_ANY_LAYER: Factors = {"stored": OFF, "rows": OFF, "norm": OFF, "limit": OPTIONS["limit"], **RECTIFIED}
_SEVERAL = on_ranks(2, 3, 4, 8)
_MOSTLY_TWO: Factors = {"ranks": {"": {"world_size": (2, 2, 2, 4)}}}

_EDGES: Factor = {
    **only(EDGES, "no_expert", "dropped", "repeated", "no_tokens", "unread", "faint_weights"),
    **only(EDGES, "scaled", "vanishing", "poisoned"),
    "runs": {"routing": "runs", "T": 40, "k": 3, "L": 3, "H": 8, "I": 8},
    "every_expert": {"k": 16, "L": 2},
    # Enough tokens that some use a neighbour of an expert that is not finite, and no such expert itself.
    "bad_experts": {"matrix": "poisoned", "L": 4, "k": 2, "T": range(32, 40)},
}
_NO_EXPERTS: Factor = {
    "few_experts": {"L": 1, "short": range(1, 7)},
    "one_expert": {"L": 1, "short": 7},
    "gathered": {"placement": "gathered"},
}
_NARROW = range(4, 12)
_FEW = range(2, 5)
_LONG: Factor = {
    "H4096": {"H": past(4096), "I": _NARROW, "T": 1, "L": 1},
    "I4096": {"I": past(4096), "H": _NARROW, "T": _FEW, "L": 1},
    "L256": {"L": past(256), "H": _NARROW, "I": _NARROW, "k": 8},
    "k32": {"k": past(32), "L": range(20, 24), "H": _NARROW, "I": _NARROW},
}
# Thousands of rows from one rank for one expert, and every rank as busy as a low-latency buffer allows.
_BUSY: Factor = {
    "hot": {"T": past(4096), "load": "first_busy", "route": "hot", "k": 2, "H": 8, "I": 8},
    "flood": {"T": past(2048), "load": "last_busy", "route": "to_first", "k": 2, "L": 2, "H": 8, "I": 8},
    "full": {"T": past(256), "load": "equal", "k": 4, "L": 2, "H": 16, "I": 8},
}
# One factor, so that a claim of one dtype keeps each pair.
_BUSY_RANKS: Factor = {
    f"{label}_ranks{count}": each | {"world_size": count} for label, each in _BUSY.items() for count in (2, 8)
}
_CROWDED: Settings = {"T": past(65536), "H": 2, "I": 2, "k": 1, "world_size": 4, "route": "hot"}
_TWIN: Settings = {"T": 3, "H": 64, "I": 32, "L": 2, "k": 2}
_ATTRIBUTES: Factor = {
    "alpha": {"alpha": 0.5},
    "relu": {"activation": "relu"},
    "offset": {"up_offset": 1.0},
    "limit": {"limit": 0.625},
    "limit_after": {"limit": 0.625, "limit_after_activation": 1},
    "weight_on_input": {"weight_on_input": 1},
    **only(CAPPED, "gate_cap", "up_cap"),
    **_TRANSPORTS,
}
# Calls of one signature in which the ranks have other rows for each other, or none.
_SEQUENCE: Factor = {**only(_ROUTES, "away", "home", "to_first"), "none": EDGES["no_expert"], "again": {}}
_FP8_TWINS: Factor = {"int": {"weight_type": "int"}, **only(_QUANTISED, "x_fp8_token", "x_mxfp4")}


def _on_one_rank(dtype: str) -> Group:
    """Every option, so that a backend without a launcher can reach the coverage floor."""
    stored = {label: each for label, each in _WEIGHTS.items() if (label, dtype) not in _CONFLICTS}
    factors = {"dtype": only(FLOATS, dtype), "stored": stored, "load": OFF}
    return Group("dense", "one_rank", factors, None, 1, {"world_size": 1})


def _models(ranks: int) -> Factor:
    """Each model with all its experts, in bfloat16 and as it is shipped."""
    layers = {
        name: {**layer, **MODELS[name].experts, "world_size": ranks, "L": layer["E"] // ranks, "T": (1, 2)}
        for name, layer in whole_layers().items()
    }
    layers["deepseek_v3"] |= {"transport_scheme": "fp8_block"}
    shipped = only(as_shipped(layers), "qwen3_30b_fp8_block_x_fp8_block", "gpt_oss_20b_mxfp4_x_float")
    return {**layers, **shipped}


_REAL: Factor = {
    "qwen3_30b": {"H": 2048, "I": 768, "world_size": 8, "L": 4, "k": 8, "T": 128},
    "deepseek_v3": {"H": 7168, "I": 2048, "world_size": 16, "L": 1, "k": 8, "T": 4}
    | SHIPPED["fp8_block_x_fp8_block"],
}
_MANY = on_ranks(16, 18)

_GROUPS = of_opset_2(
    Group("dense", "small", {**_USUAL, "load": _LOADS}, strength=1, tier="quick"),
    Group("dense", "small_sent", {**_USUAL, "rows": _TRANSPORTS}, strength=1, tier="quick"),
    Group("dense", "small_mix", {"ranks": on_ranks(1, 2, 4)}, ("dtype", "shares"), 1, tier="quick"),
    Group("exact", "small", {**_EXACT, "route": _ROUTES, "ranks": on_ranks(2, 4)}, (), 1, SATURATED, "quick"),
    Group("edge", "small", {**_USUAL, "edge": only(_EDGES, "no_tokens", "unread")}, (), tier="quick"),
    *map(_on_one_rank, FLOATS),
    Group("dense", "mix", {"load": {"": {"load": tuple(_LOADS)}}, **_MOSTLY_TWO}, cross=None, complete=True),
    Group(
        "dense", "formats", {"stored": _EVERY_FORMAT, "rows": OFF, **_MOSTLY_TWO}, (), settings={"T": _FEW}
    ),
    Group(
        "dense",
        "calibrated",
        {"stored": only(_WEIGHTS, "nvfp4"), "rows": only(_QUANTISED, "x_fp8_static", "x_nvfp4")}
        | {"each": {"shared": {"per_expert": 0}, "each": {"per_expert": 1, "L": 2}}},
        (),
    ),
    Group("dense", "usual", {**_USUAL, "ranks": _SEVERAL, "load": _LOADS}, settings={"T": _FEW, "k": (2, 4)}),
    Group("dense", "batch", {**_USUAL, "batch": {"one": {"T": 1}, **batch_sizes("T")}}, (), 1, {"H": 8}),
    Group(
        "dense",
        "sent",
        {**_USUAL, "rows": _TRANSPORTS},
        settings={"tokens": "uneven", "H": (256, 300), "T": 2},
    ),
    Group(
        "exact", "routes", {**_EXACT, "route": _ROUTES, "ranks": _SEVERAL}, settings=SATURATED | {"L": (2, 4)}
    ),
    Group(
        "exact",
        "shares",
        {**_ANY_LAYER, "shares": _SHARES, "ranks": on_ranks(3, 8)},
        (),
        1,
        INTEGERS,
        fallbacks=OR_SMOOTH,
    ),
    Group("exact", "shipped", {**_EXACT, "stored": formats.COMMON}, (), 1, SATURATED, fallbacks=OR_DENSE),
    Group("exact", "rounding", _EXACT, settings=SATURATED | ROUNDING),
    Group(
        "exact",
        "busy",
        {**_EXACT, "size": _BUSY_RANKS},
        (),
        1,
        SATURATED,
        fallbacks=OR_DENSE,
    ),
    Group("exact", "long", {**_EXACT, "size": _LONG}, (), 1, SATURATED, fallbacks=OR_DENSE),
    Group("dense", "long", {**_USUAL, "size": _LONG}, (), 1),
    Group(
        "exact",
        "crowded",
        {**_EXACT, "load": _FIRST_BUSY},
        (),
        1,
        settings=SATURATED | _CROWDED,
        fallbacks=OR_DENSE,
    ),
    Group(
        "exact",
        "tuned",
        {**_EXACT, "range": tuning_ranges("T", above=8, up_to=1024)},
        strength=1,
        settings=SATURATED | {"H": 16, "I": 8, "k": 2},
        fallbacks=OR_DENSE,
    ),
    Group("edge", "at", {**_USUAL, "edge": _EDGES, "ranks": on_ranks(2, 4)}, strength=1),
    Group("edge", "no_experts", {"shares": _NO_EXPERTS, "ranks": on_ranks(2, 4)}, ()),
    Group(
        "edge",
        "sent",
        {**_USUAL, "rows": _TRANSPORTS, "data": formats.HARD_ROWS},
        strength=1,
        settings={"T": 4},
    ),
    twins(_TWIN, _ATTRIBUTES, BFLOAT16_ONLY),
    replace(
        twins(_TWIN | NORM["norm"] | {"norm_epsilon": 1.0}, {"less": {"norm_epsilon": 0.125}}, BFLOAT16_ONLY),
        name="norm_twin",
    ),
    replace(twins(_TWIN | FORMATS["fp8_row"], _FP8_TWINS, BFLOAT16_ONLY), name="format_twin"),
    replace(twins(_TWIN | {"world_size": 4}, _SEQUENCE, BFLOAT16_ONLY), name="route_twin"),
    replace(
        twins(_TWIN | {"placement": "dealt"}, {"scattered": {"placement": "scattered"}}, BFLOAT16_ONLY),
        name="map_twin",
    ),
    Group("precision", "fine", {**_USUAL, "data": FINE}, strength=1, settings={"T": 1, "load": "equal"}),
    Group("precision", "activation", _USUAL, settings=ONE_HOT | {"T": 8}),
    beyond_float16({}, {"x": 24, "w1": -24}, {"w2": 24}, dtypes=BFLOAT16_ONLY),
    beyond_float16({"b1": 1, "b2": 1}, {"w1": 24, "b1": 24, "w2": -24, "b2": 24}, dtypes=BFLOAT16_ONLY),
    *(
        beyond_float16(
            SHIPPED[label] | {"T": 2},
            {"x": 24, "s1": -24},
            {"s1": 12, "s2": -24},
            dtypes=BFLOAT16_ONLY,
            name=f"range_{label}",
        )
        for label in ("fp8_block_x_float", "nvfp4_x_nvfp4")
    ),
    Group("model", "", {**_USUAL, "model": _models(4), "dtype": BFLOAT16_ONLY}, keeps=("E", "k")),
    Group("dense", "many_ranks", {**_USUAL, "ranks": _MANY, "load": _LOADS}, settings={"k": 8}, tier="large"),
    Group("dense", "many_ranks_mix", {"ranks": _MANY}, ("shares", "rows"), 1, {"k": 8}, "large"),
    Group(
        "exact",
        "many_ranks",
        {**_EXACT, "ranks": _MANY, "size": {**_ROUTES, **_BUSY}},
        (),
        settings=SATURATED,
        tier="large",
        fallbacks=OR_DENSE,
    ),
    Group("model", "real", {**_USUAL, "model": _REAL, "dtype": BFLOAT16_ONLY}, tier="large"),
)

GENERATORS = {
    "ExpertParallelExperts": Generator(
        defaults={
            **DEFAULTS,
            "T": range(3, 8),
            "H": range(9, 40),
            "I": range(9, 40),
            "L": (1, 2, 2, 3),
            "k": range(2, 5),
            "world_size": 2,
            "load": "equal",
            "route": None,
        },
        options=_OPTIONS,
        later_defaults=exchange_data.LATER_DEFAULTS,
        conflicts=_CONFLICTS,
        groups=_GROUPS,
        finish=exchange_data.finish,
        signature=exchange_data.signature,
        draw=exchange_data.draw,
        encode=exchange_data.encode,
        deal=exchange_data.deal,
        needs=exchange_data.needs,
        place=exchange_data.place,
        products=exchange_data.PRODUCTS,
    )
}

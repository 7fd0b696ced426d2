"""The tables that the cases of Experts and QuantizedExperts share."""

from dataclasses import replace
from itertools import product

from .factors import (
    ALIGNED,
    BFLOAT16_ONLY,
    OFF,
    OR_DENSE,
    around_tiles,
    beyond_float16,
    flag,
    float32s,
    levels,
    only,
    past,
    roomy,
    twins,
)
from .generator import Factor, Factors, Group, Settings
from .models import MODELS, layers, whole_layers
from .routing import ROUTINGS
from .values import HARD_TOKENS

DEFAULTS: Settings = {
    "T": range(9, 50),
    "H": range(9, 70),
    "I": range(9, 70),
    "L": range(2, 7),
    "k": range(1, 5),
    "tokens": "normal",
    "matrix": "normal",
    "routing": "distinct",
    "weights": "positive",
    "b1": 0,
    "b2": 0,
}
_LIMITS = (0.625, 0.875, 1.125, 1.5)
_ACTIVATIONS: Factor = {
    "silu": {},
    "silu_alpha": {"alpha": float32s(1.702, 1.702, 0.6, 2.3)},
    **levels("activation", ("gelu", "gelu_tanh", "relu", "relu2")),
}
OPTIONS: Factors = {
    "activation": _ACTIVATIONS,
    "gating": {"": {}, "interleaved": {"gating": "interleaved"}, "ungated": {"gating": "none"}},
    "up_offset": {"": {}, "offset": {"up_offset": (1.0, 1.0, -0.75, 0.375)}},
    "limit": {
        "": {},
        "limit": {"limit": _LIMITS},
        "limit_after": {"limit": _LIMITS, "limit_after_activation": 1},
    },
    "weight_on_input": flag("weight_on_input"),
    "b1": flag("b1"),
    "b2": flag("b2"),
    "shard": {
        "": {},
        "first_shard": {"after": range(1, 4)},
        "inner_shard": {"expert_start": range(1, 5), "after": range(1, 4)},
        "last_shard": {"expert_start": range(1, 5)},
    },
    "routing": {"": {}, "mixed": {"routing": "mixed", "weights": "signed", "k": range(2, 6)}},
}
# Gate and up are of order 1, so these caps bend most values.
_CAPS = float32s(0.7, 1.0, 1.3, 2.1)
CAPPED: Factor = {
    "gate_cap": {"gate_softcap": _CAPS},
    "up_cap": {"up_softcap": _CAPS},
    "caps": {"gate_softcap": _CAPS[:2], "up_softcap": _CAPS[2:]},
}
MAPS: Factor = {
    "map": {"expert_map": ("scattered", "scattered", "strided"), "after": range(1, 9)},
    "whole_map": {"expert_map": "scattered"},
}
NORM: Factor = {"norm": {"norm_epsilon": float32s(1e-6, 1e-5, 0.25)}}
OPTIONS_2: Factors = {
    "limit": {**OPTIONS["limit"], **CAPPED},
    "shard": {**only(OPTIONS["shard"], "", "inner_shard"), **MAPS},
    "norm": {**OFF, **NORM},
}
CONFLICTS = [
    *(("ungated", label) for label in ("offset", "limit", "limit_after", *CAPPED)),
    *product(CAPPED, ("gelu", "gelu_tanh", "relu", "relu2")),
]

PLAIN: Factors = dict.fromkeys(OPTIONS, OFF)
# The SwiGLU layer of most models, in either layout. It is all that many kernels take.
USUAL: Factors = {**PLAIN, "gating": {"": {"gating": ("concat", "interleaved")}}}
RECTIFIED: Factors = {"activation": only(_ACTIVATIONS, "relu", "relu2")}
SMOOTH: Factors = {"activation": only(_ACTIVATIONS, "silu", "silu_alpha", "gelu", "gelu_tanh")}
RARER: Factors = {"activation": only(_ACTIVATIONS, "silu_alpha", "gelu", "gelu_tanh")}

PLAIN_2: Factors = {**PLAIN, "norm": OFF}
# What exact data allows of the options of opset 2.
EXACT_2: Factors = {"limit": OPTIONS["limit"], "norm": OFF}
MAP_EDGES: Factor = {
    "aliased": {"expert_map": "aliased", "after": range(2, 7)},
    "empty": {"expert_map": "empty", "after": range(3)},
    "far": {"expert_map": "scattered", "after": (300, 1100, 70000), "routing": "skewed"},
    "many": {"expert_map": "strided", "L": past(256), "after": 300, "k": 8, "H": 16, "I": 8},
    "unread": {"expert_map": "scattered", "after": range(2, 7), "weights": "unread", "routing": "mixed"},
    "no_tokens": {"expert_map": "scattered", "after": 2, "T": 0},
}

INTEGERS: Settings = {"matrix": "integers"}
SATURATED: Settings = {"matrix": "saturated"}
OR_SMOOTH = (("exact", SATURATED), *OR_DENSE)
ONE_HOT: Settings = {"matrix": "one_hot", "tokens": "wide", "k": 1, "T": range(40, 60)}
SMALL: Settings = {"T": range(4, 10), "H": range(8, 34), "I": range(8, 34), "L": (2, 3)}
_CROWDED: Settings = {**INTEGERS, "activation": "relu", "routing": "last"}
FEW_EXPERTS: Settings = {"L": (1, 2, 3)}
# In w1, the last expert starts at 2^31 elements.
PAST_INT32: Settings = {"L": 129, "H": 4096, "I": 2048, "T": 8, "routing": "ends"}

# Each expert's output is a power of two, or else the weight on its input, so only one value is ever rounded.
ROUNDED: Factors = {
    **{name: OFF for name in OPTIONS if name not in ("shard", "routing")},
    "path": {
        "silu": SATURATED,
        "gelu_ungated": {**SATURATED, "activation": "gelu", "gating": "none"},
        "relu_interleaved": {**INTEGERS, "activation": "relu", "gating": "interleaved"},
        "on_input": {**INTEGERS, "activation": "relu", "gating": "none", "weight_on_input": 1},
    },
}
TILES = around_tiles("T", "H", "I")
SHAPES: Factor = {
    "": {},
    "aligned": {"T": range(40, 100), "H": ALIGNED, "I": ALIGNED, "L": (2, 3, 4)},
    "decode": {"T": 1, "H": (*range(60, 140, 7), 64, 128), "I": (*range(30, 70, 7), 32, 64), "k": (2, 3, 4)},
}
EDGES: Factor = {
    **only(ROUTINGS, "no_expert", "dropped", "repeated", "last", "ends"),
    "runs": {"routing": "runs", "T": 140, "k": 3, "L": 12, "H": range(8, 34), "I": range(8, 34)},
    "no_tokens": {"T": 0},
    "one_expert": {"L": 1},
    "every_expert": {"k": 16, "after": 0, "routing": "distinct"},
    "far_shard": {"expert_start": (32, 300, 70000), "routing": "skewed"},
    "unread": {"weights": "unread", "routing": "mixed"},
    "faint_weights": {"weights": "faint"},
    **HARD_TOKENS,
}
SMALL_EDGES = only(EDGES, "no_tokens", "unread")
FINE: Factor = {
    "small_terms": {"tokens": "large_head", "matrix": "positive", "H": past(1024), "I": 8, "L": 2},
    "small_terms_second": {"matrix": "positive", "I": past(1024), "H": 16, "L": 2},
    "cancelling": {"tokens": "near_one", "matrix": "zero_sum", "H": past(1024), "I": 8, "L": 2},
}
_NARROW = range(4, 12)
LONG: Factor = {
    "T1024": {"T": past(1024), "H": range(8, 20), "I": range(8, 20), "k": 2},
    "H4096": {"H": past(4096), "I": _NARROW, "T": _NARROW, "L": 2},
    "I4096": {"I": past(4096), "H": _NARROW, "T": _NARROW, "L": 2},
    "L384": {"L": 384, "H": _NARROW, "I": _NARROW, "k": 8, "T": range(4, 8)},
    "k32": {"k": past(32), "L": range(36, 44), "H": _NARROW, "I": _NARROW},
    "all128": {"T": past(128), "H": past(256), "I": past(128), "L": 2, "k": 2},
}
HUGE: Factor = {
    "T4096": {"T": past(4096), "H": range(4, 8), "I": range(4, 8), "k": 4, "L": 4, "routing": "skewed"},
    "T65536": {"T": past(65536), "H": 2, "I": 2, "k": 1, "routing": "skewed"},
    "H16384": {"H": past(16384), "I": 4, "T": 4, "L": 2},
    "I16384": {"I": past(16384), "H": 4, "T": 4, "L": 2},
    "L1024": {"L": past(1024), "H": _NARROW, "I": _NARROW, "k": 4, "T": range(6, 12)},
}
# Kernels change their method on products of sizes too.
PAIRS: Factor = {
    "T1024_H256": {"T": past(1024), "H": past(256), "I": 4, "L": 2, "k": 1},
    "T1024_I256": {"T": past(1024), "H": 4, "I": past(256), "L": 2, "k": 1},
    "T1024_L64_k8": {"T": past(1024), "H": 4, "I": 4, "L": past(64), "k": 8},
}
WIDE: Settings = {"T": past(256), "H": past(1024), "I": past(512), "L": 2, "k": 1}

# Fast paths are for aligned widths.
FAST: Settings = {"H": (64, 128), "I": (64, 128), "L": (2, 3, 4), "k": (1, 2, 2, 4)}
TUNED: Settings = {"H": 64, "I": 32, "L": 4, "k": 2}
# More than 2^15 rows, in all or for one expert.
MANY_ROWS: Factor = {
    "rows32768": {"T": past(4096), "k": 8, "L": 8, "H": 8, "I": 8},
    "one_experts_rows32768": {"T": past(4096), "k": 8, "L": 2, "H": 8, "I": 8, "routing": "last"},
}
_TWIN: Settings = {"T": 16, "H": 64, "I": 32, "L": 4, "k": 2}
_ROOMY: Factor = {"T1024": {"T": past(1024), "L": 2, "k": 1}, "L16": {"T": 40, "L": past(16), "k": 2}}
WHOLE_MODELS: Factors = {
    "model": {name: {**layer, **MODELS[name].experts} for name, layer in whole_layers().items()},
    **PLAIN,
}


def models(*, real_size: bool) -> Factors:
    shards = {
        name: {**layer, "after": layer["E"] - layer["L"], "T": range(33, 64), **MODELS[name].experts}
        for name, layer in layers(real_size=real_size).items()
    }
    return {"model": shards, **PLAIN}


def twins_2(settings: Settings) -> list[Group]:
    caps: Factor = {"gate_cap": {"gate_softcap": 1.0}, "up_cap": {"up_softcap": 1.0}}
    normed = twins(settings | _TWIN | {"norm_epsilon": 1.0}, {"less": {"norm_epsilon": 0.125}}, BFLOAT16_ONLY)
    return [
        replace(twins(settings | _TWIN, caps, BFLOAT16_ONLY), name="cap_twin"),
        replace(normed, name="norm_twin"),
    ]


def oversights(first: str, second: str, settings: Settings) -> list[Group]:
    """What a cache, a cast or a short counter may lose. ``first`` and ``second`` scale the two products."""
    variants: Factor = {
        "alpha": {"alpha": 0.5},
        "relu": {"activation": "relu"},
        "interleaved": {"gating": "interleaved"},
        "offset": {"up_offset": 1.0},
        "limit": {"limit": 0.625},
        "limit_after": {"limit": 0.625, "limit_after_activation": 1},
        "weight_on_input": {"weight_on_input": 1},
        "shard": {"num_experts": 6},
        "last_shard": {"num_experts": 6, "expert_start": 2},
    }
    biased = {**settings, "b1": 1, "b2": 1}
    twin = {**settings, **_TWIN}
    return [
        twins(twin, variants),
        replace(
            twins(twin, levels("activation", ("gelu", "gelu_tanh", "relu2"))), name="activation_twin", since=2
        ),
        Group(
            "dense",
            "far_shard",
            settings={**settings, "expert_start": past(1024), "after": 64},
            plain=True,
            since=2,
        ),
        roomy(_ROOMY, {**settings, "H": 32, "I": 32}),
        beyond_float16(settings, {"x": 24, first: -24}, {second: 24}),
        beyond_float16(biased, {second: 24, "b2": 24}, {first: 24, "b1": 24, second: -48}),
        Group(
            "exact",
            "crowded",
            settings={**settings, **HUGE["T65536"], **_CROWDED},
            cross=(),
            plain=True,
            fallbacks=OR_SMOOTH,
        ),
    ]

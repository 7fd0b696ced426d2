"""Cases of Experts and QuantizedExperts."""

from ....spec.tensors import FLOAT_TYPES
from .. import experts_data
from ..factors import (
    ALIGNED,
    BFLOAT16_ONLY,
    FLOATS,
    NARROW_FLOATS,
    around_tiles,
    flag,
    float32s,
    levels,
    only,
    past,
)
from ..generator import Factor, Generator, Group, Settings
from ..models import MODELS, layers
from ..random import Random
from ..routing import ROUTINGS
from ..values import FINE_SUMS, HARD_TOKENS


def _finish(s: Settings, random: Random) -> None:
    s.setdefault("weight_dtype", s["dtype"])
    if "after" in s:
        s["num_experts"] = s.get("expert_start", 0) + s["L"] + s["after"]
    if s["routing"] == "distinct":
        s["k"] = min(s["k"], s.get("num_experts", s.get("expert_start", 0) + s["L"]))
    if s["matrix"] in ("integers", "saturated"):
        experts_data.fit_attributes_to_integers(s, random)
    if "bits" in s:
        step = s.get("block_size") or 8 // s["bits"]
        for width in ("H", "I"):
            s[width] = -(-s[width] // step) * step
        if s.get("block_size") and s["H"] == s["I"] == step:
            s[random.pick(("H", "I"))] *= 2  # or blocks could not be told from rows


def _models(*, real_size: bool) -> Factor:
    return {
        name: {**layer, "after": layer["E"] - layer["L"], **MODELS[name].experts}
        for name, layer in layers(real_size=real_size).items()
    }


_DEFAULTS: Settings = {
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
_OPTIONS: dict[str, Factor] = {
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
_PLAIN: dict[str, Factor] = {name: {"": {}} for name in _OPTIONS}
_CONFLICTS = [("ungated", "offset"), ("ungated", "limit"), ("ungated", "limit_after")]

_SMALL: Settings = {"T": range(4, 10), "H": range(8, 34), "I": range(8, 34), "L": (2, 3)}
_SHAPES: Factor = {
    "": {},
    "aligned": {"T": range(40, 100), "H": ALIGNED, "I": ALIGNED, "L": (2, 3, 4)},
    "decode": {"T": 1, "H": (*range(60, 140, 7), 64, 128), "I": (*range(30, 70, 7), 32, 64), "k": (2, 3, 4)},
}
_EDGES: Factor = {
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
_NARROW = range(4, 12)
_LONG: Factor = {
    "T1024": {"T": past(1024), "H": range(8, 34), "I": range(8, 34), "k": 2},
    "H4096": {"H": past(4096), "I": _NARROW, "T": _NARROW, "L": 2},
    "I4096": {"I": past(4096), "H": _NARROW, "T": _NARROW, "L": 2},
    "L384": {"L": 384, "H": _NARROW, "I": _NARROW, "k": 8, "T": range(12, 20)},
    "k32": {"k": past(32), "L": range(40, 70), "H": _NARROW, "I": _NARROW},
    "all128": {"T": past(128), "H": past(256), "I": past(128), "L": 2, "k": 2},
}
_HUGE: Factor = {
    "T4096": {"T": past(4096), "H": _NARROW, "I": _NARROW, "k": 4, "L": 4},
    "T65536": {"T": past(65536), "H": 2, "I": 2, "k": 1, "routing": "skewed"},
    "H16384": {"H": past(16384), "I": 4, "T": 4, "L": 2},
    "I16384": {"I": past(16384), "H": 4, "T": 4, "L": 2},
    "L1024": {"L": past(1024), "H": _NARROW, "I": _NARROW, "k": 4},
}
_RECTIFIERS = only(_ACTIVATIONS, "relu", "relu2")
_SMOOTH = only(_ACTIVATIONS, "silu", "silu_alpha", "gelu", "gelu_tanh")
_INTEGERS: Settings = {"matrix": "integers"}
_ONE_HOT: Settings = {"matrix": "one_hot", "tokens": "wide", "k": 1, "T": range(40, 60)}


def _groups(
    *, exact: dict[str, Factor], unblocked: dict[str, Factor], blocks: dict[str, Factor]
) -> list[Group]:
    """The arguments narrow the options: to those that can be exact, that leave sizes alone, and that are usual."""
    rectified = {"activation": _RECTIFIERS, **exact}
    tiles = around_tiles("T", "H", "I")
    return [
        Group("dense", "small", unblocked, ("dtype", "activation"), 1, _SMALL, "quick"),
        Group(
            "exact",
            "small",
            {**rectified, **unblocked},
            strength=1,
            settings=_SMALL | _INTEGERS,
            tier="quick",
        ),
        Group(
            "edge",
            "small",
            {"edge": only(_EDGES, "no_tokens", "unread"), **unblocked},
            (),
            1,
            _SMALL,
            "quick",
        ),
        Group("exact", "mix", rectified, cross=None, settings=_INTEGERS),
        Group(
            "exact",
            "saturated",
            {"dtype": NARROW_FLOATS, "activation": _SMOOTH, **exact},
            cross=None,
            settings={"matrix": "saturated"},
        ),
        Group(
            "exact", "tiles", {"sizes": tiles, **rectified, **unblocked}, settings={**_INTEGERS, "L": (1, 2)}
        ),
        Group("dense", "tiles", {"sizes": tiles, **unblocked}, cross=(), settings={"L": (1, 2, 3)}),
        Group("edge", "at", {"edge": _EDGES, **blocks}),
        Group("edge", "loud", blocks, cross=("dtype", "activation"), settings={"tokens": "loud"}),
        Group("precision", "activation", blocks, cross=("dtype", "activation"), settings=_ONE_HOT),
        Group(
            "precision", "first", {"data": FINE_SUMS, **blocks}, settings={"H": past(1024), "I": 8, "L": 2}
        ),
        Group(
            "precision", "second", blocks, settings={"matrix": "positive", "I": past(1024), "H": 16, "L": 2}
        ),
        Group("dense", "long", {"size": _LONG, **blocks}),
        Group("exact", "long", {"size": _LONG, **rectified, **blocks}, settings=_INTEGERS),
        Group("exact", "huge", {"size": _HUGE, **rectified, **unblocked}, settings=_INTEGERS),
        Group(
            "model",
            "",
            {"model": _models(real_size=False), **_PLAIN, **blocks},
            settings={"T": range(20, 40)},
        ),
        Group(
            "model",
            "real",
            {"model": _models(real_size=True), "dtype": BFLOAT16_ONLY, **_PLAIN, **blocks},
            settings={"T": range(33, 64)},
            tier="large",
        ),
        Group(
            "dense",
            "past_int32",
            {"dtype": BFLOAT16_ONLY, **_PLAIN, **blocks, **({"bits": only(_BITS, "int8")} if exact else {})},
            settings={"gating": "none", "L": 129, "H": 4096, "I": 4096, "T": 8, "routing": "ends"},
            tier="large",
        ),
    ]


_MIXED_TYPES: Factor = {
    f"{narrow}_weights": {"dtype": "float32", "weight_dtype": narrow} for narrow in FLOAT_TYPES[1:]
}
_BITS: Factor = {"int4": {"bits": 4}, "int8": {"bits": 8}}
_BLOCKS: Factor = {"": {}, **{f"block{size}": {"block_size": size} for size in (32, 64, 128, 256)}}
_ACTIVATION_BITS: Factor = {"": {}, "a8": {"activation_bits": 8}}
_QUANTIZATION = ("dtype", "bits", "block_size", "activation_bits")
_CODES: Factor = {
    "odd_scales": {"matrix": "odd_scales"},
    "extreme_codes": {"matrix": "extreme", "tokens": "extreme", "H": past(1024), "I": 32, "L": 2},
    **only(HARD_TOKENS, "scaled", "vanishing", "outliers"),
}

GENERATORS = {
    "Experts": Generator(
        defaults=_DEFAULTS,
        options={"dtype": {**FLOATS, **_MIXED_TYPES}, **_OPTIONS},
        conflicts=_CONFLICTS,
        groups=[
            *_groups(exact={}, unblocked={}, blocks={}),
            Group("dense", "mix", {"shape": _SHAPES}, cross=None, strength=3),
        ],
        finish=_finish,
        signature=experts_data.signature,
        draw=experts_data.draw,
    ),
    "QuantizedExperts": Generator(
        defaults=_DEFAULTS,
        options={
            "dtype": FLOATS,
            "bits": _BITS,
            "block_size": _BLOCKS,
            "activation_bits": _ACTIVATION_BITS,
            **_OPTIONS,
        },
        conflicts=_CONFLICTS,
        groups=[
            *_groups(
                exact={"activation_bits": only(_ACTIVATION_BITS, "")},
                unblocked={"block_size": only(_BLOCKS, "")},
                blocks={"block_size": only(_BLOCKS, "", "block32")},
            ),
            Group(
                "dense",
                "small_blocks",
                {"block_size": only(_BLOCKS, "block32")},
                settings=_SMALL,
                tier="quick",
            ),
            Group("dense", "mix", {"shape": _SHAPES}, cross=None),
            Group("dense", "formats", cross=_QUANTIZATION, strength=4, settings={"L": (2, 3)}),
            Group("edge", "codes", {"data": _CODES}, cross=_QUANTIZATION, settings={"L": (2, 3)}),
            Group(
                "exact",
                "one_magnitude",
                {
                    "dtype": NARROW_FLOATS,
                    "activation": _SMOOTH,
                    "activation_bits": only(_ACTIVATION_BITS, "a8"),
                    "b1": {"": {}},
                    "up_offset": {"": {}},
                },
                cross=("bits", "block_size"),
                settings={"matrix": "saturated"},
            ),
        ],
        finish=_finish,
        signature=experts_data.signature,
        draw=experts_data.draw,
    ),
}

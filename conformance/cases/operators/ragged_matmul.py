"""Cases of RaggedMatMul."""

import math

import numpy as np

from moespec.conformance.cases import ragged
from moespec.conformance.cases.case import Signature
from moespec.conformance.cases.conditions import Point
from moespec.conformance.cases.factors import (
    BFLOAT16_ONLY,
    FLOATS,
    NARROW_FLOATS,
    OFF,
    around_tiles,
    batch_sizes,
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
from moespec.conformance.cases.generator import Factor, Factors, Generator, Group, Settings
from moespec.conformance.cases.integers import Pairing, nonzero_integers, one_product
from moespec.conformance.cases.models import layers, whole_layers
from moespec.conformance.cases.ragged import EDGES, INTEGERS, LONG, SHAPES, SMALL
from moespec.conformance.cases.random import Random
from moespec.conformance.cases.values import FINE_SUMS, biases, matrices, tokens
from moespec.spec.tensors import Tensors


def _draw(s: Settings, rank: int, random: Random) -> Tensors:
    R, K, N, E = math.prod(ragged.leading(s)), s["K"], s["N"], s["E"]
    counts = ragged.counts(s, random)
    bias = biases(random, s["matrix"], (E, N))
    if s["matrix"] == "one_product":
        rows, weights = one_product(random, (R, K), (E, N, K), s["dtype"])
    elif s["matrix"] == "integers":
        columns = Pairing.draw(random, K)
        rows = columns.inputs(random, (R,), -15, 15)
        weights = columns.weights(random, nonzero_integers(random, 7, (E, N)), largest_input=15)
        bias = random.integers(-100, 100, (E, N))
    else:
        rows = tokens(random, s["tokens"], (R, K), s["dtype"])
        weights = matrices(random, s["matrix"], (E, N, K), s["weight_dtype"] or s["dtype"])
    rows = rows.astype(np.float32)
    rows[ragged.unowned(s, counts)] = np.nan
    return {"rows": rows, "weights": weights if s["transB"] else weights.mT, "counts": counts, "bias": bias}


def _signature(s: Settings, rank: int) -> Signature:
    dtype, K, N, E = s["dtype"], s["K"], s["N"], s["E"]
    signature: Signature = {
        "rows": (dtype, (*ragged.leading(s), K)),
        "weights": (s["weight_dtype"] or dtype, (E, N, K) if s["transB"] else (E, K, N)),
        "counts": ("int64", (E,)),
    }
    return {**signature, "bias": (dtype, (E, N))} if s["bias"] else signature


def _needs(s: Settings) -> list[str]:
    rounding = ["dtype(rows) != 'float32' and not present(bias)"] * (s["matrix"] == "one_product")
    return [*rounding, *ragged.needs(s)]


def _place(point: Point) -> Settings:
    """In opset 1 the weights have no type of their own."""
    if (own := point.get("dtype(weights)")) is None:
        return {}
    return {"weight_dtype": "" if own == point["dtype(rows)"] else own}


def _models(*, real_size: bool) -> Factor:
    return {
        name: {"K": layer["H"], "N": 2 * layer["I"], "E": layer["L"]}
        for name, layer in layers(real_size=real_size).items()
    }


_PADDED: Settings = {"padded": 1}
_NARROW_WEIGHTS: Factors = {
    "dtype": only(FLOATS, "float32"),
    "weights": {f"w_{name}": {"weight_dtype": name} for name in NARROW_FLOATS},
}

GENERATORS = {
    "RaggedMatMul": Generator(
        defaults=ragged.DEFAULTS,
        options={"dtype": FLOATS, "transB": flag("transB"), "bias": flag("bias"), "rows": ragged.SPARE_ROWS},
        groups=[
            Group("dense", "small", settings=SMALL, tier="quick"),
            Group("exact", "small", cross=("dtype", "transB"), settings={**SMALL, **INTEGERS}, tier="quick"),
            Group("dense", "mix", {"shape": SHAPES}, cross=("dtype", "transB", "bias"), strength=4),
            Group(
                "exact", "tiles", {"sizes": around_tiles("R", "K", "N")}, settings={**INTEGERS, "E": (1, 2)}
            ),
            Group(
                "exact",
                "rounding",
                {"dtype": NARROW_FLOATS, "bias": OFF},
                ("transB",),
                settings={"matrix": "one_product"},
            ),
            Group("edge", "at", {"edge": EDGES}),
            twins({"R": 24, "K": 32, "N": 32, "E": 3}, only(flag("transB"), "transB")),
            Group("exact", "crowded", settings={**LONG["R65536"], **INTEGERS, "routing": "last"}),
            beyond_float16({}, {"rows": 24, "weights": -24}),
            beyond_float16({"bias": 1}, {"weights": 24, "bias": 24}),
            Group("precision", "fine", {"data": FINE_SUMS}, settings={"K": past(2048), "N": 16, "E": 2}),
            Group("exact", "long", {"size": LONG}, cross=("dtype", "transB"), settings=INTEGERS),
            Group("dense", "long", {"size": only(LONG, "R4096", "K1024", "all256")}),
            Group("model", "", {"model": _models(real_size=False)}, cross=()),
            Group(
                "model",
                "real",
                {"model": _models(real_size=True), "dtype": BFLOAT16_ONLY},
                settings={"R": past(128)},
                tier="large",
            ),
            Group(
                "dense",
                "past_int32",
                {"dtype": BFLOAT16_ONLY, "transB": {"transB": {"transB": 1}}},
                settings={"E": 129, "K": 4096, "N": 4096, "R": 16, "routing": "ends"},
                tier="large",
            ),
            Group("dense", "filled", {"size": only(LONG, "K16384", "N8192", "E384"), "rows": OFF}, since=2),
            roomy(ragged.ROOMY, {"K": 32, "N": 32}),
            *batches("R", {"K": (64, 128), "N": (64, 128)}),
            Group(
                "exact",
                "tuned",
                {"range": tuning_ranges("R")},
                settings={**INTEGERS, "K": 64, "N": 64},
                since=2,
            ),
            Group(
                "model",
                "whole",
                {"model": whole_layers()},
                settings={"R": past(256), "K": 64, "N": 64},
                since=2,
                keeps=("E",),
            ),
            Group("edge", "bad_experts", settings={"matrix": "poisoned", "E": range(5, 9)}, since=2),
            *of_opset_2(
                Group("dense", "small", settings=SMALL | _PADDED, tier="quick"),
                Group("exact", "small", cross=("transB",), settings=SMALL | INTEGERS | _PADDED, tier="quick"),
                Group("dense", "mix", {"shape": SHAPES}, cross=None, settings=_PADDED),
                Group(
                    "exact",
                    "tiles",
                    {"sizes": around_tiles("R", "K", "N")},
                    strength=1,
                    settings=INTEGERS | _PADDED | {"E": (2, 3)},
                ),
                Group("edge", "at", {"edge": EDGES}, strength=1, settings=_PADDED),
                Group("exact", "long", {"size": LONG}, strength=1, settings=INTEGERS | _PADDED),
                *batches("R", {"K": (64, 128), "N": (64, 128), **_PADDED}, cross=("dtype",)),
                Group(
                    "dense", "narrow", _NARROW_WEIGHTS, ("weights", "transB"), settings=SMALL, tier="quick"
                ),
                Group("dense", "narrow_mix", {**_NARROW_WEIGHTS, "shape": SHAPES, "padded": flag("padded")}),
                Group(
                    "dense", "narrow_batch", {**_NARROW_WEIGHTS, "size": batch_sizes("R")}, settings={"E": 1}
                ),
                Group(
                    "exact",
                    "narrow_tiles",
                    {**_NARROW_WEIGHTS, "sizes": around_tiles("R", "K", "N")},
                    strength=1,
                    settings=INTEGERS | {"E": (1, 2)},
                ),
                Group("edge", "narrow_at", {**_NARROW_WEIGHTS, "edge": EDGES}, strength=1),
            ),
        ],
        finish=ragged.finish,
        signature=_signature,
        draw=_draw,
        later_defaults={"weight_dtype": ""},
        needs=_needs,
        place=_place,
        refit=ragged.refit,
        products=ragged.PRODUCTS,
    )
}

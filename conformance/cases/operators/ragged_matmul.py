"""Cases of RaggedMatMul."""

from collections.abc import Callable

import numpy as np

from moespec.conformance.cases.case import Signature
from moespec.conformance.cases.factors import (
    ALIGNED,
    BFLOAT16_ONLY,
    FLOATS,
    NARROW_FLOATS,
    OFF,
    around_tiles,
    batches,
    beyond_float16,
    flag,
    only,
    past,
    roomy,
    tuning_ranges,
    twins,
)
from moespec.conformance.cases.generator import Factor, Generator, Group, Settings
from moespec.conformance.cases.integers import Pairing, nonzero_integers, one_product
from moespec.conformance.cases.models import layers, whole_layers
from moespec.conformance.cases.random import Random
from moespec.conformance.cases.routing import ROUTINGS, expert_ids
from moespec.conformance.cases.values import FINE_SUMS, HARD_TOKENS, biases, matrices, tokens
from moespec.spec.tensors import Tensors


def _draw(s: Settings, rank: int, random: Random) -> Tensors:
    R, K, N, E = s["R"], s["K"], s["N"], s["E"]
    ids = expert_ids(random, s["routing"], (R, 1), E)
    counts = np.array(s["counts"]) if "counts" in s else np.bincount(ids[ids >= 0], minlength=E)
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
        weights = matrices(random, s["matrix"], (E, N, K), s["dtype"])
    rows = rows.astype(np.float32)
    rows[counts.sum() :] = np.nan
    return {"rows": rows, "weights": weights if s["transB"] else weights.mT, "counts": counts, "bias": bias}


def _signature(s: Settings, rank: int) -> Signature:
    dtype, K, N, E = s["dtype"], s["K"], s["N"], s["E"]
    signature: Signature = {
        "rows": (dtype, (s["R"], K)),
        "weights": (dtype, (E, N, K) if s["transB"] else (E, K, N)),
        "counts": ("int64", (E,)),
    }
    return {**signature, "bias": (dtype, (E, N))} if s["bias"] else signature


def _needs(s: Settings) -> list[str]:
    rounding = ["dtype(rows) != 'float32' and not present(bias)"] * (s["matrix"] == "one_product")
    return [*rounding, f"E == {s['E']} and R >= {sum(s['counts'])}"] if "counts" in s else rounding


def _refit(s: Settings, draw: Callable[[], list[Tensors]]) -> list[Settings]:
    """Counts that have grown need more rows: with a few to spare if the case had any, or else with none."""
    counts = draw()[0]["counts"].tolist()
    spares = (7, 0) if s["routing"] in ("mixed", "no_expert", "runs") else (0,)
    return [{"counts": counts, "R": sum(counts) + spare} for spare in spares]


def _models(*, real_size: bool) -> Factor:
    return {
        name: {"K": layer["H"], "N": 2 * layer["I"], "E": layer["L"]}
        for name, layer in layers(real_size=real_size).items()
    }


_INTEGERS: Settings = {"matrix": "integers"}
_SMALL: Settings = {"R": range(8, 20), "K": range(5, 40), "N": range(3, 20)}
_SHAPES: Factor = {
    "": {},
    "aligned": {"R": range(100, 200), "K": ALIGNED, "N": ALIGNED},
    "decode": {"R": range(1, 5), "K": range(30, 200), "N": range(60, 200)},
}
_EDGES: Factor = {
    **only(ROUTINGS, "no_expert", "first", "last", "ends"),
    "runs": {"routing": "runs", "R": 420, "E": 12},
    "no_rows": {"R": 0},
    "one_expert": {"E": 1},
    **only(HARD_TOKENS, "scaled", "vanishing", "poisoned"),
}
_LONG: Factor = {
    "R4096": {"R": past(4096), "K": range(8, 40), "N": range(8, 20), "E": past(64)},
    "R65536": {"R": past(65536), "K": (2, 3, 4), "N": (1, 2), "routing": "skewed"},
    "K1024": {"K": past(1024), "R": range(30, 70), "E": 2},
    "K16384": {"K": past(16384), "R": range(4, 9), "N": range(3, 9), "E": 2},
    "N8192": {"N": past(8192), "R": range(4, 9), "K": range(4, 12), "E": 2},
    "E384": {"E": 384, "R": range(400, 600), "K": range(4, 12), "N": range(4, 12)},
    "E1024": {"E": past(1024), "R": range(100, 200), "K": range(4, 12), "N": range(4, 12)},
    "all256": {"R": past(512), "K": past(256), "N": past(256), "E": 2},
}

GENERATORS = {
    "RaggedMatMul": Generator(
        defaults={
            "R": range(20, 100),
            "K": range(5, 90),
            "N": range(5, 90),
            "E": range(2, 7),
            "tokens": "normal",
            "matrix": "normal",
            "routing": "distinct",
            "bias": 0,
        },
        options={
            "dtype": FLOATS,
            "transB": flag("transB"),
            "bias": flag("bias"),
            "rows": {"": {}, "spare_rows": {"routing": "mixed"}},
        },
        groups=[
            Group("dense", "small", settings=_SMALL, tier="quick"),
            Group(
                "exact", "small", cross=("dtype", "transB"), settings={**_SMALL, **_INTEGERS}, tier="quick"
            ),
            Group("dense", "mix", {"shape": _SHAPES}, cross=("dtype", "transB", "bias"), strength=4),
            Group(
                "exact", "tiles", {"sizes": around_tiles("R", "K", "N")}, settings={**_INTEGERS, "E": (1, 2)}
            ),
            Group(
                "exact",
                "rounding",
                {"dtype": NARROW_FLOATS, "bias": OFF},
                ("transB",),
                settings={"matrix": "one_product"},
            ),
            Group("edge", "at", {"edge": _EDGES}),
            twins({"R": 24, "K": 32, "N": 32, "E": 3}, only(flag("transB"), "transB")),
            Group("exact", "crowded", settings={**_LONG["R65536"], **_INTEGERS, "routing": "last"}),
            beyond_float16({}, {"rows": 24, "weights": -24}),
            beyond_float16({"bias": 1}, {"weights": 24, "bias": 24}),
            Group("precision", "fine", {"data": FINE_SUMS}, settings={"K": past(2048), "N": 16, "E": 2}),
            Group("exact", "long", {"size": _LONG}, cross=("dtype", "transB"), settings=_INTEGERS),
            Group("dense", "long", {"size": only(_LONG, "R4096", "K1024", "all256")}),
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
            Group("dense", "filled", {"size": only(_LONG, "K16384", "N8192", "E384"), "rows": OFF}, since=2),
            roomy({"R4096": {"R": past(4096), "E": 2}, "E16": {"R": 80, "E": past(16)}}, {"K": 32, "N": 32}),
            *batches("R", {"K": (64, 128), "N": (64, 128)}),
            Group(
                "exact",
                "tuned",
                {"range": tuning_ranges("R")},
                settings={**_INTEGERS, "K": 64, "N": 64},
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
        ],
        signature=_signature,
        draw=_draw,
        needs=_needs,
        refit=_refit,
        products="R * K * N",
    )
}

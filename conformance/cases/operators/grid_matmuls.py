"""Cases of AlltoAllAllGatherBatchMatMul and BatchMatMulReduceScatterAlltoAll, on a grid of ep x tp ranks.

``rows`` is what one rank holds for one expert before the first and after the second: C, or C / tp.
"""

from moespec.conformance.cases.case import Signature
from moespec.conformance.cases.conditions import Point
from moespec.conformance.cases.factors import (
    ALIGNED,
    BFLOAT16_ONLY,
    NARROW_FLOATS,
    OFF,
    around_tiles,
    batches,
    beyond_float16,
    flag,
    only,
    past,
    round_up,
    twins,
)
from moespec.conformance.cases.generator import Factor, Factors, Generator, Group, Settings
from moespec.conformance.cases.integers import Pairing, nonzero_integers, one_product
from moespec.conformance.cases.random import Random, Shape
from moespec.conformance.cases.values import FINE_SUMS, HARD_TOKENS, biases, matrices, tokens
from moespec.spec.tensors import Tensors


def _splits_width(s: Settings) -> bool:
    return not s.get("x_shard_type") and not s.get("y_shard_type")


def _signature(s: Settings, x: Shape, K: int, N: int, bias: int) -> Signature:
    dtype, L = s["dtype"], s["L"]
    signature: Signature = {
        "x": (dtype, x),
        "weight": (dtype, (L, N, K) if s["transpose_weight"] else (L, K, N)),
    }
    if s["bias_rank"]:
        bias_dtype = "float16" if dtype == "float16" else "float32"
        signature["bias"] = (bias_dtype, (L, bias) if s["bias_rank"] == 2 else (L, 1, bias))
    return signature


def _held_width(s: Settings) -> int:
    return int(s["H"] // s["tp_world_size"] if _splits_width(s) else s["H"])


def _gather_signature(s: Settings, rank: int) -> Signature:
    return _signature(s, (s["ep_world_size"] * s["L"], s["rows"], _held_width(s)), s["H"], s["m"], s["m"])


def _scatter_signature(s: Settings, rank: int) -> Signature:
    capacity = s["rows"] * (1 if _splits_width(s) else s["tp_world_size"])
    return _signature(s, (s["L"], s["ep_world_size"] * capacity, s["m"]), s["m"], s["H"], _held_width(s))


def _draw(s: Settings, random: Random, x_shape: Shape, K: int, N: int, bias: int) -> Tensors:
    rows, width, L = x_shape[0] * x_shape[1], x_shape[2], s["L"]
    bias_values = biases(random, s["matrix"], (L, bias))
    if s["matrix"] == "integers":
        # Rows meet the weights of other ranks, so all ranks pair their columns alike. A result has
        # a signal from each of tp <= 4 slices or ranks: 4 * 4 * 7 and a bias fit bfloat16.
        columns = Pairing.draw(Random(s["seed"], width), width)
        x = columns.inputs(random, (rows,), -7, 7)
        weight = columns.weights(random, nonzero_integers(random, 4, (L, N, K // width)), 7 * K // width)
        weight, bias_values = weight.reshape(L, N, K), random.integers(-100, 100, (L, bias))
    elif s["matrix"] == "one_product":
        x, weight = one_product(random, (rows, width), (L, N, K), s["dtype"])
    else:
        x = tokens(random, s["tokens"], (rows, width), s["dtype"])
        weight = matrices(random, s["matrix"], (L, N, K), s["dtype"])
    return {"x": x, "weight": weight if s["transpose_weight"] else weight.mT, "bias": bias_values}


def _draw_gather(s: Settings, rank: int, random: Random) -> Tensors:
    return _draw(s, random, _gather_signature(s, rank)["x"][1], s["H"], s["m"], s["m"])


def _draw_scatter(s: Settings, rank: int, random: Random) -> Tensors:
    inputs = _draw(s, random, _scatter_signature(s, rank)["x"][1], s["m"], s["H"], _held_width(s))
    if s["matrix"] == "one_product":
        inputs["x"] *= rank % s["tp_world_size"] == 1  # a sum over ranks would round twice
    return inputs


def _finish(s: Settings, random: Random) -> None:
    if _splits_width(s):
        s["H"] = round_up(s["H"], s["tp_world_size"])


def _needs(s: Settings, *exact: str) -> list[str]:
    exact += ("tp_world_size <= 4",)
    return {"integers": [*exact], "one_product": [*exact, "not present(bias)"]}.get(s["matrix"], [])


def _place(point: Point) -> Settings:
    ep, tp = point["ep_world_size"], point["tp_world_size"]
    bias = {"bias_rank": point["rank(bias)"] if point["present(bias)"] else 0}
    if "R" in point:
        return bias | {"rows": point["R"] // (ep if _splits_width(point) else ep * tp)}
    return bias | {
        "L": point["E"] // ep,
        "rows": point["c"],
        "H": point["h"] * (tp if _splits_width(point) else 1),
    }


_PRODUCTS = "ep_world_size * tp_world_size * L * R * H * m"
_DEFAULTS: Settings = {
    "group_ep": "ep",
    "group_tp": "tp",
    "L": (1, 2, 2, 3),
    "rows": range(2, 8),
    "H": (*range(8, 60, 3), *ALIGNED),
    "m": (*range(8, 60, 3), *ALIGNED[:2]),
    "tokens": "normal",
    "matrix": "normal",
    "bias_rank": 0,
}
_GRIDS: Factor = {
    f"{ep}x{tp}": {"ep_world_size": ep, "tp_world_size": tp} for ep, tp in ((2, 2), (4, 2), (2, 4))
}
_SMALLEST = {"grid": only(_GRIDS, "2x2")}
_OPTIONS: Factors = {
    "dtype": NARROW_FLOATS,
    "grid": _GRIDS,
    "transpose_weight": flag("transpose_weight"),
    "bias": {"": {}, "bias2d": {"bias_rank": 2}, "bias3d": {"bias_rank": 3}},
}
_ACTIVATIONS: Factor = {
    name: {"act_type": code} for code, name in enumerate(("identity", "gelu", "silu", "relu", "fast_gelu"))
}
_TWINS: Factor = {
    "relu": {"act_type": 3},
    "y2": {"output_y2_flag": 1},
    "y3": {"act_type": 3, "output_y3_flag": 1},
}
_INTEGERS: Settings = {"matrix": "integers"}
_SMALL: Settings = {"rows": (2, 3), "H": range(8, 20), "m": range(4, 20), "L": 2}
_EDGES: Factor = {
    "all_ones": {"L": 1, "rows": 1, "H": 1, "m": 1},
    **only(HARD_TOKENS, "scaled", "vanishing", "poisoned", "loud"),
}
_NARROW = range(4, 12)
_LONG: Factor = {
    "rows1024": {"rows": past(1024), "H": (4, 8), "m": (2, 3), "L": 1},
    "H4096": {"H": past(4096), "m": _NARROW, "rows": 1, "L": 1},
    "m4096": {"m": past(4096), "H": _NARROW, "rows": 1, "L": 1},
    "L32": {"L": 32, "H": _NARROW, "m": _NARROW, "rows": 2},
}


def _groups(summed: str, exact: Factors, variants: Factor) -> list[Group]:
    """``summed`` names the size that the product sums over, and ``exact`` the options that can be exact.

    ``variants`` are attributes that change the result and no input's shape.
    """
    tiles = around_tiles("rows", "H", "m", sizes=(1, 3, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65))
    long_sum = {"H": 8, "m": 8, "L": 1, summed: past(1024)}
    return [
        Group("dense", "small", _SMALLEST, ("dtype", "shard"), 1, _SMALL, "quick"),
        Group("exact", "small", {**_SMALLEST, **exact}, ("dtype", "shard"), 2, _SMALL | _INTEGERS, "quick"),
        Group("dense", "mix", cross=None),
        Group(
            "exact", "mix", exact, cross=("dtype", "grid", "shard", "bias"), strength=3, settings=_INTEGERS
        ),
        Group("exact", "tiles", {"sizes": tiles, **_SMALLEST, **exact}, (), 1, {**_INTEGERS, "L": (1, 2)}),
        Group("exact", "rounding", {**_SMALLEST, **exact, "bias": OFF}, settings={"matrix": "one_product"}),
        Group("edge", "at", {"edge": _EDGES}),
        twins(
            {**_GRIDS["2x2"], "L": 2, "rows": 4, "H": 16, "m": 16},
            {"transposed": {"transpose_weight": 1}, **variants},
        ),
        beyond_float16(
            {**_GRIDS["2x2"], "bias_rank": 2},
            {"x": 24, "weight": -24},
            {"weight": 24, "bias": 24},
            dtypes=BFLOAT16_ONLY,
        ),
        Group("precision", "fine", {"data": FINE_SUMS, **_SMALLEST}, settings=long_sum),
        Group("exact", "long", {"size": _LONG, **exact}, ("dtype", "shard"), settings=_INTEGERS),
        Group("dense", "long", {"size": _LONG, **_SMALLEST}),
        Group("model", "mixtral_8x7b", _SMALLEST, settings={"L": 4, "H": 128, "m": 224, "rows": 8}),
        Group(
            "model",
            "real_mixtral_8x7b",
            {"dtype": BFLOAT16_ONLY, "grid": only(_GRIDS, "2x4")},
            settings={"L": 4, "H": 4096, "m": 3584, "rows": 16},
            tier="large",
        ),
        *batches("rows", {"L": 1, "H": 16, "m": 16}, _SMALLEST),
        Group("exact", "long_grids", {"size": _LONG, **exact}, ("grid",), settings=_INTEGERS, since=2),
    ]


GENERATORS = {
    "AlltoAllAllGatherBatchMatMul": Generator(
        defaults=_DEFAULTS,
        options={
            **_OPTIONS,
            "shard": {f"shard{kind}": {"x_shard_type": kind} for kind in (0, 1)},
            "activation": _ACTIVATIONS,
            "y2": {"": {}, "y2": {"output_y2_flag": 1}},
            "y3": {"": {}, "y3": {"output_y3_flag": 1}},
        },
        conflicts=[("identity", "y3")],
        groups=[
            *_groups("H", {"activation": only(_ACTIVATIONS, "identity", "relu")}, _TWINS),
            Group(
                "precision",
                "activation",
                _SMALLEST,
                cross=("dtype", "activation"),
                settings={"matrix": "one_hot", "tokens": "wide"},
            ),
        ],
        finish=_finish,
        range_limits=("C4", "C5", "C21", "C22", "C23", "C24", "C25"),
        signature=_gather_signature,
        draw=_draw_gather,
        needs=lambda s: _needs(s, "act_type in (0, 3)"),
        place=_place,
        products=_PRODUCTS,
    ),
    "BatchMatMulReduceScatterAlltoAll": Generator(
        defaults=_DEFAULTS,
        options={**_OPTIONS, "shard": {f"shard{kind}": {"y_shard_type": kind} for kind in (0, 1)}},
        groups=_groups("m", {}, {}),
        finish=_finish,
        range_limits=("C4", "C5", "C16", "C17", "C18", "C21"),
        signature=_scatter_signature,
        draw=_draw_scatter,
        needs=_needs,
        place=_place,
        products=_PRODUCTS,
    ),
}

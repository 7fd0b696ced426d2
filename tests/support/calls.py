"""Calls of the arithmetic operators on the kinds of data that users bring, friendly or not."""

import numpy as np

from moespec.spec.registry import operator
from moespec.spec.tensors import dtype_of


def _low_rank(rng, shape):
    return rng.normal(size=(*shape[:-1], 1)) * rng.normal(size=shape[-1])


def _tiled(rng, shape):
    tile = rng.normal(size=[max(1, size // 4) for size in shape])
    return tile[np.ix_(*(np.arange(size) % len for size, len in zip(shape, tile.shape, strict=True)))]


DATA = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "constant": lambda rng, shape: np.full(shape, rng.uniform(0.1, 1)),
    "positive": lambda rng, shape: rng.uniform(size=shape),
    "nearly_constant": lambda rng, shape: 0.7 + 0.02 * rng.normal(size=shape),
    "equal_rows": lambda rng, shape: np.broadcast_to(rng.normal(size=shape[-1]), shape),
    "equal_columns": lambda rng, shape: np.broadcast_to(rng.normal(size=(*shape[:-1], 1)), shape),
    "similar_rows": lambda rng, shape: rng.normal(size=shape[-1]) + 0.01 * rng.normal(size=shape),
    "low_rank": _low_rank,
    "tiled": _tiled,
    "heavy_tailed": lambda rng, shape: rng.standard_t(2, size=shape) * np.exp(rng.normal(size=shape[-1])) / 4,
    "integers": lambda rng, shape: rng.integers(-3, 4, size=shape) / 2,
    "ramp": lambda rng, shape: np.linspace(-1, 1, np.prod(shape)).reshape(shape),
    "sparse": lambda rng, shape: rng.normal(size=shape) * (rng.uniform(size=shape) < 0.05) * 4,
    "faint": lambda rng, shape: rng.normal(size=shape) * 0.003,
}

WEIGHTS = {
    "random": lambda rng, shape: rng.dirichlet(np.ones(shape[1]), shape[0]),
    "equal": lambda rng, shape: np.full(shape, 1 / 3),
    "short": lambda rng, shape: rng.choice([0.75, 1.5], size=shape),
    "peaked": lambda rng, shape: np.broadcast_to([255 / 256] + [0.001] * (shape[1] - 1), shape),
}

ARITHMETIC_OPERATORS = (
    "RaggedMatMul",
    "Combine",
    "Experts",
    "QuantizedExperts",
    "ExpertChoiceMoE",
    "DispatchFFNCombine",
    "AlltoAllAllGatherBatchMatMul",
    "BatchMatMulReduceScatterAlltoAll",
)


def make_call(
    op,
    dtype,
    *,
    T=32,
    H=64,
    I=64,
    E=4,
    k=2,
    x="normal",
    w="normal",
    weights="random",
    bias=False,
    seed=0,
    **attrs,
):
    """The inputs of each rank, and the attributes with their defaults."""
    rng = np.random.default_rng(seed)

    def draw(kind, *shape, scale=1.0, dtype=dtype):
        return (DATA[kind](rng, shape) * scale).astype(dtype_of(dtype))

    def matrix(*shape, depth):
        return draw(w, *shape, scale=depth**-0.5)

    def codes(*shape, peak=127):
        values = DATA[w](rng, shape)
        return np.rint(values / max(np.abs(values).max(), 1e-9) * peak)

    def scales(*shape, depth):
        return (rng.uniform(0.02, 0.03, size=shape) * depth**-0.5).astype(np.float32)

    def optional(**biases):
        return {name: draw(w, *shape, scale=0.3) for name, shape in biases.items() if bias}

    ids = np.argsort(rng.uniform(size=(T, max(E, k))), axis=1)[:, :k].astype(np.int32) % E
    routing = {"ids": ids, "weights": WEIGHTS[weights](rng, (T, k)).astype(np.float32)}
    N = I if attrs.get("gating") == "none" else 2 * I
    if op == "RaggedMatMul":
        counts = np.bincount(ids[:, 0], minlength=E).astype(np.int64)
        ranks = [
            {"rows": draw(x, T, H), "weights": matrix(E, H, I, depth=H), "counts": counts}
            | optional(bias=(E, I))
        ]
    elif op == "Combine":
        index = rng.permutation(T * k).reshape(T, k).astype(np.int32)
        ranks = [{"rows": draw(x, T * k, H), "weights": routing["weights"], "index": index}]
    elif op == "Experts":
        layers = {"w1": matrix(E, N, H, depth=H), "w2": matrix(E, H, I, depth=I)}
        ranks = [{"x": draw(x, T, H)} | routing | layers | optional(b1=(E, N), b2=(E, H))]
    elif op == "QuantizedExperts":
        attrs = {"bits": 8} | attrs
        layers = {
            "w1": (codes(E, N, H) + 128).astype(np.uint8),
            "s1": scales(E, N, 1, depth=H),
            "w2": (codes(E, H, I) + 128).astype(np.uint8),
            "s2": scales(E, H, 1, depth=I),
        }
        ranks = [{"x": draw(x, T, H)} | routing | layers | optional(b1=(E, N), b2=(E, H))]
    elif op == "ExpertChoiceMoE":
        attrs = {"capacity": max(1, T * min(k, E) // E)} | attrs
        layers = {"bmm0": matrix(E, H, I, depth=H), "bmm1": matrix(E, I, H, depth=I)}
        biases = {"bias0": draw(w, E, 1, I, scale=0.3), "bias1": draw(w, E, 1, H, scale=0.3)}
        ranks = [{"x": draw(x, 1, T, H), "gate": draw(x, 1, T, E)} | layers | biases]
    elif op == "DispatchFFNCombine":
        attrs = {"max_output_size": T * k} | attrs
        layers = {
            "weight1": codes(E, H, N).astype(np.int8),
            "weight2": codes(E, I, H).astype(np.int8),
            "scale1": scales(E, N, depth=H),
            "scale2": scales(E, H, depth=I),
        }
        ranks = [{"x": draw(x, T, H), "expert_idx": ids, "probs": routing["weights"]} | layers]
    else:
        attrs = {"group_ep": "ep", "group_tp": "tp", "ep_world_size": 2, "tp_world_size": 2} | attrs
        gathers = op == "AlltoAllAllGatherBatchMatMul"
        attrs["x_shard_type" if gathers else "y_shard_type"] = 1
        bias_type = "float16" if dtype == "float16" else "float32"
        ranks = [
            {"x": draw(x, *((2, T, H) if gathers else (1, 4 * T, H))), "weight": matrix(1, H, I, depth=H)}
            | ({"bias": draw(w, 1, I, scale=0.3, dtype=bias_type)} if bias else {})
            for _ in range(4)
        ]
    return ranks, operator(op).with_defaults(attrs)


def random_call(seed):
    """An operator, and the keywords of a call of it on some awkward data."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return list(options)[rng.integers(len(options))]

    op = pick((*ARITHMETIC_OPERATORS, "Experts", "Experts"))
    options = {"dtype": pick((*operator(op).dtypes, "bfloat16")), "seed": seed, "bias": pick((False, True))}
    options |= {"T": pick((1, 2, 7, 64, 200)), "H": pick((1, 3, 8, 64, 256)), "I": pick((1, 3, 8, 64, 200))}
    options |= {"E": pick((1, 2, 8)), "k": pick((1, 2, 3, 8)), "weights": pick(WEIGHTS), "x": pick(DATA)}
    options["w"] = pick((options["x"], "normal", pick(DATA)))
    if op in ("Experts", "QuantizedExperts"):
        gated = {"limit": pick((0.0, 0.0, 0.7)), "up_offset": pick((0.0, 0.0, 1.0))}
        options |= pick((gated, gated, {"gating": "none"}))
        options |= {"activation": pick(("silu", "gelu", "gelu_tanh", "relu", "relu2"))}
        options |= {"weight_on_input": pick((0, 0, 1))}
    if op == "QuantizedExperts":
        options["activation_bits"] = pick((0, 8))
    if op == "AlltoAllAllGatherBatchMatMul":
        options["act_type"] = pick(range(5))
    return op, options

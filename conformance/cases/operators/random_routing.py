"""Cases of RandomRouting."""

import numpy as np

from moespec.conformance.cases.case import Signature
from moespec.conformance.cases.factors import around_tiles, batches, levels, past
from moespec.conformance.cases.generator import Factor, Generator, Group, Settings
from moespec.conformance.cases.random import Random
from moespec.spec.tensors import Tensors, largest


def _draw(s: Settings, rank: int, random: Random) -> Tensors:
    T, k, dtype = s["T"], s["k"], s["dtype"]
    prob = random.uniform(0.01, 1, (T,)).astype(dtype)
    values = random.uniform(0.01, 0.5, (T, k))
    match s["values"]:
        case "boundary":
            # Twice the value is prob itself, or a neighbour of it in the type.
            words = prob.view(f"i{prob.itemsize}")
            neighbours = (words[:, None] + random.integers(-1, 1, (T, k))).astype(words.dtype)
            values = neighbours.view(dtype).astype(np.float64) / 2
        case "logits":
            prob, values = random.normal((T,), 2, dtype), random.normal((T, k), 2, dtype)
        case "special":
            specials = (np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, largest(dtype), -largest(dtype))
            prob, values = random.choices(specials, (T,)), random.choices(specials, (T, k))
    # Kept ids stay whatever they are: -1, other negatives, and those that need all 64 bits.
    unusual = random.choices((-1, -1, -7, (1 << 31) + 5, (1 << 62) + 1), (T, k))
    ids = np.where(random.chances(0.25, (T, k)), unusual, random.integers(0, 63, (T, k)))
    if s["values"] == "uniform":
        values[-1:], ids[-1:] = prob[-1:, None] / 4, 1  # the last token is dropped
    return {"prob": prob, "topk_value": values, "topk_idx": ids}


def _signature(s: Settings, rank: int) -> Signature:
    slots = (s["T"], s["k"])
    return {"prob": (s["dtype"], slots[:1]), "topk_value": (s["dtype"], slots), "topk_idx": ("int64", slots)}


_SLOTS: Factor = {"k1": {"k": 1}, "k2": {"k": 2}, "more_slots": {"k": range(3, 10)}}
_SIZES: Factor = {
    "no_tokens": {"T": 0},
    "T65536": {"T": past(65536), "k": 2},
    "T1024": {"T": past(1024), "k": range(3, 6)},
    "k32": {"k": past(32)},
}

GENERATORS = {
    "RandomRouting": Generator(
        defaults={"T": range(40, 200), "k": (2, 2, 3, 4), "values": "uniform"},
        options={"dtype": levels("dtype", ("float16", "float32", "float64"))},
        groups=[
            Group("exact", "small", settings={"T": range(12, 30)}, tier="quick"),
            Group("dense", "mix", {"slots": _SLOTS, "values": levels("values", ("uniform", "logits"))}),
            Group("precision", "boundary", {"slots": _SLOTS}, settings={"values": "boundary"}),
            Group("edge", "special", settings={"values": "special", "T": range(600, 800)}),
            Group("edge", "at", {"size": _SIZES}),
            Group("exact", "tiles", {"size": around_tiles("T")}, cross=()),
            Group("model", "gshard", settings={"T": 4096, "k": 2, "values": "logits"}),
            Group("dense", "T4194304", settings={"T": past(1 << 22), "k": 2}, tier="large"),
            *batches("T", {}),
        ],
        signature=_signature,
        draw=_draw,
    )
}

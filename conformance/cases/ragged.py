"""What the cases of RaggedMatMul and QuantizedRaggedMatMul share: their rows, counts and sizes."""

from collections.abc import Callable

import numpy as np

from moespec.spec.tensors import Array, Tensors
from .factors import ALIGNED, only, past
from .generator import Factor, Settings
from .random import Random, Shape
from .routing import ROUTINGS, expert_ids
from .values import HARD_TOKENS

DEFAULTS: Settings = {
    "R": range(20, 100),
    "K": range(5, 90),
    "N": range(5, 90),
    "E": range(2, 7),
    "tokens": "normal",
    "matrix": "normal",
    "routing": "distinct",
    "bias": 0,
}
SPARE_ROWS: Factor = {"": {}, "spare_rows": {"routing": "mixed"}}
PRODUCTS = "R * K * N"
INTEGERS: Settings = {"matrix": "integers"}
SMALL: Settings = {"R": range(8, 20), "K": range(5, 40), "N": range(3, 20)}
SHAPES: Factor = {
    "": {},
    "aligned": {"R": range(100, 200), "K": ALIGNED, "N": ALIGNED},
    "decode": {"R": range(1, 5), "K": range(30, 200), "N": range(60, 200)},
}
EDGES: Factor = {
    **only(ROUTINGS, "no_expert", "first", "last", "ends"),
    "runs": {"routing": "runs", "R": 420, "E": 12},
    "no_rows": {"R": 0},
    "one_expert": {"E": 1},
    **only(HARD_TOKENS, "scaled", "vanishing", "poisoned"),
}
LONG: Factor = {
    "R4096": {"R": past(4096), "K": range(8, 40), "N": range(8, 20), "E": past(64)},
    "R65536": {"R": past(65536), "K": (2, 3, 4), "N": (1, 2), "routing": "skewed"},
    "K1024": {"K": past(1024), "R": range(30, 70), "E": 2},
    "K16384": {"K": past(16384), "R": range(4, 9), "N": range(3, 9), "E": 2},
    "N8192": {"N": past(8192), "R": range(4, 9), "K": range(4, 12), "E": 2},
    "E384": {"E": 384, "R": range(400, 600), "K": range(4, 12), "N": range(4, 12)},
    "E1024": {"E": past(1024), "R": range(100, 200), "K": range(4, 12), "N": range(4, 12)},
    "all256": {"R": past(512), "K": past(256), "N": past(256), "E": 2},
}

ROOMY: Factor = {"R4096": {"R": past(4096), "E": 2}, "E16": {"R": 80, "E": past(16)}}


def leading(s: Settings) -> Shape:
    """The axes of the rows, but for the last."""
    return (s["E"], s["R"]) if s["padded"] else (s["R"],)


def counts(s: Settings, random: Random) -> Array:
    """With `padded`, the experts get two thirds of their capacity on average, and no more than all."""
    R, E = s["R"], s["E"]
    ids = expert_ids(random, s["routing"], (-(-2 * E * R // 3) if s["padded"] else R, 1), E)
    drawn = np.bincount(ids[ids >= 0], minlength=E)
    return np.array(s["counts"]) if "counts" in s else np.minimum(drawn, R)


def unowned(s: Settings, counts: Array) -> Array:
    """For each row of all experts, whether none owns it."""
    return np.ravel(np.arange(s["R"]) >= (counts[:, None] if s["padded"] else counts.sum()))


def finish(s: Settings, random: Random) -> None:
    """Many rows stay about as many in all when each expert has its own."""
    if s.get("padded") and s["R"] > 300:
        s["R"] = min(s["R"], max(2 * s["R"] // s["E"], 3) | 1)


def needs(s: Settings) -> list[str]:
    if "counts" not in s:
        return []
    rows = max(s["counts"]) if s.get("padded") else sum(s["counts"])
    return [f"E == {s['E']} and R >= {rows}", f"padded == {s.get('padded', 0)}"]


def refit(s: Settings, draw: Callable[[], list[Tensors]]) -> list[Settings]:
    """Counts that have grown need more rows: with a few to spare if the case had any, or else with none."""
    grown = draw()[0]["counts"].tolist()
    spares = (7, 0) if s["routing"] in ("mixed", "no_expert", "runs") else (0,)
    return [{"counts": grown, "R": (max if s.get("padded") else sum)(grown) + spare} for spare in spares]

"""The cases of a sweep: each operator of a layer, at each token count, with even and with skewed routing."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any

from moespec.conformance.cases import Case
from moespec.conformance.cases.random import Random
from moespec.spec.tensors import Tensors
from .layer import ROUTER, Layer
from .sample import Pool, PooledCall
from .tensors import ROUTINGS, Weights, router_inputs

# Every key of vLLM's tuning tables is here, and so is every power of two and every midpoint of two.
_STEPS = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
_BOTH_ROUTINGS_UP_TO = 512
_QUICK_TOKENS = 64


@dataclass(frozen=True)
class PooledCase(Case):
    pooled: PooledCall = field(repr=False, compare=False, kw_only=True)


def sweep(layer: Layer, tier: str, seed: int, ops: Sequence[str] = ()) -> list[Case]:
    """The cases rise in size with even routing, and fall again with skewed."""
    pools = _pools(json.dumps(layer.to_json()), seed)
    points = [point for point in _points(seed) if tier != "quick" or point[0] <= _QUICK_TOKENS]
    points.sort(key=lambda point: (0, point[0]) if point[1] == "even" else (1, -point[0]))
    return [
        _case(op, pools[routing], count, label)
        for op in layer.ops
        if not ops or op in ops
        for count, routing, label in points
    ]


@lru_cache(maxsize=1)
def _pools(layer: str, seed: int) -> dict[str, Pool]:
    """Every list of one sweep's cases shares the same gigabytes."""
    weights = Weights(Layer.from_json(json.loads(layer)), seed)
    return {routing: Pool(weights, routing) for routing in ROUTINGS}


def _points(seed: int) -> Iterator[tuple[int, str, str]]:
    """Token counts, each with its routing and a label that is the same for all seeds.

    A table chooses by the nearest key, the next key up or the next one down. Each such range holds a step and
    an odd count just past a step, so where these share out the routings, the range still gets both.
    """
    random = Random(seed, "token counts")
    for count in (*range(1, _STEPS[0]), _STEPS[-1]):
        yield from ((count, routing, f"T{count}") for routing in ROUTINGS)
    for step, following in pairwise(_STEPS):
        past = step + 1 + 2 * random.integer(0, (following - step) // 8)
        for count, own, label in ((step, "even", f"T{step}"), (past, "skewed", f"past{step}")):
            routings = ROUTINGS if step <= _BOTH_ROUTINGS_UP_TO else (own,)
            yield from ((count, routing, label) for routing in routings)


def _case(op: str, pool: Pool, count: int, label: str) -> Case:
    layer, seed, routing = pool.weights.layer, pool.weights.seed, pool.routing
    dtype = layer.logits if op == ROUTER else layer.dtype
    identifier = f"{op}/model/{dtype}/{routing}-{label}"
    common: dict[str, Any] = {
        "id": identifier,
        "op": op,
        "kind": "model",
        "dtype": dtype,
        "attrs": layer.attrs(op),
        "recipe": {"T": count, "routing": routing, "seed": seed},
        "ranks": 1,
        "breaks": None,
        "signatures": lambda: [layer.signature(op, count)],
    }

    def logits() -> list[Tensors]:
        return [router_inputs(layer, routing, count, Random(seed, identifier))]

    if op == ROUTER:
        return Case(**common, inputs=logits)
    pooled = PooledCall(pool, count, f"{seed}/{identifier}")
    return PooledCase(**common, inputs=pooled.inputs, pooled=pooled)

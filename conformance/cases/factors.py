"""Factors and sizes that several operators share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from moespec.spec.tensors import FLOAT_TYPES
from .generator import Factor, Factors, Group, Settings

# Either side of the vector widths and tile sizes that kernels use, and the sizes of register blocks.
TILES = (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 129, 255, 256, 257)
ALIGNED = (32, 64, 96, 128)
# Tuning tables have a row for about each of these numbers of tokens, and may pick another kernel for it.
_TUNED = sorted({0, *(1 << power for power in range(13)), *(3 << power for power in range(11))})
# For an exact group whose sizes matter under any limits.
OR_DENSE: tuple[tuple[str, Settings], ...] = (("dense", {"matrix": "normal"}),)
_BATCHES = {"one": 1, "few": range(2, 9), "some": range(16, 100), "many": range(257, 300)}


def of_opset_2(*groups: Group) -> list[Group]:
    """Groups that a claim of opset 1 never gets. `--case '*/opset2*'` selects their cases."""
    return [replace(each, name=f"opset2_{each.name}".rstrip("_"), since=2, opset=2) for each in groups]


def levels(setting: str, values: Iterable[str]) -> Factor:
    return {value: {setting: value} for value in values}


def flag(setting: str) -> Factor:
    return {"": {}, setting: {setting: 1}}


def on_ranks(*counts: int) -> Factor:
    return {f"ranks{count}": {"world_size": count} for count in counts}


def only(factor: Factor, *labels: str) -> Factor:
    return {label: factor[label] for label in labels}


def past(threshold: int) -> range:
    """Odd sizes just above a threshold, so that there is always a partial last tile."""
    return range(threshold + 1, threshold + 2 + max(threshold // 16, 4), 2)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def around_tiles(*names: str, sizes: tuple[int, ...] = TILES) -> Factor:
    """Each named size takes every value once, out of step with the others to keep their product small."""
    stride = len(sizes) // len(names)
    rows: list[Settings] = [
        {name: sizes[(first + place * stride) % len(sizes)] for place, name in enumerate(names)}
        for first in range(len(sizes))
    ]
    return {"_".join(f"{name}{size}" for name, size in row.items()): row for row in rows}


def float32s(*values: float) -> tuple[float, ...]:
    """Choices for a float attribute, which is a float32 value."""
    return tuple(float(np.float32(value)) for value in values)


# In place of an option, leaves it at its default.
OFF: Factor = {"": {}}
FLOATS = levels("dtype", FLOAT_TYPES)
NARROW_FLOATS = only(FLOATS, "float16", "bfloat16")
BFLOAT16_ONLY = only(FLOATS, "bfloat16")


def tuning_ranges(name: str, *, above: int = 0, up_to: int = _TUNED[-1]) -> Factor:
    return {
        f"{name}_to{high}": {name: range(low + 1, high + 1)}
        for low, high in pairwise(_TUNED)
        if above < high <= up_to
    }


def batches(
    name: str,
    settings: Settings,
    factors: Factors | None = None,
    cross: Sequence[str] | None = None,
    strength: int = 2,
) -> list[Group]:
    """Every pair of options with one, few, some and many tokens, as each may take a path of its own."""
    return [
        Group(
            "dense",
            f"batch_{label}",
            factors or {},
            cross,
            strength,
            settings={**settings, name: size},
            since=2,
            complete=True,
        )
        for label, size in _BATCHES.items()
    ]


def batch_sizes(name: str) -> Factor:
    return {label: {name: _BATCHES[label]} for label in ("few", "some", "many")}


def roomy(sizes: Factor, settings: Settings, dtypes: Factor | None = None) -> Group:
    """Many tokens, and many experts, even where the claims admit only the widths of a real model."""
    return Group(
        "dense", "roomy", {"size": sizes, **_in(dtypes)}, settings=settings, plain=True, since=2, roomy=True
    )


def reach_limit(s: Settings, limit: float) -> None:
    """Ordinary tokens give values of order 1, so they grow until a larger clamp has something to cut."""
    if limit > 2 and s["tokens"] == s["matrix"] == "normal":
        s.setdefault("exponents", {"x": min(math.frexp(limit)[1] - 1, 5)})


def twins(fixed: Settings, variants: Factor, dtypes: Factor | None = None) -> Group:
    """Calls of one signature that differ in one attribute, which a cache of compiled kernels may overlook."""
    return Group("edge", "twin", {"variant": {"": {}, **variants}, **_in(dtypes)}, settings=fixed, plain=True)


def beyond_float16(
    settings: Settings, *exponents: dict[str, int], dtypes: Factor | None = None, name: str = "range"
) -> Group:
    """Inputs scaled far out of float16's range in each way given, and in the opposite way."""
    ways = [{each: sign * power for each, power in way.items()} for way in exponents for sign in (1, -1)]
    scalings = {"_".join(f"{n}{'Up' if p > 0 else 'Down'}" for n, p in way.items()): way for way in ways}
    factors = {
        "scaling": {label: {"exponents": way} for label, way in scalings.items()},
        "dtype": dtypes or only(FLOATS, "float32", "bfloat16"),
    }
    return Group("precision", name, factors, settings=settings, plain=True)


def _in(dtypes: Factor | None) -> Factors:
    return {"dtype": dtypes} if dtypes else {}

"""The inputs of ExpertParallelExperts: one layer of `experts_data`, dealt out to the ranks.

L is the share of the first rank under ranges, and the last ``short`` ranks hold one expert fewer.
"""

import numpy as np

from moespec.spec.placement import holders
from moespec.spec.registry import operator
from moespec.spec.tensors import Array, Tensors
from . import experts_data, formats
from .case import Signature
from .conditions import Point
from .generator import Settings
from .random import Random

PRODUCTS = "world_size * T * k * N * H"
LATER_DEFAULTS: Settings = {**experts_data.LATER_DEFAULTS, **formats.LATER_DEFAULTS, "placement": None}
_OF_TOKENS = ("x", "ids", "weights")
_ORDER = tuple(operator("ExpertParallelExperts").inputs)


def signature(s: Settings, rank: int) -> Signature:
    own = {"T": s["T"][rank], "L": int(_shares(s)[rank])}
    inputs = experts_data.signature(_whole(s) | own, rank)
    if s["placement"]:
        inputs["placement"] = ("int32", (_experts(s),))
    return dict(sorted(inputs.items(), key=lambda item: _ORDER.index(item[0])))


def draw(s: Settings, rank: int, random: Random) -> Tensors:
    inputs, holder = experts_data.draw(_whole(s), rank, random), _holders(s, random)
    if s["route"]:
        inputs["ids"] = np.where(inputs["ids"] < 0, -1, _rerouted(s, inputs["ids"], holder))
    return inputs | {"placement": holder}


def encode(s: Settings, values: Tensors) -> Tensors:
    return experts_data.encode(_whole(s), values)


def deal(s: Settings, values: Tensors) -> list[Tensors]:
    """One calibrated scale for all experts is the same on every rank, as a checkpoint has it."""
    starts, ranks = np.cumsum([0, *s["T"]]), []
    shared = ("placement", *(() if s["per_expert"] else ("a1", "a2")))
    for rank in range(s["world_size"]):
        tokens, own = slice(*starts[rank : rank + 2]), values["placement"] == rank
        ranks.append(
            {
                name: values[name].copy()
                if name in shared
                else values[name][tokens if name in _OF_TOKENS else own]
                for name in signature(s, rank)
            }
        )
    return ranks


def finish(s: Settings, random: Random) -> None:
    ranks = s.get("world_size", 1)
    if ranks > 1:
        s["group"] = "ep"
    if "short" in s:
        s.setdefault("num_experts", ranks * s["L"] - min(s["short"], ranks - 1))
    elif s.get("placement") in ("lopsided", "gathered"):
        s.setdefault("num_experts", ranks * s["L"])
    whole = {name: value for name, value in s.items() if name != "num_experts"} | {"L": _experts(s)}
    experts_data.finish(whole, random)
    s |= whole | {"L": s["L"], "T": _loads(s["load"], s["T"], ranks, random)}


def needs(s: Settings) -> list[str]:
    # Only float weights can be scaled themselves, and only codes have scales.
    scaled = {name[0] for name in s.get("exponents", ())}
    conditions = [*experts_data.needs(s), *["bits == 0"] * ("w" in scaled), *["bits != 0"] * ("s" in scaled)]
    if s["matrix"] in experts_data.EXACT_PATTERNS:
        conditions.append("transport_scheme == 'none'")
        # Under a scheme, exact data chooses its own routing.
        conditions += ["activation_scheme == 'none'"] * bool(s["route"])
    return conditions


def place(point: Point) -> Settings:
    stored = point["dtype(x)"] if point["bits"] else point["dtype(w1)"]
    placement = "scattered" if point["present(placement)"] else None
    return experts_data.place(point) | {"weight_dtype": stored, "placement": placement}


def _experts(s: Settings) -> int:
    return int(s.get("num_experts") or s.get("world_size", 1) * s["L"])


def _whole(s: Settings) -> Settings:
    """The settings of one device that has everything."""
    whole = s | {"T": sum(s["T"]), "L": _experts(s), "expert_start": 0, "num_experts": 0}
    if s["bits"]:
        return whole | {"weight_dtype": s["dtype"]}
    return {name: value for name, value in whole.items() if name != "bits"}


def _loads(pattern: str, T: int, ranks: int, random: Random) -> list[int]:
    """Each rank's tokens. Some rank has all T."""
    loads = [T if pattern == "equal" else random.integer(min(max(T // 4, 1), T), T) for _ in range(ranks)]
    if pattern in ("first_busy", "last_busy"):
        loads = [min(random.integer(1, 4), T) for _ in range(ranks)]
    elif pattern == "alone":
        loads = [0] * ranks
    elif pattern in ("idle_first", "idle_last"):
        loads[0 if pattern == "idle_first" else -1] = 0
    loads[-1 if pattern in ("idle_first", "last_busy", "unequal") else 0] = T
    return loads


def _shares(s: Settings) -> Array:
    """How many experts each rank holds. Without ``num_experts`` they have to be equal."""
    experts, ranks = _experts(s), s["world_size"]
    shares = np.bincount(holders(experts, ranks), minlength=ranks)
    if s["num_experts"] and s["placement"] == "gathered":
        return np.asarray(experts * (np.arange(ranks) == ranks - 1))
    if s["num_experts"] and s["placement"] == "lopsided":
        # The last rank keeps one expert at most, and the first gets the others.
        spare = max(shares[-1] - 1, 0)
        shares[0] += spare
        shares[-1] -= spare
    return shares


def _holders(s: Settings, random: Random) -> Array:
    ranks = np.arange(s["world_size"])
    holder = np.repeat(ranks, _shares(s))
    if s["placement"] == "dealt":
        return np.arange(len(holder)) % len(ranks)
    return holder[random.permutations(holder.shape)] if s["placement"] else holder


def _rerouted(s: Settings, ids: Array, holder: Array) -> Array:
    """Routings that depend on the ranks. A token's experts stay distinct, as far as there are enough."""
    if s["route"] == "hot":
        return np.asarray((ids - ids[:, :1] - 1) % len(holder))
    source = np.repeat(np.arange(s["world_size"]), s["T"])[:, np.newaxis]
    holding = np.unique(holder)
    wanted = {"home": source, "away": source + 1, "to_first": 0 * source, "to_last": 0 * source - 1}[
        s["route"]
    ]
    target, shares = holding[wanted % len(holding)], np.bincount(holder)
    place = (ids[:, :1] + np.arange(ids.shape[1])) % shares[target]
    return np.asarray(np.argsort(holder, kind="stable")[(shares.cumsum() - shares)[target] + place])

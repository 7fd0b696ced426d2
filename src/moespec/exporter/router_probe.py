"""Finding the TopKRouter call that a routing function is, by trying both over the whole range of logits."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from moespec.spec.constraints import violations
from moespec.spec.reference import reference
from moespec.spec.reference.functions import sigmoid, softmax, sqrt_softplus
from moespec.spec.tensors import Array

ROWS = 1024

_SCORES = {"softmax": softmax, "sigmoid": sigmoid, "sqrt_softplus": sqrt_softplus}
# Below these, the model's own float32 scores underflow.
_LOWEST_LOGIT, _LOWEST_SUM = -80, 1e-30


@dataclass(frozen=True)
class Routing:
    """A model's routing, and what its graph suggests."""

    run: Callable[[Array, dict[str, Array], Array | None], Sequence[Array]]
    """From logits, new values for some of `vectors`, and any given ids, to ids and weights."""
    experts: int
    k: int
    has_given_ids: bool
    vectors: dict[str, Array]
    """The constants with a value for each expert. Any may be the bias."""
    scalars: Sequence[float]
    """The other constants. Any may be the epsilon or the scale."""
    groupings: Sequence[tuple[int, int]]
    """Each as `num_groups` and `top_groups`."""


class _Observation(NamedTuple):
    logits: Array
    ids: Array
    weights: Array


def equal_call(routing: Routing) -> tuple[Array | None, dict[str, Any]] | None:
    """The bias and attributes of the call that agrees with the routing on every probe, if one does."""
    random = np.random.default_rng(0)
    logits = _probe_logits(random, routing.experts, routing.k)
    given = random.integers(routing.experts, size=(ROWS, routing.k)) if routing.has_given_ids else None
    seen = _Observation(logits, *routing.run(logits, {}, given))
    # Few logits let a real bias choose experts with tiny scores, or make selection scores negative.
    # This one does both in most rows.
    strong = random.uniform(-8, -1, routing.experts).astype(np.float32)
    for name, bias, choice in _choices(routing):
        agreed = [seen if routing.has_given_ids else _agreeing_rows(seen, bias, choice)]
        if agreed[0] and name is not None:
            again = _Observation(logits, *routing.run(logits, {name: strong}, None))
            agreed.append(_agreeing_rows(again, strong, choice))
        if all(agreed) and (attrs := _weighting(list(filter(None, agreed)), choice, routing.scalars)):
            return bias, attrs
    return None


def _probe_logits(random: np.random.Generator, experts: int, k: int) -> Array:
    """Rows at every level and of every spread, of which half have a few experts far from the rest."""

    def far(shape: tuple[int, int]) -> Array:
        high = np.exp(random.uniform(0, np.log(1e4), shape))
        return np.where(random.random(shape) < 0.75, random.uniform(-75, 20, shape), high)

    row = (ROWS, 1)
    level = np.where(random.random(row) < 0.3, 0, far(row))
    logits = level + random.choice([0.3, 1, 2.5, 8], row) * random.standard_normal((ROWS, experts))
    apart = random.random(logits.shape) < random.choice([0, 0, 0.5, 1.5], row) * k / experts
    return np.where(apart, far(logits.shape), logits).clip(min=_LOWEST_LOGIT).astype(np.float32)


def _choices(routing: Routing) -> Iterator[tuple[str | None, Array | None, dict[str, Any]]]:
    """Each way to choose experts: the name of the bias, the bias, and the attributes."""
    if routing.has_given_ids:
        yield from ((None, None, {"k": routing.k, "score": score}) for score in _SCORES)
        return
    yield None, None, {"k": routing.k, "score": "softmax"}
    # Sigmoids of 17 and more are all 1 in float32. A model that ranks the logits still tells them apart.
    zeros = np.zeros(routing.experts, np.float32)
    yield None, zeros, {"k": routing.k, "score": "sigmoid", "bias_on_logits": 1}
    groupings: list[dict[str, Any]] = [
        {"num_groups": groups, "top_groups": kept, "group_score": rule}
        for groups, kept in routing.groupings
        for rule in ("top2_sum", "max")
    ]
    biases = [(None, None), *routing.vectors.items()]
    variants = [{}, *groupings, {"bias_on_logits": 1}]
    for (name, bias), score, variant in itertools.product(biases, _SCORES, variants):
        attrs = {"k": routing.k, "score": score, **variant}
        if not violations("TopKRouter", {"logits": zeros[np.newaxis], "bias": bias}, attrs):
            yield name, bias, attrs


def _agreeing_rows(seen: _Observation, bias: Array | None, attrs: dict[str, Any]) -> _Observation | None:
    """The rows in which float32 can tell which experts are best. None if the model chose others in any."""
    logits, shift = seen.logits.astype(np.float64), 0 if bias is None else bias
    if attrs.get("bias_on_logits"):
        selection, doubt = logits + shift, 1e-6 * (np.abs(logits) + np.abs(shift))
    else:
        scores = _scores(seen.logits, attrs["score"])
        selection, doubt = scores + shift, 1e-4 * scores + 1e-6 * np.abs(shift) + 1e-36
    clear = np.ones(ROWS, bool)
    if groups := attrs.get("num_groups"):
        counted = 1 if attrs["group_score"] == "max" else 2
        best = np.sort(selection.reshape(ROWS, groups, -1))[..., -counted:]
        kept, clear = _best(best.sum(-1), 2 * doubt.reshape(ROWS, groups, -1).max(-1), attrs["top_groups"])
        selection = np.where(kept.repeat(logits.shape[1] // groups, axis=1), selection, -np.inf)
    chosen, clear_experts = _best(selection, doubt, attrs["k"])
    clear &= clear_experts
    ours = np.nonzero(chosen)[1].reshape(ROWS, -1)
    if not clear.any() or not np.array_equal(ours[clear], np.sort(seen.ids[clear])):
        return None
    return _Observation(*(part[clear] for part in seen))


def _best(values: Array, doubt: Array, count: int) -> tuple[Array, Array]:
    """A mask of each row's largest values, and whether they stay the largest when each moves by its doubt."""
    mask = np.zeros(values.shape, bool)
    np.put_along_axis(mask, np.argpartition(-values, count - 1)[:, :count], True, axis=1)
    lowest = (values - doubt).min(axis=1, where=mask, initial=np.inf)
    return mask, lowest > (values + doubt).max(axis=1, where=~mask, initial=-np.inf)


def _scores(logits: Array, score: str) -> Array:
    return _SCORES[score](logits.astype(np.float64))


def _weighting(
    observations: list[_Observation], choice: dict[str, Any], scalars: Sequence[float]
) -> dict[str, Any] | None:
    """All the attributes under which the model's experts get the model's weights."""
    logits, ids, weights = map(np.concatenate, zip(*observations, strict=True))
    rows = np.take_along_axis(_scores(logits, choice["score"]), ids, axis=1).sum(axis=1) >= _LOWEST_SUM
    inputs = {"logits": logits[rows], "given_ids": ids[rows].astype(np.int32)}
    theirs = weights[rows].astype(np.float64)
    epsilons: list[dict[str, Any]] = [
        {"normalize": 1, "epsilon": value} for value in scalars if value >= _LOWEST_SUM
    ]
    for weighting in [{"normalize": flag} for flag in (0, 1)] + epsilons:
        attrs = {"k": choice["k"], "score": choice["score"], **weighting}
        ours = reference("TopKRouter", inputs, attrs)["weights"]
        with np.errstate(all="ignore"):
            measured = float(np.median(theirs.sum(axis=1) / ours.sum(axis=1)))
        scale = next((each for each in (1.0, *scalars) if abs(each - measured) <= 1e-5 * measured), measured)
        allowed = 2e-5 * theirs + 1e-7 * theirs.sum(axis=1, keepdims=True)
        if 0 < scale < np.inf and (np.abs(scale * ours - theirs) <= allowed).all():
            return {**choice, **weighting, "scale": scale}
    return None

"""Problems made from a case's own, which run beside it to show state. `verify` makes them again."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import cache

import numpy as np

from moespec.spec.constraints import violations
from moespec.spec.registry import operator
from moespec.spec.tensors import Array, Tensors
from .cases.random import Shape
from .claims import Claims
from .problem import Problem

# One token often has a path of its own, which needs no workspace. So half of the cases keep more.
_FEW = (1, 4)
# Inputs that refer to rows, made to fit the shape of the rows that are left. Padded rows have three axes.
_REFITS: dict[str, Callable[[Array, Shape], Array]] = {
    "counts": lambda counts, rows: (
        np.minimum(counts, rows[1])
        if len(rows) == 3
        else np.diff(np.minimum(counts.cumsum(), rows[0]), prepend=0)
    ),
    "index": lambda index, rows: np.where(index < 0, index, index % max(rows[0], 1)),
}


def token_count(op: str, ranks: Iterable[Mapping[str, Shape]]) -> int:
    """The tokens of the busiest rank, from the shapes of a valid call's inputs."""
    name, axis = next(iter(_token_axes(op).items()))
    return max(shapes[name][axis] for shapes in ranks)


def tokens_of(problem: Problem) -> int:
    return token_count(problem.op, map(_shapes, problem.inputs))


def rotated(problem: Problem, claims: Claims) -> Problem | None:
    """The same shapes with other values: what a cache or a reused buffer would mistake for this call.

    Every axis turns by one place, so that rows stay whole and a token keeps its ids and weights.
    """
    inputs = [
        {name: np.roll(array, 1, tuple(range(array.ndim))) for name, array in rank.items()}
        for rank in problem.inputs
    ]
    return _if_claimed(problem, inputs, claims)


def fewer(problem: Problem, claims: Claims) -> Problem | None:
    """The first few tokens, or as few as the claims admit, with the same weights and attributes."""
    tokens = tokens_of(problem)
    few = _FEW[zlib.crc32(repr(sorted(_shapes(problem.inputs[0]).items())).encode()) % len(_FEW)]
    for count in sorted(_counts_below(tokens), key=lambda count: (count < few, count)):
        inputs = [_cut(problem.op, rank, count, tokens) for rank in problem.inputs]
        if found := _if_claimed(problem, inputs, claims):
            return found
    return None


def companion(problem: Problem, call: str, claims: Claims) -> Problem | None:
    """What the call that a result names was to compute. None if the case cannot have had that call."""
    made_by = {"rotated": rotated, "fewer": fewer}.get(call)
    return made_by(problem, claims) if made_by else problem


def _shapes(tensors: Tensors) -> dict[str, Shape]:
    return {name: array.shape for name, array in tensors.items()}


def token_size(op: str) -> str:
    """The name of the size that `fewer` cuts."""
    name, axis = next(iter(_token_axes(op).items()))
    return operator(op).inputs[name].layouts[0].shape[axis].text


@cache
def _token_axes(op: str) -> dict[str, int]:
    """The axis of each input that grows with the tokens: T, which comes first, or the first input's rows.

    It is counted from the end, since the padded layout puts the experts in front.
    """
    inputs = operator(op).inputs
    sizes = {name: [dim.symbol for dim in each.layouts[0].shape] for name, each in inputs.items()}
    rows = next(iter(sizes.values()))[-2:][0]
    return {
        name: dims.index(size) - len(dims)
        for size in ("T", rows)
        for name, dims in sizes.items()
        if size in dims
    }


def _counts_below(tokens: int) -> set[int]:
    """Powers of two and divisors meet a limit such as `T % 48 == 0`, and the steps down most others."""
    small = [each for each in range(1, math.isqrt(tokens) + 1) if tokens % each == 0]
    steps = {*small, *(tokens // each for each in small), *(1 << bit for bit in range(tokens.bit_length()))}
    return {count for step in steps for count in (step, tokens - step) if 0 < count < tokens}


def _cut(op: str, tensors: Tensors, count: int, tokens: int) -> Tensors:
    """Views of the inputs, with ``count`` in ``tokens`` of each token axis."""
    axes = _token_axes(op)
    cut = dict(tensors)
    for name in axes.keys() & cut.keys():
        kept = -(-cut[name].shape[axes[name]] * count // tokens)
        cut[name] = cut[name][(slice(None),) * (cut[name].ndim + axes[name]) + (slice(kept),)]
    for name in _REFITS.keys() & cut.keys():
        cut[name] = _REFITS[name](cut[name], cut["rows"].shape)
    return cut


def _if_claimed(problem: Problem, inputs: list[Tensors], claims: Claims) -> Problem | None:
    """Other data may round where that of an exact case does not, so the ordinary bounds judge it."""
    op, attrs = problem.op, problem.attrs
    claimed = claims.admits(op, inputs, attrs) and not violations(op, inputs, attrs)
    return Problem(op, inputs, attrs) if claimed else None

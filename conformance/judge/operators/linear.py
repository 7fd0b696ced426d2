"""Combine, and the two halves of the expert layer on a grid of ranks."""

from functools import cache, partial

import numpy as np

from moespec.conformance.judge.arithmetic import Arithmetic, common_factor
from moespec.conformance.judge.call import JudgedCall
from moespec.conformance.judge.comparisons import Check, Exact
from moespec.conformance.judge.estimate import Estimate, side_by_side
from moespec.conformance.judge.functions import Activation, activation, gelu_argument, in_float16
from moespec.conformance.judge.matrices import Matrices
from moespec.spec.tensors import Array
from .slots import Slots, bias_rows, stored_matrices

_FAST_GELU_ALPHA = 1.702


def combine(call: JudgedCall) -> list[Check]:
    rows, weights, index = (call.inputs[name] for name in ("rows", "weights", "index"))

    def model(arithmetic: Arithmetic, block: slice) -> list[Estimate]:
        if not index.size:
            return [Estimate(np.zeros((block.stop - block.start, rows.shape[1])))]
        slots = Slots.of(index[block], (index[block] != -1) & (weights[block] != 0))
        weight = common_factor(arithmetic.narrow(slots.pick(weights[block]), "weight"))
        terms = arithmetic.round(arithmetic.read(rows[slots.expert]).times(weight), "term")
        return [arithmetic.total(slots.by_token(terms))]

    return [call.bounded("out", rows, model, count=len(index), cost=max(1, index.shape[1]) * rows.shape[1])]


def allto_all_all_gather_batch_mat_mul(call: JudgedCall) -> list[Check]:
    attrs, x = call.attrs, call.inputs["x"]
    ep, tp = attrs["ep_world_size"], attrs["tp_world_size"]
    local = len(x) // ep
    function = _grid_activation(attrs["act_type"], x.dtype.name)

    @cache
    def gathered(e: int) -> Array:
        """y2 of the ranks (e, *)."""
        held = [rank["x"][e * local : (e + 1) * local] for rank in call.ranks]
        axis = 1 if attrs["x_shard_type"] else 2
        return np.concatenate([np.concatenate(held[s * tp : (s + 1) * tp], axis) for s in range(ep)], axis=1)

    def model(rank: int, output: str, arithmetic: Arithmetic, block: slice) -> list[Estimate]:
        inputs, y2 = call.ranks[rank], gathered(rank // tp)
        experts = np.arange(block.start, block.stop) // y2.shape[1]
        matrices = stored_matrices(arithmetic, _results_first(inputs["weight"], attrs["transpose_weight"]))
        rows = arithmetic.read(y2.reshape(-1, y2.shape[2])[block])
        y3 = arithmetic.dot(rows, experts, matrices, bias_rows(arithmetic, inputs.get("bias"), experts))
        if output == "y3" or function is None:
            return [y3]
        return [arithmetic.round(arithmetic.activate(y3, function), "activation")]

    checks: list[Check] = []
    for rank in range(ep * tp):
        y2, cost = gathered(rank // tp), max(call.inputs["weight"].shape[1:])
        for output in ("y1", "y3") if attrs["output_y3_flag"] else ("y1",):
            count = y2.shape[0] * y2.shape[1]
            checks.append(
                call.bounded(
                    output,
                    x,
                    partial(model, rank, output),
                    count=count,
                    cost=cost,
                    weights=call.inputs["weight"][0].size,
                    depth=y2.shape[2],
                    rank=rank,
                )
            )
        if attrs["output_y2_flag"]:
            checks.append(Exact.equal_to(rank, "y2", y2))
    return checks


def batch_mat_mul_reduce_scatter_allto_all(call: JudgedCall) -> list[Check]:
    attrs, x = call.attrs, call.inputs["x"]
    ep, tp = attrs["ep_world_size"], attrs["tp_world_size"]
    weights = [_results_first(rank["weight"], attrs["transpose_weight"]) for rank in call.ranks]
    local, hidden, split_rows = len(x), weights[0].shape[1], attrs["y_shard_type"]
    height = x.shape[1] // (ep * tp if split_rows else ep)
    width = hidden if split_rows else hidden // tp

    def model(rank: int, arithmetic: Arithmetic, block: slice) -> list[Estimate]:
        s, t = divmod(rank, tp)
        experts, row = np.divmod(np.arange(block.start, block.stop), height)
        row += (rank if split_rows else s) * height
        columns = slice(None) if split_rows else slice(t * width, (t + 1) * width)

        def of_group(u: int, name: str, *index: Array) -> Array:
            """For each row of the block, its part of an input of the rank (its expert's holder, u)."""
            holders = experts // local
            parts = [
                call.ranks[e * tp + u][name][tuple(each[holders == e] for each in (experts % local, *index))]
                for e in np.unique(holders)
            ]
            return np.concatenate(parts)

        terms = []
        if "bias" in call.inputs:
            terms.append(arithmetic.read(of_group(t, "bias").reshape(len(experts), 1, width)))
        for u in range(tp):

            def slab(expert: int, results: slice, u: int = u) -> Estimate:
                return arithmetic.read(weights[expert // local * tp + u][expert % local, columns][results])

            rows = arithmetic.read(of_group(u, "x", row))
            terms.append(arithmetic.dot(rows, experts, Matrices(width, slab))[:, None])
        return [arithmetic.total(side_by_side(terms))]

    count, cost = ep * local * height, max(x.shape[2], tp * width)
    return [
        call.bounded(
            "y",
            x,
            partial(model, rank),
            count=count,
            cost=cost,
            weights=call.inputs["weight"][0].size,
            depth=x.shape[2],
            rank=rank,
        )
        for rank in range(ep * tp)
    ]


def _results_first(weights: Array, transposed: int) -> Array:
    return weights if transposed else weights.swapaxes(1, 2)


def _grid_activation(code: int, dtype: str) -> Activation | None:
    gelu, fast_gelu = activation("gelu_tanh"), activation("silu", _FAST_GELU_ALPHA)
    if dtype == "float16":
        gelu = in_float16(gelu, gelu_argument, steps=7)
        fast_gelu = in_float16(fast_gelu, lambda z: _FAST_GELU_ALPHA * z, steps=2)
    return (None, gelu, activation("silu"), activation("relu"), fast_gelu)[code]

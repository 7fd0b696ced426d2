"""Bodies of the operators that choose experts."""

import math

import numpy as np

from moespec.spec.tensors import Attrs
from .builder import DOUBLE, FLOAT, INT32, INT64, Builder, Value


def scores_of(g: Builder, logits: Value, function: str) -> Value:
    """Scores along the last axis, in float64.

    A vectorised exp may differ in its last bit between the middle and the tail of an array. Rounding from
    float64 to float32 removes that difference, so that equal logits tie.
    """
    wide = logits.to(DOUBLE)
    if function == "softmax":
        return g.Softmax(wide, axis=-1)
    if function == "sigmoid":
        return g.Reciprocal(g.Exp(g.Neg(wide)) + np.float64(1))
    # log(1 + small) would lose all of a very small term, which is then its own logarithm.
    small = g.Exp(g.Neg(g.Abs(wide)))
    rest = g.Where(small < np.float64(1e-8), small, g.Log(small + np.float64(1)))
    return g.Sqrt(g.Max(wide, np.float64(0)) + rest)


def top_k(g: Builder, values: Value, k: Value | list[int]) -> list[Value]:
    """The best values along the last axis, and their indices. TopK itself does not order NaN."""
    rows = g.Flatten(g.Where(g.IsNaN(values), -math.inf, values), axis=-1)
    # One spare row: TopK of no rows crashes onnxruntime 1.24.
    results = g.node("TopK", 2, g.Pad(rows, [0, 0, 1, 0]), k)
    return [g.Slice(result, [0], [-1]).reshape(g.Shape(values, end=-1), k) for result in results]


def top_k_router(
    g: Builder, attrs: Attrs, logits: Value, bias: Value | None = None, given_ids: Value | None = None
) -> list[Value]:
    scores = scores_of(g, logits, attrs["score"])
    if given_ids is None:
        selection = (logits if attrs["bias_on_logits"] else scores).to(FLOAT)
        ids = _choose(g, attrs, selection if bias is None else selection + bias)
        weights = g.GatherElements(scores, ids, axis=1)
    else:
        ids = given_ids.to(INT64)
        weights = g.Where(ids >= 0, g.GatherElements(scores, ids, axis=1), np.float64(0))
    if attrs["normalize"]:
        # A maximum, since onnxruntime drops the Add of a constant that is 0 in float32.
        total = g.ReduceSum(weights, [1]) + np.float64(attrs["epsilon"])
        weights = weights / g.Max(total, np.finfo(np.float64).tiny)
    # A softmax is NaN for just those rows whose weights are unspecified.
    softmax = scores if attrs["score"] == "softmax" else scores_of(g, logits, "softmax")
    spoiled = g.ReduceSum(softmax, [1]).to(FLOAT).taint()
    if bias is not None:
        spoiled = spoiled + g.ReduceSum(bias.taint())
    return [ids.to(INT32), (weights * np.float64(attrs["scale"])).to(FLOAT) + spoiled]


def _choose(g: Builder, attrs: Attrs, selection: Value) -> Value:
    if attrs["top_groups"] < attrs["num_groups"]:
        selection = _within_best_groups(g, attrs, selection)
    return top_k(g, selection, [attrs["k"]])[1]


def _within_best_groups(g: Builder, attrs: Attrs, selection: Value) -> Value:
    tokens, experts, groups = selection.size(0), selection.size(1), [attrs["num_groups"]]
    grouped = selection.reshape(tokens, groups, experts / groups)
    best, _ = top_k(g, grouped, [2 if attrs["group_score"] == "top2_sum" else 1])
    _, chosen = top_k(g, g.ReduceSum(best, [2], keepdims=0), [attrs["top_groups"]])
    nothing = g.full(g.Concat(tokens, groups, axis=0), np.False_)
    is_chosen = g.ScatterElements(nothing, chosen, g.full(g.Shape(chosen), np.True_), axis=1)
    return g.Where(is_chosen.column(), grouped, -math.inf).reshape(tokens, experts)


def random_routing(g: Builder, attrs: Attrs, prob: Value, topk_value: Value, topk_idx: Value) -> list[Value]:
    # Doubling is exact in float64; the cast back overflows just where the input's own type would.
    doubled = g.CastLike(topk_value.to(DOUBLE) * np.float64(2), topk_value).to(DOUBLE)
    second_slot = g.Equal(g.arange(topk_idx.size(1)), 1)
    return [g.Where((doubled < prob.to(DOUBLE).column()) & second_slot, -1, topk_idx)]

"""Bodies of the operators that multiply by experts' weights.

Each loops over the experts that have rows, and gathers and widens one expert's weights at a time.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from moespec.spec.tensors import Attrs
from .activations import activate, hidden
from .builder import FLOAT, INT64, Builder, Value
from .routing import scores_of, top_k
from .slots import FLOAT_MATRIX, over_runs, sort_slots, weighted_sum

# From float32 rows and an expert's number to float32 rows.
Layer: TypeAlias = Callable[[Value, Value], Value]


def _float_layer(g: Builder, weights: Value, bias: Value | None, *, transposed: int) -> Layer:
    def layer(rows: Value, expert: Value) -> Value:
        return _add_bias(g.Gemm(rows, weights[expert].to(FLOAT), transB=transposed), bias, expert)

    return layer


def _quantized_layer(g: Builder, codes: Value, scales: Value, bias: Value | None, bits: int) -> Layer:
    # With a block to a row, DequantizeLinear takes its per-axis form, which runtimes vectorise.
    blocks = scales.size(1) * scales.size(2)
    zero_points = g.full(blocks, np.uint8(2 ** (bits - 1)))
    by_block, by_output = g.Concat(blocks, [-1], axis=0), g.Concat(codes.size(1), [-1], axis=0)

    def layer(rows: Value, expert: Value) -> Value:
        packed, scale = g.Reshape(codes[expert], by_block), scales[expert].flat()

        def product(left: Value, unpacked: Value) -> Value:
            matrix = g.DequantizeLinear(unpacked, scale, zero_points, axis=0)
            return g.Gemm(left, g.Reshape(matrix, by_output), transB=1)

        if bits == 8:
            return _add_bias(product(rows, packed), bias, expert)
        # Splitting the rows' columns is cheaper than interleaving the nibbles.
        high = g.BitShift(packed, np.uint8(4), direction="RIGHT")
        even, odd = (g.Slice(rows, [start], rows.size(1), [1], [2]) for start in (0, 1))
        return _add_bias(product(even, packed - high * np.uint8(16)) + product(odd, high), bias, expert)

    return layer


def _add_bias(product: Value, bias: Value | None, expert: Value) -> Value:
    return product if bias is None else product + bias[expert].to(FLOAT)


def _routed(
    g: Builder, attrs: Attrs, x: Value, ids: Value, weights: Value, held: Value, first: Layer, second: Layer
) -> list[Value]:
    local = ids.to(INT64) - attrs["expert_start"]
    live = (local >= 0) & (local < held)
    slots = sort_slots(g, local, live, held)
    tokens, wide = slots.order / ids.size(1), x.to(FLOAT)
    input_weights = weights.flat()[slots.order].column() if attrs["weight_on_input"] else None

    def compute(expert: Value, take: Callable[[Value], Value]) -> Value:
        rows = wide[take(tokens)]
        if input_weights is not None:
            rows = rows * take(input_weights)
        return second(hidden(g, attrs, first(rows, expert)), expert)

    rows = over_runs(g, slots.counts, x.size(1), compute)
    out = weighted_sum(g, rows, slots.position, weights if input_weights is None else 1.0, live)
    return [g.CastLike(out, x)]


def experts(
    g: Builder,
    attrs: Attrs,
    x: Value,
    ids: Value,
    weights: Value,
    w1: Value,
    w2: Value,
    b1: Value | None = None,
    b2: Value | None = None,
) -> list[Value]:
    first, second = _float_layer(g, w1, b1, transposed=1), _float_layer(g, w2, b2, transposed=1)
    return _routed(g, attrs, x, ids, weights, w1.size(0), first, second)


def quantized_experts(
    g: Builder,
    attrs: Attrs,
    x: Value,
    ids: Value,
    weights: Value,
    w1: Value,
    s1: Value,
    w2: Value,
    s2: Value,
    b1: Value | None = None,
    b2: Value | None = None,
) -> list[Value]:
    first = _quantized_layer(g, w1, s1, b1, attrs["bits"])
    second = _quantized_layer(g, w2, s2, b2, attrs["bits"])
    return _routed(g, attrs, x, ids, weights, w1.size(0), first, second)


def ragged_mat_mul(
    g: Builder, attrs: Attrs, rows: Value, weights: Value, counts: Value, bias: Value | None = None
) -> list[Value]:
    layer = _float_layer(g, weights, bias, transposed=attrs["transB"])
    width = weights.size(1 if attrs["transB"] else 2)
    products = over_runs(g, counts, width, lambda expert, take: layer(take(rows).to(FLOAT), expert))
    row = g.arange(rows.size(0))
    return [g.CastLike(products[g.Where(row < g.ReduceSum(counts), row + 1, 0)], rows)]


def expert_choice_moe(
    g: Builder, attrs: Attrs, x: Value, gate: Value, bmm0: Value, bias0: Value, bmm1: Value, bias1: Value
) -> list[Value]:
    batch, length, num_experts = gate.size(0), gate.size(1), gate.size(2)
    capacity = length / 16 if attrs["capacity"] == -1 else g.Min(length, attrs["capacity"])
    by_expert = g.Transpose(scores_of(g, gate, "softmax").to(FLOAT), perm=[2, 0, 1])
    probs, chosen = top_k(g, by_expert, capacity)
    picks = batch * capacity
    tokens = (chosen + (g.arange(batch) * length).column()).reshape(num_experts, picks)
    probs = probs.reshape(num_experts, picks, [1])
    rows = x.reshape(batch * length, x.size(2)).to(FLOAT)
    first, second = _float_layer(g, bmm0, bias0, transposed=0), _float_layer(g, bmm1, bias1, transposed=0)

    def step(expert: Value, total: Value) -> Value:
        mine = tokens[expert]
        result = second(activate(g, first(rows[mine], expert), attrs["act_type"]), expert)
        return g.ScatterND(total, mine.column(), result * probs[expert], reduction="add")

    total = g.loop(g.Where(picks >= 1, num_experts, 0), rows, FLOAT_MATRIX, step)
    return [g.CastLike(g.Reshape(total, g.Shape(x), allowzero=1), x)]

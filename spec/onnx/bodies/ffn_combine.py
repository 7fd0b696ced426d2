"""The body of DispatchFFNCombine on one rank. It keeps c1, c2 and y in float32, as the operator permits."""

import numpy as np

from moespec.spec.tensors import Attrs
from .activations import activate, gate_and_up
from .builder import FLOAT, INT32, INT64, UINT8, Builder, Value
from .elements import peak
from .slots import Take, over_runs, run_starts, sort_slots, weighted_sum

_OFFSET = 128


def dispatch_ffn_combine(
    g: Builder,
    attrs: Attrs,
    x: Value,
    weight1: Value,
    weight2: Value,
    expert_idx: Value,
    scale1: Value,
    scale2: Value,
    probs: Value,
    x_active_mask: Value | None = None,
) -> list[Value]:
    experts = expert_idx.to(INT64)
    live = experts >= 0 if x_active_mask is None else (experts >= 0) & x_active_mask.column()
    slots = sort_slots(g, experts, live, weight1.size(0))
    room = g.Max(g.Sub(attrs["max_output_size"], run_starts(g, slots.counts)), 0)
    tokens, limit = slots.order / expert_idx.size(1), float(attrs["swiglu_limit"])

    def product(codes: Value, weights: Value, scales: Value, expert: Value) -> Value:
        matrix = g.Transpose(weights[expert]) if attrs["transB"] else weights[expert]
        zero = np.uint8(_OFFSET)
        return g.MatMulInteger(_unsigned(codes), _unsigned(matrix), zero, zero).to(FLOAT) * scales[expert]

    def compute(expert: Value, take: Take) -> Value:
        rows = x[take(tokens)].to(FLOAT)
        s1 = _scale(g, rows)
        z = product(_round_away(g, rows / _nonzero(g, s1)), weight1, scale1, expert) * s1
        gate, up = gate_and_up(g, z, "concat")
        if limit:
            gate, up = g.Min(gate, limit) + gate.taint(), g.Clip(up, -limit, limit) + up.taint()
        h = activate(g, gate, "silu") * up
        s2 = _scale(g, h)
        return product(g.Round(h / _nonzero(g, s2)), weight2, scale2, expert) * s2

    rows = over_runs(g, g.Min(slots.counts, room), x.size(1), compute)
    out = weighted_sum(g, rows, slots.position, probs, live & (slots.position < attrs["max_output_size"]))
    return [g.CastLike(out, x), slots.counts.to(INT32)]


def _scale(g: Builder, rows: Value) -> Value:
    """NaN for a row that is not finite, since its codes cannot say so."""
    return peak(g, rows) / 127.0 + g.ReduceSum(rows.taint(), [1])


def _nonzero(g: Builder, scale: Value) -> Value:
    return g.Where(g.Equal(scale, 0.0), 1.0, scale)


def _round_away(g: Builder, values: Value) -> Value:
    size = g.Abs(values)
    whole = g.Floor(size)
    return g.Sign(values) * (whole + (size - whole >= 0.5).to(FLOAT))


def _unsigned(codes: Value) -> Value:
    """Shift int8 codes to uint8: products with a signed operand saturate on x86 without VNNI."""
    return (codes.to(INT32) + np.int32(_OFFSET)).to(UINT8)

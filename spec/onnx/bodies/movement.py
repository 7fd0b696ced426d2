"""Bodies of the operators that move rows to experts and back."""

from moespec.spec.tensors import Attrs
from .builder import INT32, INT64, Builder, Value
from .slots import after_zero_row, run_starts, sort_slots, weighted_sum


def dispatch(g: Builder, attrs: Attrs, x: Value, ids: Value) -> list[Value]:
    experts = ids.to(INT64)
    live = experts >= 0
    slots = sort_slots(g, experts, live, [attrs["num_experts"]])
    # k may be 0, and onnxruntime refuses that divisor even when there is nothing to divide.
    tokens = slots.order / g.Max(ids.size(1), 1)
    return [x[tokens], g.Where(live, slots.position, -1).to(INT32), slots.counts]


def combine(g: Builder, attrs: Attrs, rows: Value, weights: Value, index: Value) -> list[Value]:
    wide = index.to(INT64)
    live = (wide >= 0) & g.Not(g.Equal(weights, 0.0))
    return [g.CastLike(weighted_sum(g, after_zero_row(g, rows), wide, weights, live), rows)]


def gate_dispatch_partial(
    g: Builder, attrs: Attrs, x: Value, combine_weights: Value, expert_id: Value
) -> list[Value]:
    first, last = int(attrs["expert_start_index"]), int(attrs["expert_end_index"])
    capacity, num_experts = attrs["capacity"], [attrs["num_experts"]]
    experts = expert_id.to(INT64)
    named = g.Where(experts >= 0, experts, 0)

    def is_local(ids: Value) -> Value:
        return (ids >= first) & (ids < last)

    # Who survives is settled slot by slot, and the survivors are then laid out token by token.
    by_slot = g.Transpose(experts)
    queue = sort_slots(g, by_slot, by_slot >= 0, num_experts)
    place = g.Transpose(queue.position) - run_starts(g, queue.counts)[named]
    if attrs["reverse_token_drop"]:
        place = queue.counts[named] - place - 1
    kept = is_local(experts) & (place < capacity)
    layout = sort_slots(g, experts, kept, num_experts)
    survivors = g.Slice(layout.order, [0], g.ReduceSum(layout.counts))
    row, token, counts = layout.position, survivors / attrs["k"], layout.counts

    if attrs["use_pad"]:
        row = row - run_starts(g, counts)[named] + (named - first) * capacity
        padding = g.full([(last - first) * capacity], 0) + x.size(0)
        token = g.ScatterElements(padding, row.flat()[survivors], token)
        counts = g.Where(is_local(g.Range(0, attrs["num_experts"], 1)), queue.counts, 0)
        y = after_zero_row(g, x)[g.Where(token < x.size(0), token + 1, 0)]
    else:
        y = x[token]
    # Selecting by index, as Where may not, keeps a weight's bits: the sign of a zero, and a NaN.
    slot = g.Reshape(g.arange(layout.order.size(0)), g.Shape(experts), allowzero=1)
    weights = g.Concat(g.full([1], 0.0), combine_weights.flat(), axis=0)[g.Where(kept, slot + 1, 0)]
    return [y, weights, g.Transpose(g.Where(kept, row, 0)).to(INT32), token.to(INT32), queue.counts, counts]

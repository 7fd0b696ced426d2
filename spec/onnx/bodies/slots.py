"""The steps that the bodies share: sort slots by expert, visit each expert once, add up the results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from onnx import helper

from .builder import FLOAT, FLOAT_MATRIX, Builder, Operand, Value

Take: TypeAlias = Callable[[Value], Value]


@dataclass(frozen=True)
class Sorted:
    """A stable sort of flat slots by expert, with the slots that take no part at the end."""

    order: Value  # the slot in each row
    position: Value  # the row of each slot
    counts: Value  # the slots of each expert


def sort_slots(g: Builder, experts: Value, live: Value, num_experts: Operand) -> Sorted:
    """Sort int64 ``experts``, of any shape, leaving out the slots that are not ``live``."""
    keys = g.Where(live, experts, num_experts).flat()
    slots = keys.size(0)
    _, order = g.node("TopK", 2, keys, slots, largest=0)
    position = g.ScatterElements(order, order, g.arange(slots))
    bins = g.full(g.Add(num_experts, 1), 0)
    histogram = g.ScatterElements(bins, keys, g.full(slots, 1), reduction="add")
    return Sorted(order, g.Reshape(position, g.Shape(experts), allowzero=1), g.Slice(histogram, [0], [-1]))


def run_starts(g: Builder, counts: Value) -> Value:
    return g.CumSum(counts, 0, exclusive=1)


def over_runs(
    g: Builder,
    counts: Value,
    width: Value,
    compute: Callable[[Value, Take], Value],
    starts: Value | None = None,
) -> Value:
    """Stack the float32 rows ``compute(expert, take)`` of each expert that has any, after a row of zeros.

    ``take`` slices that expert's run out of a tensor in sorted order, whose runs touch unless ``starts``
    is given. The row of zeros stands for every slot that adds nothing.
    """
    busy = g.NonZero(counts).flat()
    begins = (starts or run_starts(g, counts)).column()
    ends = begins + counts.column()

    def step(iteration: Value, blocks: Value) -> Value:
        expert = busy[iteration]
        start, end = begins[expert], ends[expert]
        return g.SequenceInsert(blocks, compute(expert, lambda rows: g.Slice(rows, start, end, [0])))

    first = g.SequenceConstruct(g.full(g.Concat([1], width, axis=0), 0.0))
    blocks = g.loop(busy.size(0), first, helper.make_sequence_type_proto(FLOAT_MATRIX), step)
    return g.ConcatFromSequence(blocks, axis=0)


def after_zero_row(g: Builder, rows: Value) -> Value:
    zeros = g.CastLike(g.full(g.Concat([1], rows.size(1), axis=0), 0.0), rows)
    return g.Concat(zeros, rows, axis=0)


def weighted_sum(g: Builder, rows: Value, index: Value, weights: Operand, live: Value) -> Value:
    """Each token's sum over its live slots, in float32. ``index`` does not count the first, zero row."""
    terms = rows[g.Where(live, index + 1, 0)].to(FLOAT)
    # A weight that is not read may be NaN, so it is replaced and not just multiplied by zero.
    factors = g.Unsqueeze(g.Where(live, weights, 0.0), [1])
    return g.Squeeze(g.MatMul(factors, terms), [1])

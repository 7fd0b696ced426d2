"""Nodes that make a graph fail on input for which its logits would mean nothing.

ONNX has no assertion. Each guard is a Reshape that cannot be done if its condition holds, and every runtime
quotes the name of the node that failed. The name therefore says what is wrong.
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce

import onnx_ir as ir

from moespec.runtime.folder import LOGITS_TO_KEEP, PAST_PREFIX
from .builder import Builder, fixed_size, inputs_by_name, rerouted
from .cache import grows


def add_guards(graph: ir.Graph, limit: int | None, short_contexts: list[int], window: int | None) -> None:
    """`window` is the shortest sliding window of any layer."""
    refuse(Builder(graph, prefix="guard"), partial(_faults, limit, short_contexts, window))


def refuse(op: Builder, faults: Callable[[Builder], Iterator[tuple[str, ir.Value]]]) -> None:
    """`faults` makes the conditions, each with its description."""
    ids = inputs_by_name(op.graph)["input_ids"]
    with rerouted(ids) as stand_ins:
        zeros = [_guard(op, fault, holds) for fault, holds in faults(op)]
        # No layer runs, and so no cache is written, until every guard has passed.
        stand_ins[ids] = op("Add", ids, op("Squeeze", reduce(partial(op, "Add"), zeros)))


def _guard(op: Builder, fault: str, holds: ir.Value) -> ir.Value:
    """A zero, unless the condition holds anywhere."""
    count = op("ReduceSum", op("Cast", holds, to=ir.DataType.INT64), keepdims=0)
    zero = op("Reshape", op.integers(0), op("Add", count, op.integers(1)))
    node = zero.producer()
    assert node is not None
    node.name = f"bad input: {fault}"
    return zero


def _faults(
    limit: int | None, short_contexts: list[int], window: int | None, op: Builder
) -> Iterator[tuple[str, ir.Value]]:
    def outside(values: ir.Value, end: int) -> ir.Value:
        return op("Or", op("Less", values, op.scalar(0)), op("GreaterOrEqual", values, op.scalar(end)))

    inputs, vocabulary = inputs_by_name(op.graph), fixed_size(op.graph.outputs[0], 2)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    yield f"a token id is outside the vocabulary of {vocabulary}", outside(ids, vocabulary)
    yield "attention_mask holds something other than 0 and 1", outside(mask, 2)
    yield f"{LOGITS_TO_KEEP} is negative", op("Less", inputs[LOGITS_TO_KEEP], op.scalar(0))

    total = op("Shape", mask, start=1)
    past = op("Sub", total, op("Shape", ids, start=1))
    misfit = op("Less", past, op.scalar(0))
    caches = [value for name, value in inputs.items() if name.startswith(PAST_PREFIX) and grows(name)]
    held = op("Shape", caches[0], start=2, end=3) if caches else None
    if held is not None:
        misfit = op("Or", misfit, op("Greater", past, held))
    yield "attention_mask must have a column for each cached position and each new token", misfit

    across = op.integers(1)
    # Full attention masks padding wherever it lies. A recurrent layer counts it, and so does a window.
    is_recurrent = any(name.startswith(PAST_PREFIX) and not grows(name) for name in inputs)
    if (harmless := 0 if is_recurrent else window) is not None:
        before = op(
            "Pad", op("Slice", mask, op.integers(0), op.integers(-1), across), op.integers(0, 1, 0, 0)
        )
        starts = op("ReduceSum", op("Cast", op("Greater", mask, before), to=ir.DataType.INT64), across)
        counted = op("And", op("Greater", starts, op.scalar(1)), op("Greater", total, op.scalar(harmless)))
        yield "this model would count padding between a row's tokens; put it before the first", counted

    is_real = op("Slice", mask, past, total, across)
    positions = op("Mul", inputs["position_ids"], is_real)
    if held is not None:
        # A cache may be a buffer with room to grow, so its length alone does not show that the mask is short.
        is_short = op("And", op("Less", past, held), op("GreaterOrEqual", positions, total))
        yield "attention_mask must have a column for each position up to the last of position_ids", is_short
    if limit is None:
        yield "a position is negative", op("Less", positions, op.scalar(0))
    else:
        yield f"a position is outside the {limit} that the model takes", outside(positions, limit)

    for short in short_contexts:
        new = op("ReduceSum", is_real, across)
        length = op("Add", op("ReduceMax", positions, across), op.scalar(1))
        has_cache = op("Greater", op("ReduceSum", mask, across), new)
        was_short = op("LessOrEqual", op("Sub", length, new), op.scalar(short))
        stale = op("And", op("And", has_cache, was_short), op("Greater", length, op.scalar(short)))
        yield (
            f"a sequence grew past {short} tokens, which changes its cache; feed it again from the start",
            stale,
        )

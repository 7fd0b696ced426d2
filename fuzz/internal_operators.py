"""The part of operators.py for the operators outside the standard, which a hand-made model may name too.

They have no schema. A valid call must agree with NumPy or with onnxruntime's own operator. A damaged one may
run or be refused, and only the sanitizers judge it.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidGraph

import moespec
from moespec.runtime.rewriting import INTERNAL_DOMAIN
from moespec.spec.onnx.model import IR_VERSION
from moespec.spec.tensors import Tensors, dtype_of
from support import attention, recurrence
from support.random_calls import DTYPES, HUGE_SIZES, damage, pick

DAMAGED_CALLS_OF_A_VALID_ONE = 8

# The call's inputs by the operator's names in order, its attributes, and a check of its outputs.
Call = tuple[tuple[str, ...], Tensors, dict[str, Any], Callable[[list[Any]], None]]


def _size(random: np.random.Generator, most: int) -> int:
    return int((most + 1) ** random.random())


def _attention(random: np.random.Generator) -> Call:
    new, past, width = _size(random, 130), _size(random, 1200) - 1, 8 * _size(random, 12)
    window = pick(random, (0, _size(random, 600)))
    ring = pick(random, (0, window and -(-(window - 1 + new) // 64) * 64))
    inputs, attrs = attention.call(
        *(_size(random, 3), new, past, _size(random, 3), _size(random, 9), width),
        spare=pick(random, (0, _size(random, 200))),
        ring=ring,
        window=window,
        mask=pick(random, ("none", "padding", "sparse", "by head")),
        pairs=pick(random, (0, _size(random, width // 2))),
        **{name: int(random.integers(2)) for name in ("coded", "sinks", "interleaved", "joined", "flat")},
    )
    return attention.INPUTS, inputs, attrs, lambda got: attention.assert_right(inputs, attrs, got)


def _gated_recurrence(random: np.random.Generator) -> Call:
    tokens, groups, rows, columns = (_size(random, most) for most in (40, 3, 70, 300))
    heads = groups * _size(random, 3)
    inputs = recurrence.gated(tokens, groups, heads, rows, columns, *random.integers(2, size=2))
    stock = onnxruntime.InferenceSession(recurrence.linear_attention(inputs).SerializeToString())
    expected = stock.run(None, inputs)
    return tuple(inputs), inputs, {}, lambda got: recurrence.assert_close(got, expected)


def _selective_scan(random: np.random.Generator) -> Call:
    inputs = recurrence.selective(*(_size(random, most) for most in (40, 70, 300)))
    expected = recurrence.selective_scan(inputs)
    return tuple(inputs), inputs, {}, lambda got: recurrence.assert_close(got, expected)


# How to draw a valid call, and the input whose type each output has.
OPERATORS = {
    "CachedAttention": (_attention, ("query", "past_key", "past_value")),
    "GatedRecurrence": (_gated_recurrence, ("value", "state")),
    "SelectiveScan": (_selective_scan, ("value", "state")),
}


def _resize_alike(random: np.random.Generator, inputs: Tensors) -> None:
    """Changes a size in most tensors that have it, which gets past the checks that compare two of them."""
    sizes = [size for array in inputs.values() for size in array.shape]
    old = pick(random, sizes or [0])
    new = pick(
        random, (0, 1, max(old - 1, 0), min(old, 2**20) + 1, 2 * old, old // 2, pick(random, HUGE_SIZES))
    )
    for name, array in inputs.items():
        shape = [new if size == old and random.random() < 0.9 else size for size in array.shape]
        if np.prod(shape, dtype=float) <= 2**20 and np.prod([*filter(None, shape)], dtype=float) < 2**59:
            inputs[name] = np.resize(array, shape).copy() if array.size else np.zeros(shape, array.dtype)


def _run(
    op: str, names: tuple[str, ...], inputs: Tensors, attrs: dict[str, Any], types: list[Any], threads: int
) -> list[Any]:
    """An output whose type is None is left out."""

    def declared(name: str, dtype: Any) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)

    outputs = ["" if dtype is None else f"out{index}" for index, dtype in enumerate(types)]
    given = [name if name in inputs else "" for name in names]
    graph = helper.make_graph(
        [helper.make_node(op, given, outputs, domain=INTERNAL_DOMAIN, **attrs)],
        op,
        [declared(name, array.dtype) for name, array in inputs.items()],
        [declared(name, dtype) for name, dtype in zip(outputs, types, strict=True) if name],
    )
    imports = [helper.make_opsetid(INTERNAL_DOMAIN, 1)]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=imports)
    return list(moespec.run(moespec.session(model, options, threads=threads), inputs).values())


def outcomes(random: np.random.Generator, op: str, show: Callable[..., None]) -> Iterator[str]:
    """Those of one valid call, and of some damaged copies of it."""
    draw, typed_like = OPERATORS[op]
    names, valid, valid_attrs, check = draw(random)
    threads = pick(random, (1, 2, 3, 7))
    show(op, [valid], valid_attrs, threads)
    check(_run(op, names, valid, valid_attrs, [valid[name].dtype for name in typed_like], threads))
    yield "accepted"
    for _ in range(DAMAGED_CALLS_OF_A_VALID_ONE):
        inputs, attrs = {name: array.copy() for name, array in valid.items()}, dict(valid_attrs)
        for _ in range(pick(random, (1, 1, 2, 3))):
            _resize_alike(random, inputs) if random.random() < 0.4 else damage(
                random, valid_attrs, inputs, attrs
            )
        types: list[Any] = [(valid | inputs)[name].dtype for name in typed_like]
        if random.random() < 0.1:
            types[random.integers(len(types))] = pick(random, (None, dtype_of(pick(random, DTYPES))))
        if random.random() < 0.03:
            types = pick(random, (types[:1], types * 2))
        show(op, [inputs], attrs, threads)
        try:
            _run(op, names, inputs, attrs, types, threads)
        except (Fail, InvalidArgument, InvalidGraph):
            yield "refused"
        else:
            yield "survived"

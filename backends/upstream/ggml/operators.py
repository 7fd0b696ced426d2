"""The operators as ggml graphs. The layer has the nodes that llama.cpp gives it after the router."""

import math
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from moespec.conformance import Array, Attrs, Tensors
from .blocks import PLAIN_TYPES, in_blocks, plain
from .graph import Graph, Tensor
from .library import TYPES

_FLOAT_BYTES = 4
_GATED = {
    "silu": "swiglu_split",
    "gelu_tanh": "geglu_split",
    "gelu": "geglu_erf_split",
    "relu": "reglu_split",
}
_UNGATED = {
    "silu": ["silu"],
    "gelu_tanh": ["gelu"],
    "gelu": ["gelu_erf"],
    "relu": ["relu"],
    "relu2": ["relu", "sqr"],
}


@dataclass(frozen=True)
class _Linear:
    """One matrix an expert, as floats or codes, with what belongs to it."""

    weights: Array
    scales: Array | None
    bias: Array | None
    tensor_scale: Array | None

    def part(self, rows: slice, number: int) -> "_Linear":
        """Gate, which has the number 0, or up."""
        scales, bias = (None if each is None else each[:, rows] for each in (self.scales, self.bias))
        whole = None if self.tensor_scale is None else self.tensor_scale[:, number]
        return _Linear(self.weights[:, rows], scales, bias, whole)

    def apply(self, graph: Graph, rows: Tensor, ids: Tensor, tokens: int, attrs: Attrs) -> Tensor:
        stored = plain(self.weights) if self.scales is None else in_blocks(self.weights, self.scales, attrs)
        result = graph.op("mul_mat_id", graph.matrices(stored), rows, ids)
        if self.tensor_scale is not None:
            scales = graph.input(self.tensor_scale.reshape(-1, 1))
            scales = graph.op("repeat_4d", scales, 1, len(self.weights), tokens, 1)
            result = graph.op("mul", result, graph.op("get_rows", scales, ids))
        if self.bias is not None:
            # ggml_add_id takes float32 only, which is how GGUF files hold biases.
            result = graph.op("add_id", result, graph.input(self.bias.astype(np.float32)), ids)
        return result


def experts(graph: Graph, inputs: Tensors, attrs: Attrs) -> Array:
    x, (tokens, slots) = inputs["x"], inputs["ids"].shape
    first, second = (_Linear(inputs[f"w{n}"], *(inputs.get(f"{name}{n}") for name in "sbt")) for n in "12")
    ids, weights = graph.input(inputs["ids"]), graph.input(inputs["weights"][:, :, None])
    width, rows = x.shape[1], graph.input(x[:, None])
    if attrs["weight_on_input"]:
        rows = graph.op("mul", graph.op("repeat_4d", rows, width, slots, tokens, 1), weights)

    product = partial(_Linear.apply, graph=graph, rows=rows, ids=ids, tokens=tokens, attrs=attrs)
    inner = first.weights.shape[1] // 2
    if attrs["gating"] == "none":
        h = product(first)
        for name in _UNGATED[attrs["activation"]]:
            h = graph.op(name, h)
    elif attrs["gating"] == "concat" and "t1" not in inputs and not attrs["limit_after_activation"]:
        h = gated_halves(graph, product(first), inner, slots, tokens, attrs)
    else:
        parts = np.s_[:inner, inner:] if attrs["gating"] == "concat" else np.s_[0::2, 1::2]
        gate, up = (product(first.part(part, number)) for number, part in enumerate(parts))
        h = _gated(graph, gate, up, attrs)

    y = second.apply(graph, h, ids, tokens, attrs)
    if not attrs["weight_on_input"]:
        y = graph.op("mul", y, weights)
    return graph.compute(sum_of_slots(graph, y, width, slots, tokens), x.shape, x.dtype)


def gated_halves(graph: Graph, both: Tensor, inner: int, slots: int, tokens: int, attrs: Attrs) -> Tensor:
    step = inner * _FLOAT_BYTES
    gate, up = (
        graph.op("view_3d", both, inner, slots, tokens, 2 * step, 2 * step * slots, at) for at in (0, step)
    )
    return _gated(graph, gate, up, attrs)


def sum_of_slots(graph: Graph, y: Tensor, width: int, slots: int, tokens: int) -> Tensor:
    step = width * _FLOAT_BYTES
    terms = [graph.op("view_2d", y, width, tokens, slots * step, slot * step) for slot in range(slots)]
    return reduce(partial(graph.op, "add"), terms) if slots > 1 else graph.op("cont", terms[0])


def _gated(graph: Graph, gate: Tensor, up: Tensor, attrs: Attrs) -> Tensor:
    limit = attrs["limit"] or math.inf
    if attrs["up_offset"]:
        return graph.op("swiglu_oai", gate, up, attrs["alpha"], limit)
    if attrs["limit_after_activation"]:
        gate = graph.op("clamp", graph.op("silu", gate), -math.inf, limit)
        return graph.op("mul", gate, graph.op("clamp", up, -limit, limit))
    return graph.op(_GATED[attrs["activation"]], gate, up)


def ragged_product(graph: Graph, inputs: Tensors, attrs: Attrs) -> Array:
    """Each row that an expert owns goes in as a token with one slot."""
    rows, weights, counts = inputs["rows"], inputs["weights"], inputs["counts"]
    weights = weights if attrs.get("transB", 1) else weights.swapaxes(1, 2)
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    owned = np.arange(rows.shape[1]) < counts[:, None] if attrs["padded"] else np.arange(len(owners))
    linear = _Linear(weights, inputs.get("scales"), inputs.get("bias"), inputs.get("tensor_scale"))
    # Only float32 rows are taken with every type of weights. ggml narrows them itself.
    tokens = graph.input(rows[owned][:, None].astype(np.float32))
    result = linear.apply(graph, tokens, graph.input(owners[:, None]), len(owners), attrs)
    if rows.dtype != np.float32:
        result = graph.op("cast", result, TYPES[PLAIN_TYPES[rows.dtype.name]].number)
    out = np.zeros((*rows.shape[:-1], weights.shape[1]), rows.dtype)
    out[owned] = graph.compute(result, (len(owners), weights.shape[1]), rows.dtype)
    return out

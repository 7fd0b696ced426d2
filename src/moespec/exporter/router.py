"""Recognising TopKRouter in a traced graph, by running the graph's own routing on probe logits."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from moespec.errors import ConstraintError
from moespec.spec.reference import reference
from moespec.spec.tensors import Array
from . import markers
from .builder import operands, static_size

_PROBE_ROWS = 384
# A near tie can spoil one draw. A different rule spoils them all.
_DRAWS = 3


@dataclass(frozen=True)
class Router:
    logits: ir.Value
    bias: Array | None
    attrs: dict[str, Any]


def _is_heavy(node: ir.Node) -> bool:
    return node.domain == markers.DOMAIN or node.op_type in ("MatMul", "Gemm")


def ancestors(values: Iterable[ir.Value], stop: Callable[[ir.Node], bool] = _is_heavy) -> list[ir.Node]:
    """The nodes that compute `values`, back to and including those that `stop`, in the order they run."""
    ordered: dict[ir.Node, None] = {}

    def visit(value: ir.Value) -> None:
        node = value.producer()
        if node is not None and node not in ordered:
            for operand in [] if stop(node) else operands(node):
                visit(operand)
            ordered[node] = None

    for value in values:
        visit(value)
    return list(ordered)


def identify_router(model: ir.Model, ids: ir.Value, weights: ir.Value, experts: int) -> Router | None:
    """The TopKRouter call that gives `ids` and `weights`, or None if no call does."""
    scorers = [node for node in ancestors([ids, weights]) if node.op_type in ("Softmax", "Sigmoid", "TopK")]
    if not scorers or static_size(logits := operands(scorers[0])[0], -1) != experts:
        return None
    source = logits.producer()
    nodes = ancestors([ids, weights], lambda node: node is source or _is_heavy(node))
    nodes = [node for node in nodes if node is not source]
    read = dict.fromkeys(value for node in nodes for value in operands(node) if value is not logits)
    constants = [value for value in read if value.producer() is None and value.const_value is not None]
    inputs = [value for value in read if value.is_graph_input()]
    # Token inputs are read for their shapes. Anything else makes the routing more than a function of logits.
    if any(map(_is_heavy, nodes)) or any(value.dtype != ir.DataType.INT64 for value in inputs):
        return None

    route = _runner(model, nodes, logits, inputs, constants, [ids, weights])
    arrays = [value.const_value.numpy() for value in constants if value.const_value is not None]
    biases = [array.reshape(-1) for array in arrays if array.size == experts and array.dtype == np.float32]
    for seed in range(_DRAWS):
        probe = _probe_logits(seed, experts)
        their_ids, their_weights = route(probe)
        for bias, attrs in itertools.product([*biases, None], _candidates(nodes, their_ids.shape[1])):
            if (scale := _matching_scale(probe, bias, attrs, their_ids, their_weights)) is not None:
                return Router(logits, bias, {**attrs, "scale": _exact(scale, arrays)})
    return None


def _probe_logits(seed: int, experts: int) -> Array:
    random = np.random.default_rng(seed)
    spread = random.choice([0.3, 1.0, 2.5], (_PROBE_ROWS, 1))
    centre = random.choice([-1.0, 0.0], (_PROBE_ROWS, 1))
    return np.asarray(centre + spread * random.standard_normal((_PROBE_ROWS, experts)), np.float32)


def _runner(
    model: ir.Model,
    nodes: list[ir.Node],
    logits: ir.Value,
    inputs: list[ir.Value],
    constants: list[ir.Value],
    outputs: list[ir.Value],
) -> Callable[[Array], list[Array]]:
    def declare(value: ir.Value) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(str(value.name), int(value.dtype or 0), None)

    graph = onnx.helper.make_graph(
        [ir.serde.serialize_node(node) for node in nodes],
        "router",
        [declare(value) for value in (logits, *inputs)],
        [declare(value) for value in outputs],
        [onnx.numpy_helper.from_array(v.const_value.numpy(), v.name) for v in constants if v.const_value],
    )
    opset = onnx.helper.make_opsetid("", model.opset_imports[""])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(
        onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=[opset]).SerializeToString(),
        options,
        providers=["CPUExecutionProvider"],
    )
    feeds = {value.name: np.ones((1, _PROBE_ROWS), np.int64) for value in inputs}
    batch_axes = (1,) * (len(logits.shape or ()) - 2)
    return lambda probe: session.run(None, {**feeds, logits.name: probe.reshape(*batch_axes, *probe.shape)})


def _candidates(nodes: list[ir.Node], k: int) -> Iterator[dict[str, Any]]:
    """Any TopK among the nodes may be the one that chooses groups."""
    groupings: list[dict[str, Any]] = [{}]
    for node in nodes:
        if node.op_type == "TopK":
            scores, count = operands(node)
            groups = static_size(scores, node.attributes.get_int("axis", -1))
            if groups and count.const_value and (kept := int(count.const_value.numpy().item())) < groups:
                groupings += [
                    {"num_groups": groups, "top_groups": kept, "group_score": rule}
                    for rule in ("top2_sum", "max")
                ]
    for grouping, score, normalize in itertools.product(groupings, ("softmax", "sigmoid"), (0, 1)):
        yield {"k": k, "score": score, "normalize": normalize, **grouping}


def _matching_scale(
    logits: Array, bias: Array | None, attrs: dict[str, Any], ids: Array, weights: Array
) -> float | None:
    """The scale under which these attributes give every row the same experts with the same weights."""
    try:
        ours = reference("TopKRouter", {"logits": logits} | ({} if bias is None else {"bias": bias}), attrs)
    except ConstraintError:
        return None
    our_order, their_order = ours["ids"].argsort(axis=1), ids.argsort(axis=1)
    if not np.array_equal(np.sort(ours["ids"]), np.sort(ids)):
        return None
    our_weights = np.take_along_axis(ours["weights"], our_order, axis=1)
    their_weights = np.take_along_axis(weights, their_order, axis=1)
    scale = float(their_weights.sum(dtype=np.float64) / our_weights.sum(dtype=np.float64))
    # onnxruntime's sigmoid has a small absolute error, which normalising magnifies.
    return (
        scale if scale > 0 and np.allclose(scale * our_weights, their_weights, 2e-5, 1e-6 * scale) else None
    )


def _exact(scale: float, constants: list[Array]) -> float:
    """A measured scale is usually 1 or one of the graph's constants."""
    known = [1.0, *(float(array.item()) for array in constants if array.size == 1)]
    return next((value for value in known if abs(value - scale) <= 1e-5 * scale), scale)

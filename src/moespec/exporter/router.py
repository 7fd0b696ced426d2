"""Recognising TopKRouter in a traced graph: cutting out the graph's own routing, to run it on probes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from moespec.spec.tensors import Array
from .builder import Builder, operands, static_size
from .router_probe import ROWS, Routing, equal_call
from .small_values import spell_out_sigmoids
from .subgraphs import ancestors, free_values, is_heavy, session_of

_SCORERS = ("Softmax", "Sigmoid", "Softplus", "TopK")


@dataclass(frozen=True)
class Router:
    logits: ir.Value
    bias: Array | None
    given_ids: ir.Value | None
    attrs: dict[str, Any]

    def inputs(self, build: Builder, experts: int) -> list[ir.Value | None]:
        logits = self.logits
        if len(logits.shape or ()) != 2:
            logits = build("Reshape", logits, build.integers(-1, experts))
        if self.given_ids is not None:
            return [logits, None, build("Cast", self.given_ids, to=ir.DataType.INT32)]
        return [logits] if self.bias is None else [logits, build.constant(self.bias)]


def identify_router(
    model: ir.Model, build: Builder, ids: ir.Value, weights: ir.Value, experts: int
) -> Router | None:
    """The TopKRouter call that gives `ids` and `weights`. If none does, their own nodes are fit to keep."""
    candidates = _unscored(ancestors([weights]), experts)
    spell_out_sigmoids(build, ancestors([ids, weights]))
    k = static_size(ids, -1)
    for logits in reversed(candidates):
        has_given_ids = logits.producer() not in ancestors([ids])
        fed = [logits, ids] if has_given_ids else [logits]
        if k and (nodes := _function_of(fed, [ids, weights])):
            call = equal_call(_routing(model, nodes, fed, [ids, weights], experts, k))
            return call and Router(logits, call[0], ids if has_given_ids else None, call[1])
    return None


def _unscored(nodes: list[ir.Node], experts: int) -> list[ir.Value]:
    """The values that may be the logits: a float for each expert, which nothing has scored or ranked yet."""
    scored: set[ir.Node | None] = set()
    for node in nodes:
        if node.op_type in _SCORERS or (not is_heavy(node) and scored.intersection(node.predecessors())):
            scored.add(node)
    values = (value for node in nodes if node not in scored for value in node.outputs)
    return [
        value for value in values if value.dtype == ir.DataType.FLOAT and static_size(value, -1) == experts
    ]


def _function_of(fed: list[ir.Value], outputs: list[ir.Value]) -> list[ir.Node] | None:
    """The nodes between the two. None if the outputs depend on more than constants and the tokens' shapes."""
    sources = {value.producer() for value in fed}
    nodes = ancestors(outputs, lambda node: node in sources or is_heavy(node))
    nodes = [node for node in nodes if node not in sources]
    for value in free_values(nodes, fed):
        if value.const_value is None and not (value.is_graph_input() and value.dtype == ir.DataType.INT64):
            return None
        if value.const_value is None and any(
            user.op_type != "Shape" for user in value.consumers() if user in nodes
        ):
            return None
    return None if any(map(is_heavy, nodes)) else nodes


def _routing(
    model: ir.Model, nodes: list[ir.Node], fed: list[ir.Value], outputs: list[ir.Value], experts: int, k: int
) -> Routing:
    free, logits = free_values(nodes, fed), fed[0]
    session = session_of(model, nodes, [*fed, *free], outputs)
    feeds = {
        str(v.name): v.const_value.numpy() if v.const_value else np.ones((1, ROWS), np.int64) for v in free
    }
    floats = {name: array for name, array in feeds.items() if array.dtype == np.float32}
    batch_axes = (1,) * (len(logits.shape or ()) - 2)

    def run(probe: Array, vectors: dict[str, Array], given_ids: Array | None) -> Sequence[Array]:
        changes = {name: vector.reshape(feeds[name].shape) for name, vector in vectors.items()}
        changes[str(logits.name)] = probe.reshape(*batch_axes, *probe.shape)
        if given_ids is not None:
            changes[str(fed[1].name)] = given_ids.astype((fed[1].dtype or ir.DataType.INT64).numpy())
        results: list[Array] = session.run(None, feeds | changes)
        return results

    return Routing(
        run,
        experts,
        k,
        has_given_ids=len(fed) > 1,
        vectors={name: array.reshape(-1) for name, array in floats.items() if array.size == experts},
        scalars=[float(array.item()) for array in floats.values() if array.size == 1],
        groupings=list(_groupings(nodes, experts)),
    )


def _groupings(nodes: list[ir.Node], experts: int) -> Iterator[tuple[int, int]]:
    """Any TopK among the nodes may be the one that chooses groups."""
    for node in nodes:
        if node.op_type == "TopK":
            scores, count = operands(node)
            groups = static_size(scores, node.attributes.get_int("axis", -1))
            if (
                groups
                and count.const_value
                and (kept := int(count.const_value.numpy().item())) < groups < experts
            ):
                yield groups, kept

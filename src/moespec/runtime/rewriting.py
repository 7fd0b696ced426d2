"""Editing a graph as it is loaded, to put in operators outside the standard. No file ever holds those."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, helper

from moespec.errors import MoespecError
from moespec.spec.onnx.graphs import nodes, remove

INTERNAL_DOMAIN = "ai.moespec.internal"


class Rewriter:
    """Answers for the graph as it was, until `finish` puts in the replacements and drops what is unused."""

    def __init__(self, model: ModelProto) -> None:
        self.model, self.graph = model, model.graph
        _require_order(self.graph)
        self._producers = {name: node for node in self.graph.node for name in node.output}
        self._shapes = {value.name: [*value.type.tensor_type.shape.dim] for value in self.graph.value_info}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.graph.node:
            for name in set(_reads(node)):
                self._readers[name].append(node)
        self._replacements: dict[tuple[str, ...], Sequence[NodeProto]] = {}

    def producer(self, name: str, op_type: str) -> NodeProto | None:
        node = self._producers.get(name)
        return node if node is not None and node.op_type == op_type else None

    def readers(self, name: str) -> list[NodeProto]:
        return self._readers[name]

    def columns(self, name: str) -> int | None:
        """If the graph declares it as a matrix."""
        axes = self._shapes.get(name, [])
        return axes[1].dim_value if len(axes) == 2 else None

    def internal(
        self, op_type: str, inputs: Sequence[str], outputs: Sequence[str], **attrs: Any
    ) -> NodeProto:
        if all(entry.domain != INTERNAL_DOMAIN for entry in self.model.opset_import):
            self.model.opset_import.add(domain=INTERNAL_DOMAIN, version=1)
        return helper.make_node(op_type, inputs, outputs, outputs[0], domain=INTERNAL_DOMAIN, **attrs)

    def replace(self, node: NodeProto, *others: NodeProto) -> None:
        self._replacements[tuple(node.output)] = others

    def finish(self) -> None:
        if not self._replacements:
            return
        graph, kept = self.graph, []
        needed = {value.name for value in graph.output}
        for old in reversed(graph.node):
            for node in reversed(self._replacements.get(tuple(old.output), [old])):
                if not needed.isdisjoint(node.output):
                    needed.update(_reads(node), filter(None, node.output))
                    kept.append(node)
        del graph.node[:]
        graph.node.extend(reversed(kept))
        needed.update(value.name for value in graph.input)
        for entries in (graph.initializer, graph.value_info):
            remove(entries, lambda entry: entry.name not in needed)


def _require_order(graph: GraphProto) -> None:
    """onnxruntime has not seen the graph yet, and a walk along a cycle would never end."""
    later: set[str] = set()
    for node in reversed(graph.node):
        for name in filter(None, node.output):
            if name in later:
                raise MoespecError(f"the model is damaged: {name!r} is computed twice")
            later.add(name)
        if early := later.intersection(node.input):
            raise MoespecError(f"the model is damaged: {min(early)!r} is read before it is computed")


def _reads(node: NodeProto) -> Iterator[str]:
    """Its subgraphs' reads too."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.HasField("g"):
            for inner in nodes(attribute.g):
                yield from filter(None, inner.input)

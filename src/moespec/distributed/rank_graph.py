"""The graph that one rank runs, made from an export's when it is loaded.

Rank 0 keeps the whole graph. Another rank gets the expert layers alone, and calls them with no tokens.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, count, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from moespec.errors import MoespecError
from moespec.spec.onnx.files import data_extent, data_location, relocate
from moespec.spec.onnx.graphs import nodes, remove
from moespec.spec.onnx.model import declared_types, input_names, make_node, node_attrs
from moespec.spec.registry import operator
from moespec.spec.tensors import Array, Tensors

_EXCHANGE = operator("ExpertParallelExperts")
_OF_TOKENS = ("x", "ids", "weights")
_LAYERS = {(op.domain, op.name) for op in map(operator, ("Experts", "QuantizedExperts"))}
_STEP_BY_STEP = (operator("Dispatch").domain, "Dispatch")


@dataclass(frozen=True)
class RankGraph:
    model: ModelProto
    empty_feeds: Tensors
    """What a rank other than 0 gives its graph at every step."""
    unsplit: int
    """Groups of experts that have a product for each matrix, which no exchange covers. Rank 0 keeps them."""


def rank_graph(model: ModelProto, path: Path, rank: int, size: int, group: str) -> RankGraph:
    """`model`, which was read from `path` without its external data, is used up."""
    graph = model.graph
    layers = [node for node in graph.node if (node.domain, node.op_type) in _LAYERS]
    unsplit = sum((node.domain, node.op_type) == _STEP_BY_STEP for node in graph.node)
    if not layers:
        raise MoespecError(
            f"{path} has no Experts or QuantizedExperts node to split: it was lowered, or each of its "
            "experts mixes formats; export it again, in the second case with --quantize or --dtype"
        )
    rewriter = _Rewriter(graph, path, rank, size, group)
    rewritten = [
        new for node in graph.node for new in rewriter.nodes_for(node, (node.domain, node.op_type) in _LAYERS)
    ]
    del graph.node[:]
    graph.node.extend(rewritten)
    if rank != 0:
        for entries in (graph.input, graph.output, graph.value_info, model.functions):
            del entries[:]
        for name, feed in rewriter.feeds.items():
            element = helper.np_dtype_to_tensor_dtype(feed.dtype)
            graph.input.append(helper.make_tensor_value_info(name, element, ["tokens", feed.shape[1]]))
        graph.output.append(helper.make_tensor_value_info(rewritten[-1].output[0], TensorProto.FLOAT, None))
    used = {name for node in nodes(graph) for name in node.input} | {each.name for each in graph.input}
    remove(graph.initializer, lambda tensor: tensor.name not in used)
    remove(graph.value_info, lambda info: info.name in rewriter.stored and info.name not in used)
    model.opset_import.append(helper.make_opsetid(_EXCHANGE.domain, _EXCHANGE.since_version))
    return RankGraph(model, rewriter.feeds, unsplit)


class Dealer:
    """Gives each rank a run of a layer's experts, and those left over to the ranks that hold least."""

    def __init__(self, ranks: int) -> None:
        self._held = [0] * ranks

    def deal(self, experts: int, bytes_each: int) -> list[range]:
        each, left = divmod(experts, len(self._held))
        # Rank 0 has the rest of the model, so it comes last among equals.
        lightest = sorted(range(len(self._held)), key=lambda rank: (self._held[rank], -rank))[:left]
        counts = [each + (rank in lightest) for rank in range(len(self._held))]
        self._held = [held + own * bytes_each for held, own in zip(self._held, counts, strict=True)]
        return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]


class _Rewriter:
    def __init__(self, graph: GraphProto, path: Path, rank: int, size: int, group: str) -> None:
        self._graph, self._path, self._rank = graph, path, rank
        self._attrs = {"world_size": size, "group": group}
        self._types, self._dealer = declared_types(graph), Dealer(size)
        self._names = (f"moespec.ranks.{number}" for number in count())
        # By the name of w1: a layer that runs twice is stored once, and so it is dealt once.
        self._shares: dict[str, dict[str, str]] = {}
        self._last_result: str | None = None
        self._after_last: set[str] = set()
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        self.feeds: dict[str, Array] = {}

    def nodes_for(self, node: NodeProto, is_layer: bool) -> Iterator[NodeProto]:
        if is_layer:
            yield from self._exchange(node)
        elif self._rank == 0:
            if self._after_last.intersection(node.input):
                self._after_last.update(node.output)
            yield node

    def _exchange(self, node: NodeProto) -> Iterator[NodeProto]:
        names = input_names(operator(node.op_type), len(node.input))
        given = {name: value for name, value in zip(names, node.input, strict=True) if value}
        attrs, tokens = node_attrs(node), {name: given.pop(name) for name in _OF_TOKENS}
        if attrs.pop("expert_start", 0) or not all(value in self.stored for value in given.values()):
            raise MoespecError(f"cannot split the node {node.name!r} of {self._path}: no export has its form")
        stacks = {name: self.stored[value] for name, value in given.items()}
        places, experts = stacks.pop("expert_map", None), stacks["w1"].dims[0]
        follows_last = self._rank == 0 and self._after_last.intersection(tokens.values())

        if self._rank != 0:
            tokens = self._no_tokens(stacks["w2"].dims[1], self._slots(node.name, tokens))
        elif places is not None:
            # The node has only one format's experts, so they are numbered anew. -1 finds the last entry.
            local = self._constant(np.append(numpy_helper.to_array(places), np.int32(-1)))
            yield (renumbered := self._node("Gather", local, tokens["ids"]))
            tokens["ids"] = renumbered.output[0]
        if self._last_result is not None and not follows_last:
            yield from (waiting := self._after(self._last_result, tokens["ids"]))
            tokens["ids"] = waiting[-1].output[0]

        if given["w1"] not in self._shares:
            self._shares[given["w1"]] = self._share(stacks, experts)
        inputs = tokens | self._shares[given["w1"]]
        self._last_result, self._after_last = node.output[0], {node.output[0]}
        yield make_node(
            _EXCHANGE.name,
            [inputs.get(name, "") for name in _EXCHANGE.inputs],
            node.output,
            attrs | self._attrs | {"num_experts": experts},
            node.name,
        )

    def _after(self, earlier: str, ids: str) -> list[NodeProto]:
        """The same ids, but not before `earlier`: every rank must make its exchanges in one order."""
        size = self._node("Size", earlier)
        zero = self._node("Min", size.output[0], self._constant(np.zeros((), np.int64)))
        narrow = self._node("Cast", zero.output[0], to=TensorProto.INT32)
        return [size, zero, narrow, self._node("Add", ids, narrow.output[0])]

    def _slots(self, node: str, tokens: dict[str, str]) -> int:
        for name in ("ids", "weights"):
            info = self._types.get(tokens[name])
            if info and info.shape and isinstance(slots := info.shape[-1], int):
                return slots
        raise MoespecError(f"{self._path} does not say how many experts a token has in the node {node!r}")

    def _no_tokens(self, width: int, slots: int) -> dict[str, str]:
        forms = ((width, np.float32), (slots, np.int32), (slots, np.float32))
        names = {name: f"{name}.{columns}" for name, (columns, _) in zip(_OF_TOKENS, forms, strict=True)}
        for name, (columns, dtype) in zip(names.values(), forms, strict=True):
            self.feeds[name] = np.zeros((0, columns), dtype)
        return names

    def _share(self, stacks: dict[str, TensorProto], experts: int) -> dict[str, str]:
        runs = self._dealer.deal(experts, sum(map(_bytes, stacks.values())) // experts)
        # A calibrated scale may be one for all experts.
        share = {
            name: self._cut(stack, runs[self._rank]) if stack.dims[0] == experts else stack.name
            for name, stack in stacks.items()
        }
        placement = np.repeat(np.arange(len(runs), dtype=np.int32), [len(run) for run in runs])
        return share | {"placement": self._constant(placement)}

    def _cut(self, stack: TensorProto, run: range) -> str:
        """Of a stack in the data file, onnxruntime then maps these experts' bytes alone."""
        if stack.data_location != TensorProto.EXTERNAL:
            return self._constant(numpy_helper.to_array(stack)[run.start : run.stop])
        part = self._graph.initializer.add(
            name=next(self._names), data_type=stack.data_type, dims=[len(run), *stack.dims[1:]]
        )
        if run:
            (_, offset, _), each = data_extent(self._path, stack), _bytes(stack) // stack.dims[0]
            part.data_location = TensorProto.EXTERNAL
            relocate(part, data_location(stack), offset + run.start * each, len(run) * each)
        return str(part.name)

    def _constant(self, array: Array) -> str:
        self._graph.initializer.append(numpy_helper.from_array(array, name := next(self._names)))
        return name

    def _node(self, op_type: str, *inputs: str, **attrs: Any) -> NodeProto:
        name = next(self._names)
        return helper.make_node(op_type, inputs, [name], name, **attrs)


def _bytes(tensor: TensorProto) -> int:
    return int(math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)

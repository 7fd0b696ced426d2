"""Spelling out the markers of a traced graph, and storing each matrix in the form its node wants."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache

import onnx_ir as ir

from moespec.spec.registry import operator
from . import fusions, markers, recurrence
from .builder import Builder, operands, replace
from .errors import ExportError
from .experts import ExpertLayer
from .kept import Kept
from .policy import Policy
from .router import ancestors, identify_router
from .storage import Lowered, Storage
from .stored_experts import ExpertStore
from .twin import Twin
from .weights import DataFile

_DOMAIN = operator("Experts").domain


class Lowering:
    def __init__(
        self,
        model: ir.Model,
        matrices: Mapping[ir.Value, str],
        twin: Twin,
        layers: Mapping[str, ExpertLayer],
        storage: Storage,
        data: DataFile,
    ) -> None:
        self._model, self._matrices, self._twin, self._layers = model, matrices, twin, layers
        self._storage, self._data = storage, data
        self._build = Builder(model.graph, prefix="moespec")
        self._result = Lowered()
        self._policy: Policy | None = None
        if wanted := storage.quantizer:
            self._policy = Policy(
                wanted, storage.int8_activations, list(layers), self._build, twin, data, self._result.stored
            )
        # A tied matrix, or a layer that runs twice, is stored once.
        self._plain = cache(self._store_plain)
        self._kept = Kept(self._build, twin, data, storage.int8_activations)
        store = ExpertStore(self._build, twin, data, storage, self._policy, self._kept, self._result)
        self._expert_groups = cache(lambda name: store.store(name, layers[name]))

    def run(self) -> Lowered:
        graph, build = self._model.graph, self._build
        calls = [node for node in graph if node.domain == markers.DOMAIN and node.op_type == "Experts"]
        if not calls:
            raise ExportError("no Mixture-of-Experts layer runs when this model reads text")
        routers = {ancestor for node in calls for ancestor in ancestors(operands(node)[1:])}
        routing = {node: self._routing(node) for node in calls}
        for node, (ids, weights) in routing.items():
            node.replace_input_with(1, ids)
            node.replace_input_with(2, weights)
        head = fusions.keep_last_logits(build)
        if self._policy:
            fusions.route_kept_positions_only(build, calls[-1])
        self._quantize_projections(excepted={head, *routers})

        rules: dict[str, Callable[[ir.Node], Sequence[ir.Value]]] = {
            "Experts": self._experts,
            "Linear": lambda node: self._linear(node, is_head=node is head, routes=node in routers),
            "RMSNorm": lambda node: fusions.rms_norm(build, node),
            "Rotary": lambda node: fusions.rotary(build, node),
            "Attention": lambda node: fusions.attention(build, node),
            "Recurrence": lambda node: recurrence.lower(build, *operands(node)),
        }
        for node in list(graph):
            if node.domain == markers.DOMAIN:
                replace(graph, node, rules[node.op_type](node))
            elif self._is_embedding(node):
                replace(graph, node, self._embedding(node))
        for value, name in self._matrices.items():
            if value.uses():
                value.replace_all_uses_with(self._plain(name, False))
            graph.inputs.remove(value)
        self._result.rounds_activations = any(
            node.op_type == "MatMulIntegerToFloat"
            or {"activation_bits", "accuracy_level"} & node.attributes.keys()
            for node in graph
        )
        return self._result

    def _routing(self, node: ir.Node) -> Sequence[ir.Value]:
        _, ids, weights = operands(node)
        build, experts = self._build, len(self._layers[node.attributes["layer"].as_string()].w1)
        router = identify_router(self._model, build, ids, weights, experts)
        if router is None:
            return build("Cast", ids, to=ir.DataType.INT32), weights
        self._result.routers += 1
        outputs = build.many("TopKRouter", router.inputs(build, experts), 2, domain=_DOMAIN, **router.attrs)
        for output, dtype in zip(outputs, (ir.DataType.INT32, ir.DataType.FLOAT), strict=True):
            output.dtype, output.shape = dtype, ir.Shape([None, router.attrs["k"]])
        return outputs

    def _experts(self, node: ir.Node) -> Sequence[ir.Value]:
        self._result.expert_layers += 1
        groups = self._expert_groups(node.attributes["layer"].as_string())
        results = [group(*operands(node)) for group in groups]
        return results if len(results) == 1 else [self._build("Sum", *results)]

    def _quantize_projections(self, excepted: Collection[ir.Node]) -> None:
        linears = {
            node: self._matrices[operands(node)[1]]
            for node in self._model.graph
            if node.op_type == "Linear" and node not in excepted and node.inputs[1] in self._matrices
        }
        for node, product in self._policy.projections(linears) if self._policy else ():
            replace(self._model.graph, node, self._with_bias(node, product))

    def _linear(self, node: ir.Node, is_head: bool, routes: bool) -> Sequence[ir.Value]:
        build, (x, weight, *_) = self._build, operands(node)
        name = self._matrices.get(weight)
        if name and is_head and self._policy and (product := self._policy.head(x, name)):
            return self._with_bias(node, product)
        # A router is small, and is to choose as it did.
        if name and self._storage.keep_codes and not routes and (kept := self._kept.linear(name)):
            return self._with_bias(node, kept(x))
        as_stored = name is None or self._is_looked_up(weight)
        columns = build("Transpose", weight) if as_stored else self._plain(name, True)
        return self._with_bias(node, build("MatMul", x, columns))

    def _with_bias(self, linear: ir.Node, product: ir.Value) -> Sequence[ir.Value]:
        bias = operands(linear)[2:]
        return [self._build("Add", product, *bias) if bias else product]

    def _is_embedding(self, node: ir.Node) -> bool:
        return (
            node.op_type == "Gather"
            and node.inputs[0] in self._matrices
            and not node.attributes.get_int("axis")
        )

    def _is_looked_up(self, matrix: ir.Value) -> bool:
        return any(node.op_type == "Gather" for node in matrix.consumers())

    def _embedding(self, node: ir.Node) -> Sequence[ir.Value]:
        table, ids = operands(node)
        quantised = self._policy and self._policy.embedding(self._matrices[table], ids)
        return [quantised or self._build("Gather", table, ids)]

    def _store_plain(self, name: str, transposed: bool) -> ir.Value:
        # It may be quantised for another use, and the self-check's model has one value for both.
        values = self._result.stored.get(name, self._twin.matrix(name))
        if self._storage.keep_codes and any(part.coding for part in values.parts):
            self._result.decoded.append(name)
        stored = self._data.add(f"{name}.T", values.mT) if transposed else self._data.add(name, values)
        return self._build.initializer(stored)

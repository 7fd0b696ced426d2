"""Spelling out the markers of a traced graph, and storing each matrix in the form its node wants."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache

import onnx_ir as ir

from moespec.spec.registry import operator
from . import fusions, markers, recurrence, residual
from .builder import Builder, operands, replace
from .dense import Dense
from .errors import ExportError
from .experts import ExpertLayer
from .kept import Kept
from .policy import Policy
from .router import identify_router
from .rows import Rows
from .storage import Lowered, Storage
from .stored_experts import ExpertStore
from .subgraphs import ancestors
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
        self._model, self._matrices, self._layers, self._storage = model, matrices, layers, storage
        self._build = Builder(model.graph, prefix="moespec")
        self._result = Lowered()
        wanted = storage.quantizer
        policy = Policy(wanted, list(layers), twin, data, self._result.stored) if wanted else None
        kept, self._rows = Kept(self._build, twin, data, storage.int8_activations), Rows(self._build)
        self._dense = Dense(self._build, self._rows, twin, data, storage, policy, kept, self._result)
        store = ExpertStore(self._build, twin, data, storage, policy, kept, self._result)
        # A layer that runs twice is stored once.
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
        fusions.keep_last_logits(build)
        if self._storage.quantizer:
            fusions.route_kept_positions_only(build, calls[-1])
        self._lower_dense(routers)

        rules: dict[str, Callable[[ir.Node], Sequence[ir.Value]]] = {
            "Experts": self._experts,
            "Linear": self._linear,
            "Rotary": lambda node: fusions.rotary(build, node),
            "Attention": lambda node: fusions.attention(build, node),
            "Recurrence": lambda node: recurrence.lower(build, *operands(node)),
        }
        self._apply(rules)
        # Both see through a norm while it is one node.
        residual.drop_factors(build)
        self._rows.stay_flat()
        self._apply({"RMSNorm": lambda node: fusions.rms_norm(build, node)})
        for value, name in self._matrices.items():
            if value.uses():
                value.replace_all_uses_with(self._dense.plain(name))
            graph.inputs.remove(value)
        self._result.rounds_activations = any("activation_bits" in node.attributes for node in graph)
        return self._result

    def _apply(self, rules: Mapping[str, Callable[[ir.Node], Sequence[ir.Value]]]) -> None:
        for node in list(self._model.graph):
            if node.domain == markers.DOMAIN and node.op_type in rules:
                replace(self._model.graph, node, rules[node.op_type](node))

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

    def _lower_dense(self, routers: Collection[ir.Node]) -> None:
        graph, names, linears = self._model.graph, self._matrices, {}
        for node in list(graph):
            if node.op_type == "Gather" and node.inputs[0] in names and not node.attributes.get_int("axis"):
                table, ids = operands(node)
                replace(graph, node, [self._dense.embedding(names[table], ids)])
            elif node.op_type == "Linear" and node.inputs[1] in names:
                _, weight, *bias = operands(node)
                if all(each.const_value is not None for each in bias):
                    linears[node] = names[weight]
        self._dense.lower(linears, routers)

    def _linear(self, node: ir.Node) -> Sequence[ir.Value]:
        """One whose weight or bias the model computes."""
        x, weight, *bias = operands(node)
        product = self._build("MatMul", x, self._build("Transpose", weight))
        return [self._build("Add", product, *bias) if bias else product]

"""Spelling out the markers of a traced graph, and storing each matrix in the form its node wants."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import onnx_ir as ir
import torch

from moespec.spec.registry import operator
from . import fusions, markers, recurrence, turned
from .builder import MICROSOFT, Builder, operands, replace
from .errors import ExportError
from .experts import ExpertLayer
from .quantize import Quantizer, fitting_block
from .router import ancestors, identify_router
from .twin import Rounding, Twin
from .weights import DataFile, reshaped

_DOMAIN = operator("Experts").domain
# Narrower products are gates and the like: there is little to save, and they are sensitive.
_FEWEST_QUANTISED_OUTPUTS = 32
# MatMulNBits quantises its activations in the weights' blocks, and one outlier coarsens a whole block.
_DENSE_BLOCK_SIZE = 32


@dataclass(frozen=True)
class Storage:
    """Experts are stored as `dtype`, or else every large matrix is quantised by `quantizer`."""

    dtype: torch.dtype
    quantizer: Quantizer | None


@dataclass
class Lowered:
    expert_layers: int = 0
    routers: int = 0
    roundings: dict[str, Rounding] = field(default_factory=dict)
    """What storing did to each matrix that it changed."""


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
        # A tied matrix, or a layer that runs twice, is stored once.
        self._plain = cache(self._store_plain)
        self._quantized = cache(self._store_quantized)
        self._turned = cache(self._store_turned)
        self._expert_weights = cache(self._store_experts)

    def run(self, progress: Callable[[int, int], None]) -> Lowered:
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
        self._quantize_projections(excepted={head, *routers})

        rules: dict[str, Callable[[ir.Node], Sequence[ir.Value]]] = {
            "Experts": self._experts,
            "Linear": lambda node: self._linear(node, is_head=node is head),
            "RMSNorm": lambda node: fusions.rms_norm(build, node),
            "Rotary": lambda node: fusions.rotary(build, node),
            "Attention": lambda node: fusions.attention(build, node),
            "Recurrence": lambda node: recurrence.lower(build, *operands(node)),
        }
        for node in list(graph):
            if node.domain == markers.DOMAIN:
                replace(graph, node, rules[node.op_type](node))
                if node in routing:
                    progress(self._result.expert_layers, len(calls))
            elif self._is_embedding(node):
                replace(graph, node, self._embedding(node))
        for value, name in self._matrices.items():
            if value.uses():
                value.replace_all_uses_with(self._plain(name, False))
            graph.inputs.remove(value)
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
        name = node.attributes["layer"].as_string()
        attrs = self._layers[name].attrs
        stored, quantizer = self._expert_weights(name)
        self._result.expert_layers += 1
        if quantizer is not None:
            attrs = attrs | {"bits": quantizer.bits, "block_size": quantizer.block_size, "activation_bits": 8}
        op_type = "Experts" if quantizer is None else "QuantizedExperts"
        inputs: list[ir.Value | None] = [*operands(node), *stored]
        if (gamma := self._layers[name].gamma) is not None:
            inputs += [None] * (list(operator(op_type).inputs).index("gamma") - len(inputs))
            inputs.append(self._build.constant(gamma.numpy()))
        return [self._build(op_type, *inputs, domain=_DOMAIN, **attrs)]

    def _store_experts(self, name: str) -> tuple[list[ir.Value], Quantizer | None]:
        layer, quantizer = self._layers[name], self._storage.quantizer
        if quantizer is not None:
            widths = layer.w2.shape[1:]
            if quantizer.bits == 4 and any(width % 2 for width in widths):
                raise ExportError(f"int4 needs even widths, and the experts of {name} are {tuple(widths)}")
            quantizer = Quantizer(quantizer.bits, fitting_block(quantizer.block_size, *widths))
        dtype = torch.float32 if quantizer else self._storage.dtype

        tensors: list[ir.ExternalTensor] = []
        for label, weight in zip(("w1", "w2", "b1", "b2"), (layer.w1, layer.w2, *layer.biases), strict=False):
            values, is_matrix = self._twin.values_of(weight), label.startswith("w")
            transposed = is_matrix and layer.transposed
            values = values.mT if transposed else values
            rounding: Rounding | None = None
            if quantizer and is_matrix:
                tensors += self._data.add_quantized(f"{name}.{label}", values, quantizer)
                rounding = _across_columns(quantizer.round) if transposed else quantizer.round
            else:
                tensors.append(self._data.add(f"{name}.{label}", values, dtype))
                if dtype not in (values.dtype, torch.float32):
                    rounding = lambda wide: wide.to(dtype).float()  # noqa: E731
            if rounding and (parameter := self._twin.name_of(weight)):
                self._result.roundings[parameter] = rounding
        return [self._build.initializer(tensor) for tensor in tensors], quantizer

    def _quantize_projections(self, excepted: Collection[ir.Node]) -> None:
        """Linear layers that read the same activations become one product."""
        groups: dict[tuple[ir.Value, Quantizer], dict[ir.Node, str]] = {}
        for node in self._model.graph:
            if node.op_type == "Linear" and node not in excepted:
                x, weight, *_ = operands(node)
                if (name := self._matrices.get(weight)) and (quantizer := self._quantizer_for(name)):
                    groups.setdefault((x, quantizer), {})[node] = name
        build = self._build
        for (_, quantizer), group in groups.items():
            # Lowering an earlier group may have replaced x.
            x, names = operands(next(iter(group)))[0], tuple(group.values())
            # Whole rows of bytes are fastest. They are finer than blocks of 4 bits, but not than blocks of 8.
            if quantizer.bits == 4:
                parts = [turned.product(build, x, *self._turned(names))]
            else:
                parts = [self._block_product(x, names, quantizer)]
            if len(names) > 1:
                widths = build.integers(*(len(self._twin.original(name)) for name in names))
                parts = build.many("Split", [*parts, widths], len(names), axis=-1)
            for node, part in zip(group, parts, strict=True):
                replace(self._model.graph, node, self._with_bias(node, part))

    def _block_product(self, x: ir.Value, names: tuple[str, ...], quantizer: Quantizer) -> ir.Value:
        codes, scales = self._quantized(names, quantizer)
        (rows, blocks), size = scales.shape.numpy(), quantizer.block_size
        blocked = reshaped(codes, f"{codes.name}.blocks", (rows, blocks, size * quantizer.bits // 8))
        inputs = [x, self._initializer(blocked), self._initializer(scales)]
        attrs = {"K": blocks * size, "N": rows, "bits": quantizer.bits, "block_size": size}
        # Level 4 lets onnxruntime quantise the activations, without which it has no fast path.
        return self._build("MatMulNBits", *inputs, domain=MICROSOFT, accuracy_level=4, **attrs)

    def _linear(self, node: ir.Node, is_head: bool) -> Sequence[ir.Value]:
        build, (x, weight, *_) = self._build, operands(node)
        name = self._matrices.get(weight)
        if name is not None and is_head and (quantizer := self._quantizer_for(name)):
            # The head mostly sees one token, and in blocks it can share its bytes with a tied embedding.
            product = self._block_product(x, (name,), quantizer)
        elif name is None or self._is_looked_up(weight):
            product = build("MatMul", x, build("Transpose", weight))
        else:
            product = build("MatMul", x, self._plain(name, True))
        return self._with_bias(node, product)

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
        name = self._matrices[table]
        quantizer = self._quantizer_for(name)
        if quantizer is None:
            return [self._build("Gather", table, ids)]
        codes, scales = map(self._initializer, self._quantized((name,), quantizer))
        attrs = {
            "bits": quantizer.bits,
            "block_size": quantizer.block_size,
            "gather_axis": 0,
            "quantize_axis": 1,
        }
        return self._build.many("GatherBlockQuantized", [codes, ids, scales], 1, domain=MICROSOFT, **attrs)

    def _quantizer_for(self, name: str) -> Quantizer | None:
        wanted, shape = self._storage.quantizer, self._twin.original(name).shape
        if wanted is None or len(shape) != 2 or shape[0] < _FEWEST_QUANTISED_OUTPUTS:
            return None
        return (
            None
            if shape[1] % math.lcm(_DENSE_BLOCK_SIZE, turned.GROUP)
            else Quantizer(wanted.bits, _DENSE_BLOCK_SIZE)
        )

    def _store_quantized(
        self, names: tuple[str, ...], quantizer: Quantizer
    ) -> tuple[ir.ExternalTensor, ir.ExternalTensor]:
        self._result.roundings.update(dict.fromkeys(names, quantizer.round))
        return self._data.add_quantized("+".join(names), self._stacked(names), quantizer)

    def _store_turned(self, names: tuple[str, ...]) -> list[ir.Value]:
        self._result.roundings.update(dict.fromkeys(names, turned.rounded))
        return list(map(self._initializer, self._data.add_turned("+".join(names), self._stacked(names))))

    def _stacked(self, names: tuple[str, ...]) -> torch.Tensor:
        """A lone matrix, which may be a large embedding, is not copied."""
        matrices = [self._twin.original(name) for name in names]
        return torch.cat(matrices) if len(matrices) > 1 else matrices[0]

    def _store_plain(self, name: str, transposed: bool) -> ir.Value:
        values = self._twin.original(name)
        if rounding := self._result.roundings.get(name):
            # It is quantised for another use, and the self-check's model has one value for both.
            values = rounding(values.float().cpu())
        return self._initializer(
            self._data.add(f"{name}.T", values.T) if transposed else self._data.add(name, values)
        )

    def _initializer(self, tensor: ir.ExternalTensor) -> ir.Value:
        return self._model.graph.initializers.get(str(tensor.name)) or self._build.initializer(tensor)


def _across_columns(rounding: Rounding) -> Rounding:
    return lambda values: rounding(values.mT).mT

"""The constant inputs of a layer's expert nodes: floats, a checkpoint's own codes, or new ones."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from moespec.spec.registry import operator
from .builder import Builder
from .experts import ExpertLayer
from .kept import Kept, Product
from .matrices import Coding, Matrix, Stacked
from .policy import Policy
from .recoding import common_coding
from .storage import Lowered, Storage
from .twin import Twin
from .weights import DataFile

_DOMAIN = operator("Dispatch").domain
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

_SWIGLU = {"gating": "concat", "activation": "silu"}
_LETTERS = {"codes": "w", "scales": "s", "zeros": "z", "tensor_scales": "t"}

Group = Callable[[ir.Value, ir.Value, ir.Value], ir.Value]
"""From x, ids and weights to the result of some experts. A layer has a group for each format."""


@dataclass(frozen=True)
class _Plan:
    """How an expert's codes are kept. With neither field, it is stored in floats."""

    together: Coding | None = None
    """The one format of all its matrices."""
    apart: tuple[Coding | None, ...] = ()
    """Else that of each, in a product of its own."""


class ExpertStore:
    def __init__(
        self,
        build: Builder,
        twin: Twin,
        data: DataFile,
        storage: Storage,
        policy: Policy | None,
        kept: Kept,
        log: Lowered,
    ) -> None:
        self._build, self._twin, self._data = build, twin, data
        self._storage, self._policy, self._kept, self._log = storage, policy, kept, log

    def store(self, name: str, layer: ExpertLayer) -> list[Group]:
        parameters = dict(zip(("w1", "w2", "b1", "b2"), (layer.w1, layer.w2, *layer.biases), strict=False))
        stacks = {label: self._twin.matrix_of(parameter) for label, parameter in parameters.items()}
        if layer.transposed:
            stacks |= {label: stacks[label].mT for label in ("w1", "w2")}
        if self._storage.keep_codes:
            return list(self._as_they_are(name, layer, stacks))

        tensors, form = self._policy.experts(name, layer) if self._policy else ({}, {})
        dtype = torch.float32 if form else self._storage.dtype
        for label in [label for label in stacks if label not in tensors]:
            tensors[label] = self._data.add(f"{name}.{label}", stacks[label], dtype)
            parameter = self._twin.name_of(parameters[label])
            if parameter and dtype not in (stacks[label].dtype, torch.float32):
                written = self._data.read_back(tensors[label])
                is_turned = layer.transposed and label.startswith("w")
                self._log.stored[parameter] = written.mT if is_turned else written
        inputs = {label: self._build.initializer(tensor) for label, tensor in tensors.items()}
        return [self._one_node(layer, inputs, form, dtype, range(len(layer.w1)))]

    def _as_they_are(self, name: str, layer: ExpertLayer, stacks: dict[str, Matrix]) -> Iterator[Group]:
        plans = [_plan(layer, w1, w2) for w1, w2 in zip(stacks["w1"], stacks["w2"], strict=True)]
        for plan in {repr(plan): plan for plan in plans}.values():
            experts = [expert for expert, each in enumerate(plans) if each == plan]
            prefix = name if len(experts) == len(plans) else f"{name}.from{experts[0]}"
            own = {label: [stack[expert] for expert in experts] for label, stack in stacks.items()}
            if plan.apart:
                yield self._step_by_step(prefix, layer, own, plan.apart, experts)
                continue
            inputs: dict[str, ir.Value] = {}
            if coding := plan.together:
                for label, gating in (("w1", layer.attrs["gating"]), ("w2", "none")):
                    parts = self._kept.store(
                        f"{prefix}.{label}", own.pop(label), gating, coding, label == "w1"
                    )
                    inputs |= {_LETTERS[part] + label[1]: value for part, value in parts.items()}
            dtypes = {matrix.dtype for matrices in own.values() for matrix in matrices}
            is_own = not coding and len(dtypes) == 1 and dtypes <= set(_FLOATS)
            dtype = dtypes.pop() if is_own else torch.float32
            inputs |= {label: self._floats(f"{prefix}.{label}", each, dtype) for label, each in own.items()}
            yield self._one_node(layer, inputs, dict(coding.attrs) if coding else {}, dtype, experts)

    def _floats(self, name: str, matrices: Sequence[Matrix], dtype: torch.dtype) -> ir.Value:
        if any(part.coding for matrix in matrices for part in matrix.parts):
            self._log.decoded.append(name)
        return self._build.initializer(self._data.add(name, Stacked(matrices), dtype))

    def _one_node(
        self,
        layer: ExpertLayer,
        inputs: dict[str, ir.Value],
        form: dict[str, Any],
        dtype: torch.dtype,
        experts: Sequence[int],
    ) -> Group:
        attrs, op_type = layer.attrs | form, "QuantizedExperts" if form else "Experts"
        if form:
            self._log.expert_formats.append(form)
        else:
            self._log.expert_dtypes.add(dtype)
        # No processor multiplies FP8 by integers.
        if form and self._storage.int8_activations and form.get("weight_type") != "e4m3":
            attrs["activation_bits"] = 8
        if layer.gamma is not None:
            inputs["gamma"] = self._build.constant(layer.gamma[list(experts)].numpy())
        if len(experts) < len(layer.w1):
            inputs["expert_map"], attrs["num_experts"] = self._places(experts, len(layer.w1)), len(layer.w1)
        return lambda x, ids, weights: self._build.ours(
            op_type, {"x": x, "ids": ids, "weights": weights, **inputs}, **attrs
        )

    def _step_by_step(
        self,
        name: str,
        layer: ExpertLayer,
        own: dict[str, list[Matrix]],
        codings: Sequence[Coding | None],
        experts: Sequence[int],
    ) -> Group:
        """Dispatch, a product for each matrix, and Combine."""
        op, by_part = self._build, [*zip(*(matrix.parts for matrix in own["w1"]), strict=True), own["w2"]]
        *firsts, second = (
            self._ragged(f"{name}.part{number}", matrices, coding)
            for number, (matrices, coding) in enumerate(zip(by_part, codings, strict=True))
        )

        def group(x: ir.Value, ids: ir.Value, weights: ir.Value) -> ir.Value:
            # An id of -1 finds the one place more.
            local = op("Gather", self._places(experts, len(layer.w1) + 1), ids)
            rows, index, counts = op.many("Dispatch", [x, local], 3, domain=_DOMAIN, num_experts=len(experts))
            both = op("Concat", *(first(rows, counts, None) for first in firsts), axis=1)
            gate, up = op.many("Split", [both], 2, axis=1, num_outputs=2)
            hidden = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
            return op.ours(
                "Combine", {"rows": second(hidden, counts, None), "weights": weights, "index": index}
            )

        return group

    def _ragged(self, name: str, matrices: Sequence[Matrix], coding: Coding | None) -> Product:
        if coding:
            self._log.expert_formats.append(dict(coding.attrs))
            return self._kept.ragged(name, matrices, coding)
        self._log.expert_dtypes.add(torch.float32)
        stack = self._floats(name, matrices, torch.float32)
        return lambda rows, counts, bias: self._build.ours(
            "RaggedMatMul", {"rows": rows, "weights": stack, "counts": counts, "bias": bias}, transB=1
        )

    def _places(self, experts: Sequence[int], count: int) -> ir.Value:
        places = np.full(count, -1, np.int32)
        places[list(experts)] = range(len(experts))
        return self._build.constant(places)


def _plan(layer: ExpertLayer, w1: Matrix, w2: Matrix) -> _Plan:
    together = common_coding([(w1, layer.attrs["gating"]), (w2, "none")])
    apart = tuple(common_coding([(matrix, "none")]) for matrix in (*w1.parts, w2))
    # Together, 4-bit codes beside 8-bit ones would take a byte each.
    is_small = together and len({coding.attrs["bits"] for coding in apart if coding}) == 1
    can_part = layer.attrs == _SWIGLU and not layer.biases and any(apart)
    return _Plan(apart=apart) if can_part and not is_small else _Plan(together)

"""The constant inputs of a layer's expert nodes: floats, a checkpoint's own codes, or new ones."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from .builder import Builder
from .experts import ExpertLayer
from .matrices import Coding, Matrix, Stacked
from .policy import Policy
from .recoding import common_coding, present, recoded
from .storage import Lowered, Storage
from .twin import Twin
from .weights import DataFile

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Group:
    """The experts of one node. A layer has several if its experts differ in their format."""

    inputs: dict[str, ir.Value]
    attrs: dict[str, Any]

    @property
    def op_type(self) -> str:
        return "QuantizedExperts" if "bits" in self.attrs else "Experts"


class ExpertStore:
    def __init__(
        self,
        build: Builder,
        twin: Twin,
        data: DataFile,
        storage: Storage,
        policy: Policy | None,
        log: Lowered,
    ) -> None:
        self._build, self._twin, self._data = build, twin, data
        self._storage, self._policy, self._log = storage, policy, log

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
                self._log.roundings[parameter] = written.mT if is_turned else written
        return [self._group(layer, tensors, form, dtype, range(len(layer.w1)))]

    def _as_they_are(self, name: str, layer: ExpertLayer, stacks: dict[str, Matrix]) -> Iterator[Group]:
        gatings = {"w1": layer.attrs["gating"], "w2": "none"}
        by_coding: dict[str, list[int]] = defaultdict(list)
        codings: dict[str, Coding | None] = {}
        for expert in range(len(layer.w1)):
            matrices = [(stacks[label][expert], gating) for label, gating in gatings.items()]
            coding = common_coding(matrices)
            if coding is None and any(part.coding for matrix, _ in matrices for part in matrix.parts):
                self._log.decoded.append(f"{name}.{expert}")
            codings[repr(coding)] = coding
            by_coding[repr(coding)].append(expert)

        for key, experts in by_coding.items():
            coding, prefix = codings[key], name if len(by_coding) == 1 else f"{name}.from{experts[0]}"
            own = {label: Stacked([stack[expert] for expert in experts]) for label, stack in stacks.items()}
            dtype = torch.promote_types(own["w1"].dtype, own["w2"].dtype)
            if dtype not in _FLOATS or any(stack.dtype != dtype for stack in own.values()):
                dtype = torch.float32
            tensors: dict[str, ir.ExternalTensor] = {}
            for label, stack in own.items():
                if coding and label in gatings:
                    tensors |= self._write_codes(f"{prefix}.{label}", label, stack, gatings[label], coding)
                else:
                    tensors[label] = self._data.add(f"{prefix}.{label}", stack, dtype)
            yield self._group(layer, tensors, dict(coding.attrs) if coding else {}, dtype, experts)

    def _write_codes(
        self, name: str, label: str, stack: Matrix, gating: str, coding: Coding
    ) -> dict[str, ir.ExternalTensor]:
        def pieces() -> Iterator[dict[str, torch.Tensor]]:
            for matrix in stack:
                parts = present(name, recoded(matrix, gating, coding), coding)
                if label == "w2" and "tensor_scales" in parts:
                    parts["tensor_scales"] = parts["tensor_scales"][0]
                yield parts

        letters = {"codes": "w", "scales": "s", "zeros": "z", "tensor_scales": "t"}
        written = self._data.add_stacks(name, len(stack), pieces())
        return {letters[part] + label[1]: tensor for part, tensor in written.items()}

    def _group(
        self,
        layer: ExpertLayer,
        tensors: dict[str, ir.ExternalTensor],
        form: dict[str, Any],
        dtype: torch.dtype,
        experts: Sequence[int],
    ) -> Group:
        inputs = {label: self._build.initializer(tensor) for label, tensor in tensors.items()}
        attrs = layer.attrs | form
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
            places = np.full(len(layer.w1), -1, np.int32)
            places[list(experts)] = range(len(experts))
            inputs["expert_map"], attrs["num_experts"] = self._build.constant(places), len(places)
        return Group(inputs, attrs)

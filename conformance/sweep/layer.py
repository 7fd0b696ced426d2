"""The MoE layer of a model, as one device holds it, and the calls that compute it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from moespec.conformance.cases.case import Signature
from moespec.conformance.cases.generator import Settings
from moespec.conformance.cases.quantized_data import calibrated_signature, layer_of
from moespec.conformance.machine import free_memory
from moespec.documents import as_json, check_format
from moespec.errors import ConstraintError, MoespecError
from moespec.spec.call import TensorInfo
from moespec.spec.constraints import validate, violations
from moespec.spec.registry import operator
from moespec.spec.tensors import Attrs, dtype_of

ROUTER = "TopKRouter"
# The largest released layers that the families describe have 32 GiB in 16 bits.
_MAX_WEIGHT_BYTES = 40 << 30
_SPLIT = "test one part of it, with --expert-shard or --tensor-parallel"


@dataclass(frozen=True, kw_only=True)
class Layer:
    """``schemas/formats/layer.json`` describes the fields."""

    name: str
    family: str
    dtype: str
    H: int
    I: int
    E: int
    k: int
    experts: Attrs
    scales: str
    zero_points: bool
    expert_biases: bool
    router: Attrs | None
    router_bias: bool
    logits: str
    untested_format: str
    expert_shard: list[int]
    tensor_parallel: int

    @staticmethod
    def from_json(document: Mapping[str, Any]) -> "Layer":
        """The document may be a stranger's, so everything is checked before any tensor is drawn."""
        check_format(document, "layer", "the model's layer")
        # To JSON Schema, 8.0 is an integer.
        sizes = {key: int(value) for key, value in document.items() if isinstance(value, float)}
        layer = Layer(**{**document, **sizes, "expert_shard": [*map(int, document["expert_shard"])]})
        layer._check()
        return layer

    def to_json(self) -> dict[str, Any]:
        return dict(as_json(asdict(self)))

    @property
    def op(self) -> str:
        """The operator of the experts."""
        return "QuantizedExperts" if "bits" in self.experts else "Experts"

    @property
    def ops(self) -> list[str]:
        return [self.op] if self.router is None else [ROUTER, self.op]

    @property
    def local(self) -> range:
        """The ids of the experts that the shard holds."""
        index, count = self.expert_shard
        return range((index - 1) * self.E // count, index * self.E // count)

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The rows and columns of an expert's first and second matrix."""
        inner = self.I // self.tensor_parallel
        return {
            "1": (inner if self.experts.get("gating") == "none" else 2 * inner, self.H),
            "2": (self.H, inner),
        }

    @property
    def settings(self) -> Settings:
        """Its format, as the suite's generators take it. Most kernels have one calibrated scale in all."""
        stored = {"scale_dtype": self.scales, "zeros": self.zero_points, "per_expert": False}
        return operator(self.op).with_defaults(self.experts) | stored

    @property
    def weights(self) -> Signature:
        """The inputs that every call of the experts shares."""
        inputs = calibrated_signature(self.settings, len(self.local), "a1", "a2")
        for number, matrix in self.matrices.items():
            shape = (len(self.local), *matrix)
            if self.op == "Experts":
                inputs["w" + number] = (self.dtype, shape)
            else:
                inputs |= layer_of(self.settings, number, shape).signature()
        for number, (rows, _) in self.matrices.items() if self.expert_biases else ():
            inputs["b" + number] = (self.dtype, (len(self.local), rows))
        return inputs

    @property
    def weight_bytes(self) -> int:
        return sum(math.prod(shape) * dtype_of(dtype).itemsize for dtype, shape in self.weights.values())

    def attrs(self, op: str) -> Attrs:
        if op == ROUTER:
            return {"k": self.k, **(self.router or {})}
        shard = {"expert_start": self.local.start, "num_experts": self.E} if len(self.local) < self.E else {}
        return {**self.experts, **shard}

    def signature(self, op: str, tokens: int) -> Signature:
        if op == ROUTER:
            bias: Signature = {"bias": ("float32", (self.E,))} if self.router_bias else {}
            return {"logits": (self.logits, (tokens, self.E)), **bias}
        slots = (tokens, self.k)
        routed: Signature = {"ids": ("int32", slots), "weights": ("float32", slots)}
        return {"x": (self.dtype, (tokens, self.H)), **routed, **self.weights}

    def require_memory(self, copies: int) -> None:
        needed, free = copies * self.weight_bytes, free_memory()
        if needed > free:
            raise MoespecError(
                f"the weights of {self.name} need {needed / 2**30:.1f} GiB of memory here, "
                f"and {free / 2**30:.1f} GiB are free; {_SPLIT}"
            )

    def _check(self) -> None:
        index, count = self.expert_shard
        if self.k > self.E:
            raise MoespecError(f"{self.name} chooses {self.k} experts a token, and has only {self.E}")
        if index > count or self.E % count:
            raise MoespecError(
                f"expert shard i/n needs i <= n, and n to divide the {self.E} experts; got {index}/{count}"
            )
        if self.I % self.tensor_parallel:
            raise MoespecError(f"the inner width {self.I} does not divide into {self.tensor_parallel} parts")
        for op in self.ops:
            try:
                # The attributes come first, since the signature is derived from them.
                _validate_attrs(op, self.attrs(op))
                inputs = {name: TensorInfo(*spec) for name, spec in self.signature(op, 1).items()}
                validate(op, inputs, self.attrs(op))
            except ConstraintError as error:
                raise MoespecError(f"the layer of {self.name} is no valid call: {error}") from None
        if self.weight_bytes > _MAX_WEIGHT_BYTES:
            raise MoespecError(
                f"the layer of {self.name} has {self.weight_bytes / 2**30:,.0f} GiB of weights, "
                f"and the limit is {_MAX_WEIGHT_BYTES >> 30}; {_SPLIT}"
            )


def _validate_attrs(op: str, attrs: Attrs) -> None:
    required = (name for name, tensor in operator(op).inputs.items() if not tensor.optional)
    own = {each.id for each in operator(op).constraints if each.check in ("names", "attribute")}
    for error in violations(op, dict.fromkeys(required, TensorInfo(None, None)), attrs):
        if error.constraint in own:
            raise error

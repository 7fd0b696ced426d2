"""Reading a `com.microsoft` MoE or QMoE node."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from moespec.errors import MoespecError
from moespec.spec.call import UNKNOWN, TensorInfo
from moespec.spec.onnx.files import data_extent
from moespec.spec.onnx.model import dtype_name, node_attrs
from moespec.spec.tensors import FLOAT_TYPES, Array

DOMAIN = "com.microsoft"

# The inputs in their order, under our operators' names where they have one.
_INPUTS = {
    "MoE": "x logits w1 b1 w2 b2 w3 b3",
    "QMoE": "x logits w1 s1 b1 w2 s2 b2 w3 s3 b3 z1 z2 z3 router_weights t1 t2",
}
_PER_CALL = ("x", "logits", "router_weights")
_STORED = (*FLOAT_TYPES, "uint8", "float8_e4m3fn", "float8_e8m0fnu")
# Verifying takes memory for every expert, slot and column of each token, however small the file is.
_MOST_EXPERTS, _MOST_SLOTS, _MOST_WIDTH = 16_384, 128, 65_536
# Every attribute that we know, with its default.
_DEFAULTS: dict[str, int | float | str] = {
    "k": 1,
    "normalize_routing_weights": 0,
    "use_sparse_mixer": 0,
    "activation_type": "relu",
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
    "swiglu_fusion": 0,
    "swiglu_limit": math.inf,
    "swiglu_limit_after_activation": 0,
    "quant_type": "int",
    "expert_weight_bits": 4,
    "fc1_expert_weight_bits": 0,
    "fc2_expert_weight_bits": 0,
    "fc3_expert_weight_bits": 0,
    "block_size": 0,
    "weights_prepacked": -1,
    "accuracy_level": 0,
}


class Unconvertible(Exception):
    """The node stays as it is. The message says why."""


def is_moe(node: NodeProto) -> bool:
    """Those that cannot be converted count too, so that they are named."""
    return node.domain == DOMAIN and node.op_type in (*_INPUTS, "ShardedMoE", "MoEPacked")


@dataclass(frozen=True)
class Contrib:
    node: NodeProto
    attrs: dict[str, Any]
    """With the defaults."""
    feeds: dict[str, str]
    """The graph's names for the inputs that change from call to call."""
    weights: dict[str, TensorProto]
    names: dict[str, str]
    """The graph's names for the weights."""
    x: TensorInfo
    model_path: Path

    @classmethod
    def read(
        cls,
        node: NodeProto,
        constants: Mapping[str, TensorProto],
        types: Mapping[str, TensorInfo],
        model_path: Path,
    ) -> "Contrib":
        if node.op_type not in _INPUTS:
            raise Unconvertible(f"{node.op_type} runs on GPUs only")
        formals = _INPUTS[node.op_type].split()
        given = {formal: name for formal, name in zip(formals, node.input, strict=False) if name}
        if any(node.input[len(formals) :]):
            raise Unconvertible("it has scales for its activations, or inputs that moespec does not know")
        if any(formal.endswith("3") for formal in given):
            raise Unconvertible("its up matrices are a tensor of their own, fc3, which only CUDA runs")
        if not {"x", "logits", "w1", "w2"} <= given.keys() or len(node.output) != 1:
            raise Unconvertible("it lacks an input or its output")
        attrs = node_attrs(node)
        for name, value in attrs.items():
            if type(value) is not type(_DEFAULTS.get(name, ...)):
                raise Unconvertible(f"moespec does not know its attribute {name}, or not with this type")
        feeds = {formal: given.pop(formal) for formal in _PER_CALL if formal in given}
        if not all(name in constants for name in given.values()):
            raise Unconvertible("its weights are fed or computed, and not stored in the model")
        weights = {formal: constants[name] for formal, name in given.items()}
        for name in given.values():
            _require_whole(name, constants[name], model_path)
        if attrs.get("k", 1) > _MOST_SLOTS:
            raise Unconvertible(f"a token has more than {_MOST_SLOTS} experts")
        for experts, *widths in (weights[formal].dims for formal in ("w1", "w2")):
            if experts > _MOST_EXPERTS or max(widths, default=0) > _MOST_WIDTH:
                raise Unconvertible(
                    f"it has more than {_MOST_EXPERTS:,} experts, or a matrix wider than {_MOST_WIDTH:,}"
                )
        return cls(node, _DEFAULTS | attrs, feeds, weights, given, types.get(feeds["x"], UNKNOWN), model_path)

    @property
    def is_quantized(self) -> bool:
        return self.node.op_type == "QMoE"

    @property
    def is_fp4(self) -> bool:
        """onnxruntime has other code for these, which routes differently."""
        return self.is_quantized and self.attrs["quant_type"] in ("fp4", "nvfp4")

    @property
    def dtype(self) -> str:
        """Of x. FP4 weights without biases do not tell it, and serve any."""
        typed = (self.info(name).dtype for name in ("w1", "b1", "b2", "s1") if name in self.weights)
        return next((each for each in (self.x.dtype, *typed) if each and each in FLOAT_TYPES), "float32")

    def info(self, formal: str) -> TensorInfo:
        return TensorInfo(dtype_name(self.weights[formal].data_type), self.shape(formal))

    def shape(self, formal: str) -> tuple[int, ...]:
        return tuple(self.weights[formal].dims)

    def values(self, formal: str) -> Array:
        tensor = self.weights[formal]
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        file, offset, _ = data_extent(self.model_path, tensor)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.memmap(file, dtype, "r", offset, self.shape(formal))


def _require_whole(name: str, tensor: TensorProto, model_path: Path) -> None:
    """Sizes are taken from the shapes, so a shape must not promise more than the file holds."""
    if (dtype := dtype_name(tensor.data_type)) not in _STORED or min(tensor.dims, default=0) < 1:
        raise Unconvertible(f"one of its weights is empty, or has the type {dtype}")
    count, width = math.prod(tensor.dims), helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    if tensor.data_location == TensorProto.EXTERNAL:
        held = data_extent(model_path, tensor)[2] // width
    else:
        held = len(tensor.raw_data) // width or len(tensor.float_data) or len(tensor.int32_data)
    if held < count:
        raise MoespecError(f"{model_path} is damaged: {name!r} holds {held:,} of its {count:,} elements")

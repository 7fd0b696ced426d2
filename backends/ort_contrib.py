"""`--backend ort-contrib`: onnxruntime's own `com.microsoft` MoE and QMoE kernels, on the CPU.

The adapter changes layouts and names, and never corrects a result. See `docs/backends.md`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from moespec import run
from moespec.conformance import Array, Attrs, Backend, Tensors, all_dtypes

_INPUTS = {
    "MoE": ("x", "logits", "w1", "b1", "w2", "b2"),
    "QMoE": (
        "x",
        "logits",
        "w1",
        "s1",
        "b1",
        "w2",
        "s2",
        "b2",
        "",
        "",
        "",
        "z1",
        "z2",
        "",
        "router_weights",
        "t1",
        "t2",
    ),
}
_PER_CALL = ("x", "logits", "router_weights")
_UNGATED = {"relu": "relu", "gelu_tanh": "gelu", "silu": "silu"}
_INT8_ACCURACY_LEVEL = 4

_ROUTER_LIMITS = (
    "score == 'softmax'",
    "not present(bias) and not present(given_ids)",
    "num_groups == 1",
    "scale == 1",
    "epsilon == 0",
    "E <= 1024",
)
_EXPERT_LIMITS = (
    "gating == 'none' or activation == 'silu'",
    "gating != 'none' or activation in ('relu', 'gelu_tanh', 'silu') and alpha == 1",
    "limit_after_activation == 0",
    "weight_on_input == 0",
    "gate_softcap == 0 and up_softcap == 0",
    "not present(gamma)",
)
_FORMAT_LIMITS = (
    "activation_scheme == 'none'",
    "weight_type != 'e4m3' and block_rows == 1",
    "weight_type != 'int' or dtype(x) != 'bfloat16'",
    "bits == 8 or all(z1 <= 15) and all(z2 <= 15)",
    "weight_type != 'e2m1' or gating != 'none' and H % 32 == I % 32 == 0",
    "not present(t1) or limit == 0 and up_offset == 0 and not present(b1)",
)


class OrtContribBackend(Backend):
    """Experts on MoE, QuantizedExperts on QMoE, and TopKRouter on the router inside QMoE."""

    name = "ort-contrib"
    opset = 2
    options = ["any_tie"]
    supports: Mapping[str, Sequence[str]] = {
        **all_dtypes(["TopKRouter", "QuantizedExperts"]),
        "Experts": ("float32", "float16"),
    }
    # The limits on size keep the constants inside one protobuf message.
    limits: Mapping[str, tuple[str, ...]] = {
        "TopKRouter": _ROUTER_LIMITS,
        "Experts": (*_EXPERT_LIMITS, "dtype(w1) == dtype(x)", "L * N * H <= 2**27"),
        "QuantizedExperts": (*_EXPERT_LIMITS, *_FORMAT_LIMITS, "L * N * H <= 2**29"),
    }
    router = "QMoE"

    def run(self, op: str, inputs: Tensors, attrs: Attrs) -> Tensors:
        if op == "TopKRouter":
            return _read_routing(self.router, inputs["logits"], attrs)
        return {"out": (_experts if op == "Experts" else _quantized_experts)(inputs, attrs)}

    def describe(self) -> Mapping[str, str]:
        return {"device": "cpu", "onnxruntime": onnxruntime.__version__}


class MoERouterBackend(OrtContribBackend):
    """TopKRouter on the router inside MoE, which is not the one inside QMoE."""

    name = "ort-contrib-moe-router"
    supports = all_dtypes(["TopKRouter"])
    limits = {"TopKRouter": _ROUTER_LIMITS}
    router = "MoE"


def _read_routing(node: str, logits: Array, attrs: Attrs) -> Tensors:
    """Neither kernel returns its routing, but if expert e always gives unit vector e, the output shows it."""
    tokens, experts = logits.shape
    feeds = {"x": np.zeros((tokens, experts), np.float32), "logits": logits.astype(np.float32)}
    feeds["b2"] = np.eye(experts, dtype=np.float32)
    options = {"k": attrs["k"], "normalize_routing_weights": attrs["normalize"], "activation_type": "relu"}
    for layer, shape in (("1", (experts, 1, experts)), ("2", (experts, experts, 1))):
        feeds[f"w{layer}"] = np.zeros(shape, np.float32 if node == "MoE" else np.uint8)
        if node == "QMoE":
            feeds[f"s{layer}"], options["expert_weight_bits"] = np.zeros(shape[:2], np.float32), 8
    dense = _run_node(node, feeds, options)
    ids = np.argsort(-dense, axis=1, kind="stable")[:, : attrs["k"]]
    weights = np.take_along_axis(dense, ids, axis=1)
    # A slot to which the kernel gave no weight leaves no trace of its expert.
    return {"ids": np.where(weights == 0, -1, ids).astype(np.int32), "weights": weights}


def _experts(inputs: Tensors, attrs: Attrs) -> Array:
    """MoE takes neither ids nor weights. Each slot goes in as a token with one expert, at weight 1."""
    x = inputs["x"]
    token, slot, expert = _local_slots(inputs, attrs)
    logits = np.zeros((len(token), len(inputs["w1"])), x.dtype)
    # The score must be 1 itself. Normalising another leaves it a last bit away.
    logits[np.arange(len(token)), expert] = 200
    feeds = {"x": x[token], "logits": logits} | _layers(inputs, attrs)
    results = _run_node("MoE", feeds, {"k": 1, "normalize_routing_weights": 1} | _activation(attrs))
    return _summed(x, token, results * inputs["weights"][token, slot, None])


def _quantized_experts(inputs: Tensors, attrs: Attrs) -> Array:
    """QMoE takes one weight for each token and expert. A token that repeats an expert goes in again."""
    x, experts = inputs["x"], len(inputs["w1"])
    token, slot, expert = _local_slots(inputs, attrs)
    pairs = token * experts + expert
    order = np.argsort(pairs, kind="stable")
    repeat = np.empty_like(order)
    repeat[order] = np.arange(len(order)) - np.searchsorted(pairs[order], pairs[order])
    visits, row = np.unique(repeat * len(x) + token, return_inverse=True)
    sources = visits % max(1, len(x))

    logits, weights = np.zeros((2, len(visits), experts), x.dtype)
    logits[row, expert], weights[row, expert] = 1, inputs["weights"][token, slot]
    feeds = {"x": x[sources], "logits": logits, "router_weights": weights} | _layers(inputs, attrs)
    options = {"k": min(inputs["ids"].shape[1], experts), "expert_weight_bits": attrs["bits"]}
    if attrs["block_size"]:
        options["block_size"] = attrs["block_size"]
    if attrs["weight_type"] == "int":
        feeds |= _integer_format(feeds, attrs)
    else:
        feeds |= _fp4_format(feeds)
        options |= {"quant_type": "nvfp4" if "t1" in inputs else "fp4", "weights_prepacked": 1}
    if attrs["activation_bits"]:
        options["accuracy_level"] = _INT8_ACCURACY_LEVEL
    return _summed(x, sources, _run_node("QMoE", feeds, options | _activation(attrs)))


def _integer_format(feeds: Tensors, attrs: Attrs) -> Tensors:
    """Scales have x's type or float32, zero points are packed like codes, and rows have no block axis."""
    stored: Tensors = {}
    for name in feeds.keys() & {"s1", "s2", "z1", "z2"}:
        array = feeds[name] if attrs["block_size"] else feeds[name][:, :, 0]
        if name.startswith("s"):
            array = array if array.dtype == feeds["x"].dtype else array.astype(np.float32)
        elif attrs["bits"] == 4:
            even = np.concatenate([array, np.zeros_like(array[..., : array.shape[-1] % 2])], axis=-1)
            array = even[..., 0::2] | even[..., 1::2] << 4
        stored[name] = array
    return stored


def _fp4_format(feeds: Tensors) -> Tensors:
    """QMoE has one tensor scale for gate and up. It gets gate's, and the rest of up's moves on to down's."""
    if "t1" not in feeds:
        ones = np.ones(len(feeds["w1"]), np.float32)
        return {"t1": ones, "t2": ones} | {s: feeds[s].view(ml_dtypes.float8_e8m0fnu) for s in ("s1", "s2")}
    gate, up = feeds["t1"].astype(np.float64).T
    return {"t1": gate.astype(np.float32), "t2": (feeds["t2"] * up / gate).astype(np.float32)}


def _local_slots(inputs: Tensors, attrs: Attrs) -> tuple[Array, Array, Array]:
    ids = inputs["ids"].astype(np.int64)
    local = (
        np.append(inputs["expert_map"], -1)[ids] if "expert_map" in inputs else ids - attrs["expert_start"]
    )
    token, slot = np.nonzero((local >= 0) & (local < len(inputs["w1"])))
    return token, slot, local[token, slot]


def _layers(inputs: Tensors, attrs: Attrs) -> Tensors:
    """The kernels take gate and up rows only in turns."""
    layers = {name: array for name, array in inputs.items() if name[-1] in "12"}
    if attrs["gating"] == "concat":
        in_turns = np.arange(inputs["w1"].shape[1]).reshape(2, -1).T.ravel()
        layers |= {name: layers[name][:, in_turns] for name in layers.keys() & {"w1", "s1", "z1", "b1"}}
    return layers


def _activation(attrs: Attrs) -> dict[str, Any]:
    if attrs["gating"] == "none":
        return {"activation_type": _UNGATED[attrs["activation"]]}
    options = {"activation_type": "swiglu", "swiglu_fusion": 1}
    options |= {"activation_alpha": attrs["alpha"], "activation_beta": attrs["up_offset"]}
    return options | ({"swiglu_limit": attrs["limit"]} if attrs["limit"] else {})


def _summed(x: Array, tokens: Array, rows: Array) -> Array:
    total = np.zeros(x.shape, np.float32)
    np.add.at(total, tokens, rows.astype(np.float32))
    return total.astype(x.dtype)


def _run_node(op: str, tensors: Tensors, attributes: Mapping[str, Any]) -> Array:
    """The experts' tensors are constants, as in a real model. The kernels then pack them for faster paths."""
    names = [name if name in tensors else "" for name in _INPUTS[op]]
    node = helper.make_node(op, names, ["out"], domain="com.microsoft", **attributes)
    feeds = {name: np.ascontiguousarray(tensors[name]) for name in _PER_CALL if name in tensors}
    constants = [numpy_helper.from_array(array, name) for name, array in tensors.items() if name not in feeds]
    *declared, out = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in (*feeds.items(), ("out", feeds["x"]))
    )
    model = helper.make_model(
        helper.make_graph([node], op, declared, [out], constants),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return run(session, feeds)["out"]

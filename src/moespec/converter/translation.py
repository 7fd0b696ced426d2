"""Our nodes for a MoE or QMoE node: what onnxruntime's CPU kernel computes, even against its attributes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from moespec.spec.call import TensorInfo
from moespec.spec.constraints import sizes, violations
from moespec.spec.onnx.bodies.builder import END, FLOAT, Builder, Value
from moespec.spec.onnx.model import make_node
from moespec.spec.opsets import lowest_opset
from moespec.spec.registry import operator
from .contrib import Contrib, Unconvertible
from .weights import translate_weights

_UNGATED = {"relu": "relu", "gelu": "gelu_tanh", "silu": "silu", "relu2": "relu2"}
_GATED = {"swiglu": "silu", "geglu": "gelu_tanh"}
_GATINGS = {1: "interleaved", 2: "concat"}
# QMoE skips a slot whose weight is no larger.
_LEAST_WEIGHT = 1e-8


@dataclass(frozen=True)
class Translation:
    nodes: list[NodeProto]
    views: list[TensorProto]
    opset: int
    """The lowest of ours that expresses the nodes."""
    experts: int
    hidden: int
    notes: list[str]
    """Where the old node did not do what its attributes say."""


def translate(old: Contrib, prefix: str, opset: int, *, exact: bool = False) -> Translation:
    """Every new name has `prefix`. With `exact`, activations are never rounded to int8."""
    g, attrs = Builder(prefix, opset), _activation(old)
    weights = translate_weights(g, old, attrs["gating"] != "none", prefix)
    attrs |= weights.attrs
    if exact:
        attrs.pop("activation_bits", None)
    op, k = "QuantizedExperts" if old.is_quantized else "Experts", old.attrs["k"]
    infos = weights.infos | {
        "x": TensorInfo(old.dtype, (None, None)),
        "ids": TensorInfo("int32", (None, None)),
        "weights": TensorInfo("float32", (None, None)),
    }
    for error in violations(op, infos, attrs):
        raise Unconvertible(f"it would break {error}")
    size = sizes(op, infos, attrs)
    if not 1 <= k <= size["L"]:
        raise Unconvertible(f"it chooses {k} of {size['L']} experts")

    normalize, notes = _routing(old, attrs)
    ids, shares = _route(g, old, size["L"], normalize, prefix)
    x, out = Value(g, old.feeds["x"]), Value(g, f"{prefix}out")
    inputs = weights.names | {
        "x": g.Reshape(x, [-1, size["H"]]).name,
        "ids": ids.name,
        "weights": shares.name,
    }
    ordered = [inputs.get(formal, "") for formal in operator(op).inputs]
    g.nodes.append(make_node(op, ordered, [out.name], attrs, old.node.name or out.name))
    g.Reshape(out, g.Shape(x), allowzero=1)
    g.nodes[-1].output[0] = old.node.output[0]
    return Translation(g.nodes, weights.views, lowest_opset(op, infos, attrs), size["L"], size["H"], notes)


def _activation(old: Contrib) -> dict[str, Any]:
    name, fusion = old.attrs["activation_type"], old.attrs["swiglu_fusion"]
    if name in _UNGATED:
        if fusion and old.is_quantized:
            raise Unconvertible(f"it has swiglu_fusion with {name}, for which QMoE reads past its matrices")
        return {"activation": _UNGATED[name], "gating": "none"}
    if name not in _GATED:
        raise Unconvertible(f"our operators lack its activation, {name}")
    if fusion not in _GATINGS:
        raise Unconvertible(f"it has {name} with swiglu_fusion={fusion}, so its up matrices are missing")
    attrs = {"activation": _GATED[name], "gating": _GATINGS[fusion]}
    if name == "swiglu":
        attrs |= {"alpha": old.attrs["activation_alpha"], "up_offset": old.attrs["activation_beta"]}
        if not (limit := old.attrs["swiglu_limit"]) > 0:
            raise Unconvertible(f"its swiglu_limit is {limit:g}, which clamps every value")
        if limit < math.inf:
            attrs |= {"limit": limit, "limit_after_activation": old.attrs["swiglu_limit_after_activation"]}
    return attrs


def _runs_on_cpu(old: Contrib, attrs: dict[str, Any]) -> bool:
    return (
        old.attrs["activation_type"] not in ("geglu", "relu2")
        and attrs["gating"] != "concat"
        and not old.attrs["swiglu_limit_after_activation"]
        and (old.dtype != "bfloat16" or old.is_fp4)
    )


def _routing(old: Contrib, attrs: dict[str, Any]) -> tuple[bool, list[str]]:
    """Whether the weights are normalised, and the notes. A node for GPUs alone follows its attributes."""
    stated, on_cpu = old.attrs["normalize_routing_weights"] == 1, _runs_on_cpu(old, attrs)
    normalize, notes = stated, []
    if on_cpu and old.is_fp4 and "router_weights" in old.feeds:
        normalize = False
    elif on_cpu and old.is_quantized and not old.is_fp4 and "router_weights" not in old.feeds:
        normalize = True
    if normalize != stated:
        does = "normalises" if normalize else "does not normalise"
        notes.append(f"QMoE {does} the routing weights despite normalize_routing_weights={stated:d}")
    if old.attrs["use_sparse_mixer"] == 1:
        if not on_cpu:
            raise Unconvertible("TopKRouter has no sparse mixer")
        notes.append(f"{old.node.op_type} ignores use_sparse_mixer=1 and routes by softmax")
    return normalize, notes


def _reverses_experts(old: Contrib) -> bool:
    """Our router gives a tie to the lower expert, and must see them in reverse to give it to the higher."""
    return not old.is_fp4


def _route(g: Builder, old: Contrib, experts: int, normalize: bool, prefix: str) -> tuple[Value, Value]:
    reverses = _reverses_experts(old)
    logits = Value(g, old.feeds["logits"])
    if reverses:
        logits = g.Slice(logits, [-1], [-END], [1], [-1])
    ids, shares = Value(g, f"{prefix}ids"), Value(g, f"{prefix}weights")
    attrs = {"k": old.attrs["k"], "normalize": int(normalize)}
    g.nodes.append(make_node("TopKRouter", [logits.name], [ids.name, shares.name], attrs, ids.name))
    if reverses:
        ids = g.Sub(np.int32(experts - 1), ids)
    if "router_weights" in old.feeds:
        shares = g.GatherElements(Value(g, old.feeds["router_weights"]).to(FLOAT), ids, axis=1)
        if normalize:
            total = g.ReduceSum(shares, [1])
            shares = g.Where(g.Equal(total, 0.0), 0.0, shares / total)
        if not old.is_fp4:
            shares = g.Where(g.Greater(shares, _LEAST_WEIGHT), shares, 0.0)
    return ids, shares

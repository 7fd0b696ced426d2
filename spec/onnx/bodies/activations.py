"""Activations on float32, spelled with operators older than Gelu and Swish."""

import math

from moespec.spec.tensors import Attrs
from .builder import END, Builder, Value


def activate(g: Builder, z: Value, name: str, alpha: float = 1.0) -> Value:
    match name:
        case "silu":
            return z * g.Sigmoid(z if alpha == 1 else z * alpha)
        case "gelu":
            return z * 0.5 * (g.Erf(z * math.sqrt(0.5)) + 1.0)
        case "gelu_tanh":
            return z * 0.5 * (g.Tanh((z + z * z * z * 0.044715) * math.sqrt(2 / math.pi)) + 1.0)
        case "relu":
            return g.Relu(z) + z.taint()
        case "relu2":
            positive = g.Relu(z)
            return positive * positive + z.taint()
    raise NotImplementedError(f"no body for the activation {name}")


def gate_and_up(g: Builder, z: Value, gating: str) -> tuple[Value, Value]:
    if gating == "interleaved":
        return g.Slice(z, [0], [END], [1], [2]), g.Slice(z, [1], [END], [1], [2])
    half = z.size(1) / 2
    return g.Slice(z, [0], half, [1]), g.Slice(z, half, [END], [1])


def hidden(g: Builder, attrs: Attrs, z: Value) -> Value:
    """The step of Experts between its two products."""
    name, alpha, limit = attrs["activation"], float(attrs["alpha"]), float(attrs["limit"])
    if attrs["gating"] == "none":
        return activate(g, z, name, alpha)
    gate, up = gate_and_up(g, z, attrs["gating"])
    if attrs["gate_softcap"]:
        factor = _soft_cap(g, gate, attrs["gate_softcap"]) * g.Sigmoid(gate * alpha)
    elif not limit:
        factor = activate(g, gate, name, alpha)
    elif attrs["limit_after_activation"]:
        factor = g.Min(activate(g, gate, name, alpha), limit) + gate.taint()
    else:
        factor = activate(g, g.Min(gate, limit) + gate.taint(), name, alpha)
    if attrs["up_softcap"]:
        up = _soft_cap(g, up, attrs["up_softcap"])
    elif limit:
        up = g.Clip(up, -limit, limit) + up.taint()
    return factor * (up + float(attrs["up_offset"]) if attrs["up_offset"] else up)


def _soft_cap(g: Builder, values: Value, cap: float) -> Value:
    return g.Tanh(values / cap) * cap + values.taint()

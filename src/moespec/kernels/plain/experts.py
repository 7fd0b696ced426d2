"""The operators that multiply by experts' weights, in plain torch, one expert at a time.

Everything is computed in float32 and rounded once. That is slow but right on any device, whereas
a library's 16-bit product may add its partial sums in 16 bits.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from moespec.kernels.tensors import TorchTensors
from moespec.spec.tensors import Attrs
from .routing import best

# (layer 1 or 2, local expert) -> that matrix in float32.
_Matrices: TypeAlias = Callable[[int, int], Tensor]


def ragged_mat_mul(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    rows = tensors["rows"]
    weights = tensors["weights"].mT if attrs["transB"] else tensors["weights"]
    out = rows.new_zeros(len(rows), weights.shape[2])
    start = 0
    for expert, count in enumerate(tensors["counts"].tolist()):
        if count:
            product = rows[start : start + count].float() @ weights[expert].float()
            out[start : start + count] = _add_bias(product, tensors.get("bias"), expert)
            start += count
    return {"out": out}


def experts(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    return _experts(tensors, attrs, lambda layer, expert: tensors[f"w{layer}"][expert].float())


def quantized_experts(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    def dequantize(layer: int, expert: int) -> Tensor:
        codes, scales = tensors[f"w{layer}"][expert], tensors[f"s{layer}"][expert]
        if attrs["bits"] == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
        blocks = torch.unflatten(codes.float() - 2 ** (attrs["bits"] - 1), 1, (scales.shape[1], -1))
        return (blocks * scales[:, :, None]).flatten(1)

    return _experts(tensors, attrs, dequantize)


def _experts(tensors: TorchTensors, attrs: Attrs, matrix: _Matrices) -> TorchTensors:
    x = tensors["x"]
    terms = x.new_zeros(*tensors["ids"].shape, x.shape[1], dtype=torch.float32)
    for expert, chose in _by_expert(tensors["ids"] - attrs["expert_start"], len(tensors["w1"])):
        token, slot = chose.nonzero(as_tuple=True)
        rows, weight = x[token].float(), tensors["weights"][token, slot, None]
        if attrs["weight_on_input"]:
            rows = rows * weight
        h = _gate(_add_bias(rows @ matrix(1, expert).T, tensors.get("b1"), expert), attrs)
        y = _add_bias(h @ matrix(2, expert).T, tensors.get("b2"), expert)
        terms[token, slot] = y if attrs["weight_on_input"] else y * weight
    return {"out": terms.sum(dim=1).to(x.dtype)}


def _by_expert(ids: Tensor, held: int) -> Iterator[tuple[int, Tensor]]:
    """Each expert in [0, held) that some slot names, with the mask of those slots."""
    for expert in torch.unique(ids).tolist():
        if 0 <= expert < held:
            yield expert, ids == expert


def _add_bias(values: Tensor, bias: Tensor | None, expert: int) -> Tensor:
    return values if bias is None else values + bias[expert].float()


def _gate(z: Tensor, attrs: Attrs) -> Tensor:
    def activate(values: Tensor) -> Tensor:
        return _activate(values, attrs["activation"], attrs["alpha"])

    if attrs["gating"] == "none":
        return activate(z)
    gate, up = z.chunk(2, dim=1) if attrs["gating"] == "concat" else (z[:, 0::2], z[:, 1::2])
    limit = attrs["limit"] or torch.inf
    gate = (
        activate(gate).clamp(max=limit)
        if attrs["limit_after_activation"]
        else activate(gate.clamp(max=limit))
    )
    return gate * (up.clamp(-limit, limit) + float(attrs["up_offset"]))


def _activate(z: Tensor, activation: str, alpha: float = 1.0) -> Tensor:
    match activation:
        case "silu":
            return z * torch.sigmoid(alpha * z)
        case "gelu":
            return functional.gelu(z)
        case "gelu_tanh":
            return functional.gelu(z, approximate="tanh")
        case "relu":
            return z.relu()
        case "relu2":
            return z.relu().square()
    raise ValueError(f"unknown activation {activation!r}")


def expert_choice_moe(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    x = tensors["x"].float()
    capacity = x.shape[1] // 16 if attrs["capacity"] == -1 else attrs["capacity"]
    probabilities = tensors["gate"].float().softmax(dim=2)
    sequence = torch.arange(len(x), device=x.device)[:, None]
    out = x.clone()
    for expert, probability in enumerate(probabilities.unbind(2)):
        chosen = sequence, best(probability, capacity)
        z = _add_bias(x[chosen] @ tensors["bmm0"][expert].float(), tensors["bias0"], expert)
        h = _activate(z, attrs["act_type"])
        y = _add_bias(h @ tensors["bmm1"][expert].float(), tensors["bias1"], expert)
        out[chosen] += probability[chosen][:, :, None] * y
    return {"out": out.to(tensors["x"].dtype)}


def quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 codes, and a scale a row. A zero row gets zero for both."""
    scales = rows.float().abs().amax(dim=1, keepdim=True) / 127
    codes = torch.where(scales > 0, rows.float() / scales, 0).round().clamp(-127, 127)
    return codes.to(torch.int8), scales[:, 0]


def int8_ffn(codes: Tensor, scales: Tensor, ids: Tensor, tensors: TorchTensors, attrs: Attrs) -> Tensor:
    """DispatchFFNCombine's two layers, on the rows that one rank received."""

    def layer(number: int, expert: int, codes: Tensor, scales: Tensor) -> Tensor:
        weight = tensors[f"weight{number}"][expert].float()
        product = codes.float() @ (weight.T if attrs["transB"] else weight)
        return product * tensors[f"scale{number}"][expert] * scales[:, None]

    limit = attrs["swiglu_limit"] if attrs["swiglu_limit"] > 0 else torch.inf
    y = torch.empty_like(codes, dtype=tensors["x"].dtype)
    for expert, rows in _by_expert(ids, len(tensors["weight1"])):
        gate, up = layer(1, expert, codes[rows], scales[rows]).chunk(2, dim=1)
        h = functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        y[rows] = layer(2, expert, *quantize_rows(h)).to(y.dtype)
    return y


def bmm(x: Tensor, weight: Tensor) -> Tensor:
    return x.float() @ weight.float()

"""The operators that multiply by experts' weights, in plain torch, one expert at a time.

Everything is computed in float32 and rounded once. That is slow but right on any device, whereas
a library's 16-bit product may add its partial sums in 16 bits.
"""

from collections.abc import Iterator
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from moespec.kernels.formats import SCHEMES
from moespec.kernels.tensors import TorchTensors, torch_dtype
from moespec.spec.tensors import Attrs
from .codes import coarsen, decode_matrix, decode_rows, nan_unless_finite
from .routing import best

_Run: TypeAlias = slice | tuple[int, slice]


def ragged_mat_mul(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    rows = tensors["rows"]
    weights = tensors["weights"].mT if attrs["transB"] else tensors["weights"]
    out = rows.new_zeros(*rows.shape[:-1], weights.shape[2])
    for expert, own in _runs(tensors["counts"], attrs["padded"]):
        out[own] = _add_bias(rows[own].float() @ weights[expert].float(), tensors.get("bias"), expert)
    return {"out": out}


def quantized_ragged_mat_mul(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    rows, scheme = tensors["rows"], SCHEMES.get(attrs["activation_scheme"])
    are_codes = rows.dtype == torch.uint8
    dtype = torch_dtype(attrs["out_type"]) if are_codes else rows.dtype
    out = rows.new_zeros(*rows.shape[:-1], tensors["weights"].shape[1], dtype=dtype)
    for expert, own in _runs(tensors["counts"], attrs["padded"]):
        calibrated = _experts_scale(tensors.get("input_scale"), expert)
        if scheme and are_codes:
            values = decode_rows(rows[own], _part(tensors.get("row_scales"), own), scheme, calibrated)
        else:
            values = coarsen(rows[own].float(), scheme, calibrated) if scheme else rows[own].float()
        zeros = _part(tensors.get("zeros"), expert)
        matrix = decode_matrix(tensors["weights"][expert], tensors["scales"][expert], zeros, attrs)
        matrix *= _experts_scale(tensors.get("tensor_scale"), expert)
        out[own] = _add_bias(values @ matrix.T, tensors.get("bias"), expert)
    return {"out": out}


def _runs(counts: Tensor, padded: int) -> Iterator[tuple[int, _Run]]:
    """Each expert that has rows, and the index that selects them."""
    start = 0
    for expert, count in enumerate(counts.tolist()):
        if count:
            yield expert, (expert, slice(count)) if padded else slice(start, start + count)
            start += count


def _part(tensor: Tensor | None, index: int | _Run) -> Tensor | None:
    return None if tensor is None else tensor[index]


def _experts_scale(scales: Tensor | None, expert: int) -> Tensor | float:
    """The expert's own or the one that all share, and 1 if there is none."""
    return 1.0 if scales is None else scales[expert % len(scales)]


def experts(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    return {"out": layer(tensors, attrs, tensors["x"].dtype)}


def quantized_experts(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    return experts(tensors, attrs)


def _product(tensors: TorchTensors, attrs: Attrs, number: int, expert: int, rows: Tensor) -> Tensor:
    """float32 rows times the first or second matrix of a local expert."""
    stored = tensors[f"w{number}"][expert]
    if f"s{number}" not in tensors:
        return rows @ stored.float().T
    scales = tensors[f"s{number}"][expert]
    zeros, tensor_scales = (_part(tensors.get(f"{name}{number}"), expert) for name in "zt")
    if scheme := SCHEMES.get(attrs["activation_scheme"]):
        rows = coarsen(rows, scheme, _experts_scale(tensors.get(f"a{number}"), expert))
    gating = attrs["gating"] if number == 1 else "none"
    out = rows.new_empty(len(rows), len(stored))
    # Gate and up are two matrices, each with its own blocks and tensor scale.
    for place, (own, blocks) in enumerate(
        zip(_joined(len(stored), gating), _joined(len(scales), gating), strict=True)
    ):
        matrix = decode_matrix(stored[own], scales[blocks], _part(zeros, blocks), attrs)
        if tensor_scales is not None:
            matrix *= tensor_scales.flatten()[place]
        out[:, own] = rows @ matrix.T
    return out


def _joined(size: int, gating: str) -> list[slice]:
    """Where gate and up, or the only matrix, lie along an axis."""
    return {
        "none": [slice(None)],
        "concat": [slice(size // 2), slice(size // 2, None)],
        "interleaved": [slice(0, None, 2), slice(1, None, 2)],
    }[gating]


def layer(tensors: TorchTensors, attrs: Attrs, out_type: torch.dtype) -> Tensor:
    """Experts or QuantizedExperts."""
    x, ids = tensors["x"], tensors["ids"]
    if "expert_map" in tensors:
        ids = torch.where(ids < 0, -1, tensors["expert_map"][ids.long()])
    terms = x.new_zeros(*ids.shape, x.shape[1], dtype=torch.float32)
    for expert, chose in _by_expert(ids - attrs["expert_start"], len(tensors["w1"])):
        token, slot = chose.nonzero(as_tuple=True)
        rows, weight = x[token].float(), tensors["weights"][token, slot, None]
        if attrs["weight_on_input"]:
            rows = rows * weight
        h = _gate(_add_bias(_product(tensors, attrs, 1, expert, rows), tensors.get("b1"), expert), attrs)
        y = _add_bias(_product(tensors, attrs, 2, expert, h), tensors.get("b2"), expert)
        if "gamma" in tensors:
            mean_square = nan_unless_finite(y.square().mean(dim=1, keepdim=True))
            y = y / (mean_square + attrs["norm_epsilon"]).sqrt() * tensors["gamma"][expert]
        terms[token, slot] = y if attrs["weight_on_input"] else y * weight
    return terms.sum(dim=1).to(out_type)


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

    def cap(values: Tensor, height: float) -> Tensor:
        return height * torch.tanh(values / height) if height else values

    z = nan_unless_finite(z)
    if attrs["gating"] == "none":
        return activate(z)
    gate, up = (z[:, own] for own in _joined(z.shape[1], attrs["gating"]))
    limit = attrs["limit"] or torch.inf
    if attrs["gate_softcap"]:
        gate = cap(gate, attrs["gate_softcap"]) * torch.sigmoid(attrs["alpha"] * gate)
    elif attrs["limit_after_activation"]:
        gate = activate(gate).clamp(max=limit)
    else:
        gate = activate(gate.clamp(max=limit))
    return gate * (cap(up, attrs["up_softcap"]).clamp(-limit, limit) + float(attrs["up_offset"]))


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

    def multiply(number: int, expert: int, codes: Tensor, scales: Tensor) -> Tensor:
        weight = tensors[f"weight{number}"][expert].float()
        product = codes.float() @ (weight.T if attrs["transB"] else weight)
        return product * tensors[f"scale{number}"][expert] * scales[:, None]

    limit = attrs["swiglu_limit"] if attrs["swiglu_limit"] > 0 else torch.inf
    y = torch.empty_like(codes, dtype=tensors["x"].dtype)
    for expert, rows in _by_expert(ids, len(tensors["weight1"])):
        gate, up = multiply(1, expert, codes[rows], scales[rows]).chunk(2, dim=1)
        h = functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        y[rows] = multiply(2, expert, *quantize_rows(h)).to(y.dtype)
    return y


def bmm(x: Tensor, weight: Tensor) -> Tensor:
    return x.float() @ weight.float()

"""The operators that multiply by experts' weights on one rank."""

import torch

from moespec.kernels.formats import SCHEMES, Scheme, weight_element
from moespec.kernels.tensors import TorchTensors, torch_dtype
from moespec.kernels.triton import expert_choice, tiles
from moespec.kernels.triton.groups import Groups, counted_groups, equal_groups, group_slots, map_ids
from moespec.kernels.triton.matmul import Activation, Weights, grouped_matmul
from moespec.kernels.triton.norm import normalize
from moespec.kernels.triton.operands import Rows, decode, quantize
from moespec.kernels.triton.rows import combine_rows, combine_slots, scatter_rows
from moespec.spec.tensors import Attrs


def ragged_mat_mul(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    rows, matrices = tensors["rows"], tensors["weights"]
    groups = counted_groups(tensors["counts"], rows.shape[-2], attrs["padded"])
    weights = Weights(matrices if attrs["transB"] else matrices.mT, tensors.get("bias"))
    out = grouped_matmul(Rows(rows.flatten(0, -2)), groups, weights)
    return {"out": out.view(*rows.shape[:-1], out.shape[1])}


def quantized_ragged_mat_mul(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    given, scheme = tensors["rows"], SCHEMES.get(attrs["activation_scheme"])
    groups = counted_groups(tensors["counts"], given.shape[-2], attrs["padded"])
    weights = _weights(tensors, attrs, "weights", "bias", "scales", "zeros", "tensor_scale")
    values, scales, calibrated = given.flatten(0, -2), tensors.get("row_scales"), tensors.get("input_scale")
    dtype = torch_dtype(attrs["out_type"]) if given.dtype == torch.uint8 else given.dtype
    if scheme is None:
        rows = Rows(values)
    elif given.dtype != torch.uint8:
        rows = quantize(values, scheme, calibrated, groups, to_fp8=_on_fp8_cores(scheme, weights))
    elif _on_fp8_cores(scheme, weights):
        rows = Rows(values.view(torch.float8_e4m3fn), scales, scheme.block, calibrated)
    else:
        rows = decode(values, scales, scheme, calibrated, groups, dtype)
    out = grouped_matmul(rows, groups, weights, dtype=dtype)
    return {"out": out.view(*given.shape[:-1], out.shape[1])}


def _weights(tensors: TorchTensors, attrs: Attrs, matrices: str, *others: str) -> Weights:
    """From the names of its tensors."""
    bias, scales, zeros, tensor_scales = map(tensors.get, others)
    if scales is None:
        return Weights(tensors[matrices], bias)
    form = weight_element(attrs), attrs["block_rows"], attrs["block_size"]
    return Weights(tensors[matrices], bias, scales, zeros, tensor_scales, *form)


def _on_fp8_cores(scheme: Scheme, weights: Weights) -> bool:
    return scheme.element == weights.element == "e4m3" and tiles.is_hopper(weights.matrices.device)


def experts(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    return {"out": layer(tensors, attrs, tensors["x"].dtype)}


def layer(tensors: TorchTensors, attrs: Attrs, out_type: torch.dtype) -> torch.Tensor:
    """A sort unless the slots are few, two products and a sum. A map, a scheme and a norm add their steps."""
    x, ids, weights = tensors["x"], tensors["ids"], tensors["weights"]
    up, down = (_weights(tensors, attrs, *(name + number for name in "wbszt")) for number in "12")
    held = range(attrs["expert_start"], attrs["expert_start"] + len(up.matrices))
    known = attrs["num_experts"] or held.stop
    if "expert_map" in tensors:
        ids, known = map_ids(ids, tensors["expert_map"], len(held)), len(held)
    groups = group_slots(ids, len(held), held.start, attrs["num_experts"])
    scheme, on_input = SCHEMES.get(attrs.get("activation_scheme", "none")), bool(attrs["weight_on_input"])
    dtype = x.dtype if up.element else up.matrices.dtype

    rows, slots_per_row = Rows(x.to(dtype)), ids.shape[1]
    if scheme:
        rows, slots_per_row = _quantize_tokens(tensors, scheme, groups, _on_fp8_cores(scheme, up), on_input)
    h = grouped_matmul(
        rows,
        groups,
        up,
        Activation(*(attrs[name] for name in Activation._fields)),
        slots_per_row=slots_per_row,
        slot_scales=weights,
        scaled=on_input and not scheme,
        dtype=dtype,
    )
    rows = (
        quantize(h, scheme, tensors.get("a2"), groups, to_fp8=_on_fp8_cores(scheme, down))
        if scheme
        else Rows(h)
    )
    y = grouped_matmul(rows, groups, down, dtype=dtype)
    if "gamma" in tensors:
        y = normalize(y, groups, tensors["gamma"], attrs["norm_epsilon"])
    return combine_slots(y, weights, ids, held, known, out_type, weighted=not on_input)


def _quantize_tokens(
    tensors: TorchTensors, scheme: Scheme, groups: Groups, to_fp8: bool, weighted: bool
) -> tuple[Rows, int]:
    """The first product's rows, and how many slots share one: all of a token's, unless their codes differ."""
    x, k, calibrated = tensors["x"], tensors["ids"].shape[1], tensors.get("a1")
    if weighted or (calibrated is not None and len(calibrated) > 1):
        weights = tensors["weights"] if weighted else None
        return quantize(x, scheme, calibrated, groups, to_fp8=to_fp8, slots_per_row=k, weights=weights), 1
    return quantize(x, scheme, calibrated, Groups(len(x), 1, len(x)), to_fp8=to_fp8), k


def quantized_experts(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    return experts(tensors, attrs)


def expert_choice_moe(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    batch, length, experts = tensors["gate"].shape
    x = tensors["x"].flatten(0, 1)
    taken = length // 16 if attrs["capacity"] == -1 else min(attrs["capacity"], length)
    probabilities, index = expert_choice.choose_tokens(tensors["gate"], taken)
    groups = equal_groups(experts, batch * taken, x.device)
    rows = scatter_rows(x, index, x.new_empty(groups.slots, x.shape[1]))
    activation = Activation(attrs["act_type"], "none")
    h = grouped_matmul(Rows(rows), groups, Weights(tensors["bmm0"].mT, tensors["bias0"]), activation)
    y = grouped_matmul(Rows(h), groups, Weights(tensors["bmm1"].mT, tensors["bias1"]))
    return {"out": combine_rows(y, probabilities, index, residual=x).view_as(tensors["x"])}

"""The single-device operators as calls of torch_npu. Index and layout changes stay on the device too."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from moespec.conformance import Attrs
from moespec.kernels.tensors import TorchTensors

# torch_npu's codes.
_COUNTS = 1
_ROW_OF_EACH_SLOT = 0
_UNQUANTISED, _INT8_BY_ROW = -1, 1
_ONE_OUTPUT, _GROUP_BY_ROWS = 2, 0
_PADDED_TOKEN_MAJOR = 3


def top_k_router(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    # The kernels give weights, and take the bias, in the logits' type. Ours are float32.
    logits, bias, sigmoid = tensors["logits"].float(), tensors.get("bias"), attrs["score"] == "sigmoid"
    if not sigmoid and bias is None and attrs["num_groups"] == 1:
        weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, None, attrs["k"])
        weights = weights * attrs["scale"]
    else:
        weights, ids, scores = torch_npu.npu_moe_gating_top_k(
            logits,
            attrs["k"],
            bias=bias,
            k_group=attrs["top_groups"],
            group_count=attrs["num_groups"],
            group_select_mode=int(attrs["group_score"] == "top2_sum"),
            norm_type=int(sigmoid),
            out_flag=sigmoid and not attrs["normalize"],
            routed_scaling_factor=attrs["scale"],
        )
    # The kernels always normalise sigmoid weights, and never softmax ones.
    if sigmoid and not attrs["normalize"]:
        weights = scores.gather(1, ids.long()) * attrs["scale"]
    elif attrs["normalize"] and not sigmoid:
        total = weights.sum(1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
        weights = weights / total * attrs["scale"]
    return {"ids": ids, "weights": weights}


def dispatch(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    rows, index, counts, _ = _route(tensors["x"], tensors["ids"], attrs["num_experts"], _UNQUANTISED)
    return {"rows": rows, "index": index, "counts": counts}


def ragged_matmul(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    weights = tensors["weights"].mT if attrs["transB"] else tensors["weights"]
    return {"out": _float_matmul(tensors["rows"], weights, tensors["counts"], tensors.get("bias"))}


def combine(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    weights = tensors["weights"]
    index = tensors["index"].masked_fill(weights == 0, -1)
    return {"out": _finalize(tensors["rows"], weights, index)}


def experts(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    w1, w2, local = tensors["w1"], tensors["w2"], tensors["ids"] - attrs["expert_start"]
    rows, index, counts, _ = _route(tensors["x"], local, len(w1), _UNQUANTISED)
    hidden = _swiglu(_float_matmul(rows, w1.mT, counts, tensors.get("b1")), attrs)
    rows = _float_matmul(hidden, w2.mT, counts, tensors.get("b2"))
    return {"out": _finalize(rows, tensors["weights"], index)}


def quantized_experts(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    x, local = tensors["x"], tensors["ids"] - attrs["expert_start"]
    codes, index, counts, scales = _route(x, local, len(tensors["w1"]), _INT8_BY_ROW)
    hidden = _swiglu(_int8_matmul(codes, scales, tensors["w1"], tensors["s1"], counts, x.dtype), attrs)
    codes, scales = torch_npu.npu_dynamic_quant(hidden)
    rows = _int8_matmul(codes, scales, tensors["w2"], tensors["s2"], counts, x.dtype)
    return {"out": _finalize(rows, tensors["weights"], index)}


ON_ONE_RANK: Mapping[str, Callable[[TorchTensors, Attrs], TorchTensors]] = {
    "TopKRouter": top_k_router,
    "Dispatch": dispatch,
    "RaggedMatMul": ragged_matmul,
    "Combine": combine,
    "Experts": experts,
    "QuantizedExperts": quantized_experts,
}


def _route(x: Tensor, ids: Tensor, held: int, quant_mode: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Dispatch's rows, index and counts for the ids in [0, held), and the rows' scales if quantised."""
    # The kernel knows no negative id. Such slots go to one more expert, outside its active range.
    rows, index, counts, scales = torch_npu.npu_moe_init_routing_v2(
        x,
        ids.masked_fill((ids < 0) | (ids >= held), held),
        active_num=ids.numel(),
        expert_num=held + 1,
        expert_tokens_num_type=_COUNTS,
        expert_tokens_num_flag=True,
        quant_mode=quant_mode,
        active_expert_range=[0, held],
        row_idx_type=_ROW_OF_EACH_SLOT,
    )
    return rows, index.view(ids.shape), counts, scales


def _grouped_matmul(rows: Tensor, weights: Tensor, counts: Tensor, **options: Any) -> Tensor:
    # The groups must cover every row. The last expert takes the spare ones, whose results are unspecified.
    groups = torch.cat([counts[:-1], len(rows) - counts[:-1].sum(0, keepdim=True)])
    products: list[Tensor] = torch_npu.npu_grouped_matmul(
        [rows],
        [weights],
        group_list=groups,
        split_item=_ONE_OUTPUT,
        group_type=_GROUP_BY_ROWS,
        group_list_type=_COUNTS,
        **options,
    )
    return products[0]


def _float_matmul(rows: Tensor, weights: Tensor, counts: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return _grouped_matmul(rows, weights, counts)
    return _grouped_matmul(
        rows, weights, counts, bias=[bias if rows.dtype == torch.float16 else bias.float()]
    )


def _int8_matmul(
    codes: Tensor, row_scales: Tensor, weights: Tensor, scales: Tensor, counts: Tensor, dtype: torch.dtype
) -> Tensor:
    signed = (weights.to(torch.int16) - 128).to(torch.int8)
    scale = scales.squeeze(2).to(torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)
    return _grouped_matmul(
        codes, signed.mT, counts, scale=[scale], per_token_scale=[row_scales], output_dtype=dtype
    )


def _swiglu(z: Tensor, attrs: Attrs) -> Tensor:
    hidden: Tensor
    if (attrs["gating"], attrs["alpha"], attrs["up_offset"], attrs["limit"]) == ("concat", 1, 0, 0):
        hidden = torch_npu.npu_swiglu(z)
    else:
        hidden = torch_npu.npu_clipped_swiglu(
            z,
            alpha=attrs["alpha"],
            limit=attrs["limit"] or torch.finfo(z.dtype).max,
            bias=attrs["up_offset"],
            interleaved=attrs["gating"] == "interleaved",
        )
    return hidden


def _finalize(rows: Tensor, weights: Tensor, index: Tensor) -> Tensor:
    # Only the padded modes take -1. They want rows as [experts, capacity, H], with at least k experts.
    slots = index.shape[1]
    capacity = len(rows) // slots + 1
    padded = functional.pad(rows, (0, 0, 0, slots * capacity - len(rows))).view(slots, capacity, -1)
    # The kernel multiplies the zero row of an absent slot by its weight, which may be NaN.
    scales = weights.masked_fill(index < 0, 0).to(rows.dtype)
    # By position: the schema and the manual give the seventh argument different names.
    out: Tensor = torch_npu.npu_moe_finalize_routing(
        padded, None, None, None, scales, index.flatten(), None, _PADDED_TOKEN_MAJOR
    )
    return out

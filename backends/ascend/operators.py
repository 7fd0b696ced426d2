"""The single-device operators as calls of torch_npu. Index and layout changes stay on the device too."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from moespec.conformance import Attrs
from moespec.kernels.tensors import TorchTensors, torch_dtype

# torch_npu's codes.
_RUNNING_SUMS, _COUNTS = 0, 1
_ROW_OF_EACH_SLOT = 0
_UNQUANTISED, _INT8_BY_ROW = -1, 1
_ONE_OUTPUT, _GROUP_BY_ROWS = 2, 0
_PADDED_TOKEN_MAJOR = 3
_DEFAULT_EPSILON = 1e-20


class _Matrices(NamedTuple):
    values: Tensor
    """[experts, outputs, inputs], or the bytes of their codes."""
    bias: Tensor | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    bits: int = 0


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
            eps=attrs["epsilon"] or _DEFAULT_EPSILON,
        )
    # The kernels always normalise sigmoid weights, and never softmax ones.
    if sigmoid and not attrs["normalize"]:
        weights = scores.gather(1, ids.long()) * attrs["scale"]
    elif attrs["normalize"] and not sigmoid:
        total = weights.sum(1, keepdim=True) + attrs["epsilon"] * attrs["scale"]
        weights = weights / total.clamp_min(torch.finfo(torch.float32).tiny) * attrs["scale"]
    return {"ids": ids, "weights": weights}


def dispatch(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    rows, index, counts, _ = _route(tensors["x"], tensors["ids"], attrs["num_experts"], _UNQUANTISED)
    return {"rows": rows, "index": index, "counts": counts}


def ragged_matmul(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    rows, weights = tensors["rows"], tensors["weights"]
    matrices = _Matrices(weights if attrs["transB"] else weights.mT, tensors.get("bias"))
    out = _product(rows.flatten(0, -2), None, matrices, _counts(tensors, attrs), rows.dtype)
    return {"out": out.unflatten(0, rows.shape[:-1])}


def quantized_ragged_matmul(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    given = tensors["rows"]
    bias, zeros = tensors.get("bias"), tensors.get("zeros")
    matrices = _Matrices(tensors["weights"], bias, tensors["scales"], zeros, attrs["bits"])
    rows, scales, dtype = given.flatten(0, -2), None, given.dtype
    if dtype == torch.uint8:
        rows, scales, dtype = _signed(rows), tensors["row_scales"].flatten(), torch_dtype(attrs["out_type"])
    elif _takes_int8(matrices, attrs):
        rows, scales = torch_npu.npu_dynamic_quant(rows)
    out = _product(rows, scales, matrices, _counts(tensors, attrs), dtype)
    return {"out": out.unflatten(0, given.shape[:-1])}


def _counts(tensors: TorchTensors, attrs: Attrs) -> Tensor:
    """In the padded layout every expert multiplies all its rows, used or not."""
    counts = tensors["counts"]
    return torch.full_like(counts, tensors["rows"].shape[1]) if attrs["padded"] else counts


def combine(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    weights = tensors["weights"]
    index = tensors["index"].masked_fill(weights == 0, -1)
    return {"out": _finalize(tensors["rows"], weights, index)}


def experts(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    ids, int8 = tensors["ids"], has_int8_tokens(tensors, attrs)
    if "expert_map" in tensors:
        ids = tensors["expert_map"][ids.clamp(min=0).long()].masked_fill(ids < 0, -1)
    rows, index, counts, scales = _route(
        tensors["x"], ids - attrs["expert_start"], len(tensors["w1"]), _INT8_BY_ROW if int8 else _UNQUANTISED
    )
    rows = feed_forward(rows, scales if int8 else None, counts, tensors, attrs)
    return {"out": _finalize(rows, tensors["weights"], index)}


def has_int8_tokens(tensors: TorchTensors, attrs: Attrs) -> bool:
    return _takes_int8(_layer(tensors, attrs, 1), attrs)


def feed_forward(
    rows: Tensor, scales: Tensor | None, counts: Tensor, tensors: TorchTensors, attrs: Attrs
) -> Tensor:
    """Both products of a layer, on rows that are sorted by expert. Those of int8 have scales."""
    up, down, dtype = _layer(tensors, attrs, 1), _layer(tensors, attrs, 2), tensors["x"].dtype
    hidden = _swiglu(_product(rows, scales, up, counts, dtype), attrs)
    rows, scales = torch_npu.npu_dynamic_quant(hidden) if _takes_int8(down, attrs) else (hidden, None)
    return _product(rows, scales, down, counts, dtype)


def _layer(tensors: TorchTensors, attrs: Attrs, number: int) -> _Matrices:
    bias, scales, zeros = (tensors.get(f"{name}{number}") for name in "bsz")
    return _Matrices(tensors[f"w{number}"], bias, scales, zeros, attrs.get("bits", 0))


def _takes_int8(matrices: _Matrices, attrs: Attrs) -> bool:
    """The product of int8 rows has no zero points, and its bias is an integer."""
    plain = matrices.bits == 8 and matrices.bias is None and matrices.zeros is None
    return plain and attrs["activation_bits"] == 8


ON_ONE_RANK: Mapping[str, Callable[[TorchTensors, Attrs], TorchTensors]] = {
    "TopKRouter": top_k_router,
    "Dispatch": dispatch,
    "RaggedMatMul": ragged_matmul,
    "Combine": combine,
    "Experts": experts,
    "QuantizedExperts": experts,
    "QuantizedRaggedMatMul": quantized_ragged_matmul,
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


def _product(
    rows: Tensor, row_scales: Tensor | None, matrices: _Matrices, counts: Tensor, dtype: torch.dtype
) -> Tensor:
    weights, bias, scales, zeros, bits = matrices
    options: dict[str, Any] = {}
    if bias is not None:
        options["bias"] = [bias if dtype == torch.float16 else bias.float()]
    if scales is None:
        weights = weights.mT
    elif row_scales is not None:
        weights = _signed(weights).mT
        scale = scales.squeeze(2).to(torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)
        options |= {"scale": [scale], "per_token_scale": [row_scales], "output_dtype": dtype}
    else:
        weights = _signed(weights).mT if bits == 8 else _int4_words(weights)
        # A weight is (code + offset) * scale. Both are [E, groups, N], or [E, N] for a single group.
        offsets = torch.zeros_like(scales) if zeros is None else 2 ** (bits - 1) - zeros.to(torch.int16)
        for name, values in (("antiquant_scale", scales), ("antiquant_offset", offsets)):
            options[name] = [values.mT.squeeze(1).to(dtype).contiguous()]

    # Running sums, because a list of counts may not have one entry. The groups must cover every row, so the
    # last expert takes the spare ones, whose results are unspecified.
    ends = torch.cat([counts[:-1].cumsum(0), counts.new_full([1], len(rows))])
    products: list[Tensor] = torch_npu.npu_grouped_matmul(
        [rows],
        [weights],
        group_list=ends,
        split_item=_ONE_OUTPUT,
        group_type=_GROUP_BY_ROWS,
        group_list_type=_RUNNING_SUMS,
        **options,
    )
    return products[0]


def _signed(codes: Tensor) -> Tensor:
    return (codes.to(torch.int16) - 128).to(torch.int8)


def _int4_words(codes: Tensor) -> Tensor:
    """[E, K, N / 8] in int32: torch_npu packs signed codes along the outputs."""
    wide = codes.to(torch.int32)
    levels = torch.stack([wide % 16, wide // 16], dim=-1).flatten(2).mT - 8
    words: Tensor = torch_npu.npu_convert_weight_to_int4pack(levels.flatten(0, 1).contiguous())
    return words.view(*levels.shape[:2], -1)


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

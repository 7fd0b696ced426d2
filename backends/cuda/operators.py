"""The operators on CUDA tensors, put together from the kernels.

Only two things wait for the device: the number of rows of an unpadded GateDispatchPartial, and the
sizes of DispatchFFNCombine's exchange.
"""

import torch
from torch import Tensor

from ...spec.tensors import Attrs
from ..torch import exchange
from ..torch.tensors import TorchTensors
from .kernels import capacity, expert_choice, router
from .kernels.matmul import Activation, Groups, Weights, group_slots, grouped_matmul
from .kernels.rows import combine, combine_slots, quantize_rows, scatter_rows
from .kernels.sort import sort_slots, starts_of


def run(op: str, tensors: TorchTensors, attrs: Attrs, groups: exchange.Groups | None = None) -> TorchTensors:
    """Compute a call that meets the static constraints, and whose `attrs` have their defaults filled in."""
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    # Triton launches on the current device. The index is -1, which changes nothing, off a GPU.
    with torch.cuda.device(next(iter(tensors.values())).get_device()):
        if op in exchange.EXCHANGES:
            return exchange.EXCHANGES[op](_LOCAL, tensors, attrs, groups or {})
        return _ON_ONE_RANK[op](tensors, attrs)


def _top_k_router(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    ids, weights = router.top_k_router(tensors["logits"], tensors.get("bias"), attrs)
    return {"ids": ids, "weights": weights}


def _random_routing(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    return {"out": router.random_routing(tensors["prob"], tensors["topk_value"], tensors["topk_idx"])}


def _gate_dispatch_partial(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    x, ids = tensors["x"], tensors["expert_id"]
    first, end = attrs["expert_start_index"], attrs["expert_end_index"]
    # Survival goes by slot and then by token; the rows go by token and then by slot.
    queues = sort_slots(ids.T.contiguous(), attrs["num_experts"])
    kept_ids, kept_weights = capacity.admit(ids, tensors["combine_weights"], queues, attrs)
    kept = sort_slots(kept_ids, attrs["num_experts"])
    asked, counts = queues.starts.diff(), kept.starts.diff()
    if attrs["use_pad"]:
        y = x.new_zeros((end - first) * attrs["capacity"], x.shape[1])
        counts[first:end] = asked[first:end]
    else:
        y = x.new_empty(int(kept.starts[-1]), x.shape[1])
    index, scatter_index, token_of_row = capacity.place(kept_ids, kept, len(y), attrs)
    return {
        "y": scatter_rows(x, index, y),
        "combine_weights_out": kept_weights,
        "scatter_index": scatter_index,
        "scatter_index_rev": token_of_row,
        "expert_offset": asked,
        "expert_nums_local": counts,
    }


def _index_and_counts(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    by_expert = sort_slots(ids, experts)
    return by_expert.index, by_expert.starts.diff()


def _dispatch(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    x = tensors["x"]
    index, counts = _index_and_counts(tensors["ids"], attrs["num_experts"])
    rows = scatter_rows(x, index, x.new_empty(index.numel(), x.shape[1]))
    return {"rows": rows, "index": index, "counts": counts}


def _ragged_matmul(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    rows, matrices = tensors["rows"], tensors["weights"]
    groups = Groups(len(rows), len(rows) / len(matrices), starts_of(tensors["counts"], len(rows)))
    weights = Weights(matrices if attrs["transB"] else matrices.mT, tensors.get("bias"))
    return {"out": grouped_matmul(rows, groups, weights)}


def _combine(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    return {"out": combine(tensors["rows"], tensors["weights"], tensors["index"])}


def _experts(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    """Experts and QuantizedExperts: a sort unless the slots are few, two products and a sum."""
    x, ids, weights, bits = tensors["x"], tensors["ids"], tensors["weights"], attrs.get("bits", 0)
    up = Weights(tensors["w1"], tensors.get("b1"), tensors.get("s1"), bits)
    down = Weights(tensors["w2"], tensors.get("b2"), tensors.get("s2"), bits)
    held = range(attrs["expert_start"], attrs["expert_start"] + len(up.matrices))
    on_input = bool(attrs["weight_on_input"])

    groups = group_slots(ids, len(held), held.start, attrs["num_experts"])
    h = grouped_matmul(
        x if bits else x.to(up.matrices.dtype),
        groups,
        up,
        Activation(*(attrs[name] for name in Activation._fields)),
        slots_per_row=ids.shape[1],
        slot_scales=weights,
        scaled=on_input,
    )
    y = grouped_matmul(h, groups, down)
    return {"out": combine_slots(y, weights, ids, held, x.dtype, weighted=not on_input)}


def _equal_groups(experts: int, rows_per_expert: int, device: torch.device) -> Groups:
    starts = torch.arange(experts + 1, device=device) * rows_per_expert
    return Groups(experts * rows_per_expert, rows_per_expert, starts)


def _expert_choice_moe(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    batch, length, experts = tensors["gate"].shape
    x = tensors["x"].flatten(0, 1)
    taken = length // 16 if attrs["capacity"] == -1 else min(attrs["capacity"], length)
    probabilities, index = expert_choice.choose_tokens(tensors["gate"], taken)
    groups = _equal_groups(experts, batch * taken, x.device)
    rows = scatter_rows(x, index, x.new_empty(groups.slots, x.shape[1]))
    activation = Activation(attrs["act_type"], "none")
    h = grouped_matmul(rows, groups, Weights(tensors["bmm0"].mT, tensors["bias0"]), activation)
    y = grouped_matmul(h, groups, Weights(tensors["bmm1"].mT, tensors["bias1"]))
    return {"out": combine(y, probabilities, index, residual=x).view_as(tensors["x"])}


def _int8_ffn(codes: Tensor, scales: Tensor, ids: Tensor, tensors: TorchTensors, attrs: Attrs) -> Tensor:
    up, down = (
        Weights(matrices if attrs["transB"] else matrices.mT, scales=channel_scales)
        for matrices, channel_scales in (
            (tensors["weight1"], tensors["scale1"]),
            (tensors["weight2"], tensors["scale2"]),
        )
    )
    groups = group_slots(ids, len(up.matrices))
    swiglu = Activation("silu", "concat", limit=attrs["swiglu_limit"])
    h = grouped_matmul(codes, groups, up, swiglu, slot_scales=scales, dtype=torch.float32)
    codes, scales = quantize_rows(h)
    return grouped_matmul(codes, groups, down, slot_scales=scales, dtype=tensors["x"].dtype)


def _bmm(x: Tensor, weight: Tensor) -> Tensor:
    experts, rows, _ = x.shape
    groups = _equal_groups(experts, rows, x.device)
    product = grouped_matmul(x.flatten(0, 1).contiguous(), groups, Weights(weight.mT), dtype=torch.float32)
    return product.view(experts, rows, -1)


_ON_ONE_RANK = {
    "TopKRouter": _top_k_router,
    "RandomRouting": _random_routing,
    "GateDispatchPartial": _gate_dispatch_partial,
    "Dispatch": _dispatch,
    "RaggedMatMul": _ragged_matmul,
    "Combine": _combine,
    "Experts": _experts,
    "QuantizedExperts": _experts,
    "ExpertChoiceMoE": _expert_choice_moe,
}

_LOCAL = exchange.LocalCompute(
    sort=_index_and_counts, quantize=quantize_rows, int8_ffn=_int8_ffn, combine=combine, bmm=_bmm
)

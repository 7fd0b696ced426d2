"""The operators that choose experts and move rows, in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from moespec.kernels.tensors import TorchTensors
from moespec.spec.tensors import Attrs


def best(scores: Tensor, count: int) -> Tensor:
    """The places of the largest scores on the last axis. Unlike torch.topk, ties go to the lower index."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _sqrt_softplus(logits: Tensor) -> Tensor:
    softplus = logits.clamp(min=0) + torch.log1p(torch.exp(-logits.abs()))
    # Far below zero the softplus is exp, which underflows long before its root does.
    return torch.where(logits < -20, torch.exp(logits / 2), softplus.sqrt())


# Equal logits must tie exactly, but on the CPU torch's sigmoid and softplus round the last few differently.
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=1),
    "sigmoid": lambda logits: 1 / (1 + torch.exp(-logits)),
    "sqrt_softplus": _sqrt_softplus,
}


def top_k_router(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    logits = tensors["logits"].float()
    scores = _SCORES[attrs["score"]](logits)
    selection, finite = scores, logits.amax(dim=1, keepdim=True).isfinite()
    if "bias" in tensors:
        selection = (logits if attrs["bias_on_logits"] else scores) + tensors["bias"]
        finite &= tensors["bias"].isfinite().all()
    ids = tensors["given_ids"].long() if "given_ids" in tensors else _choose(selection, attrs)

    weights = torch.where(ids < 0, 0, scores.gather(1, ids.clamp(min=0)))
    if attrs["normalize"]:
        weights = weights / (weights.sum(dim=1, keepdim=True) + attrs["epsilon"]).clamp(min=1e-30)
    return {"ids": ids.to(torch.int32), "weights": torch.where(finite, weights * attrs["scale"], torch.nan)}


def _choose(selection: Tensor, attrs: Attrs) -> Tensor:
    groups = torch.unflatten(selection, 1, (attrs["num_groups"], -1))
    group_scores = groups.topk(2 if attrs["group_score"] == "top2_sum" else 1).values.sum(dim=2)
    allowed = torch.zeros_like(group_scores, dtype=torch.bool)
    allowed.scatter_(1, best(group_scores, attrs["top_groups"]), True)
    return best(groups.masked_fill(~allowed[:, :, None], -torch.inf).flatten(1), attrs["k"])


def random_routing(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    out = tensors["topk_idx"].clone()
    out[:, 1:2].masked_fill_(2 * tensors["topk_value"][:, 1:2] < tensors["prob"][:, None], -1)
    return {"out": out}


def sort_slots(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Each slot's row in a stable sort by expert, or -1 for an id out of range, and each expert's count."""
    live = (ids >= 0) & (ids < num_experts)
    keys = torch.where(live, ids, num_experts).flatten().long()
    row = keys.argsort(stable=True).argsort().view(ids.shape)
    counts = torch.bincount(keys, minlength=num_experts + 1)[:num_experts]
    return torch.where(live, row, -1).to(torch.int32), counts


def routing_map(ids: Tensor, weights: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """By token and expert, the total weight and whether it was chosen."""
    column = torch.where(ids < 0, num_experts, ids).long()
    totals = weights.new_zeros(len(ids), num_experts + 1).scatter_add_(1, column, weights)
    chosen = torch.zeros_like(totals, dtype=torch.bool).scatter_(1, column, True)
    return totals[:, :-1].contiguous(), chosen[:, :-1].contiguous()


def scatter_rows(x: Tensor, index: Tensor, out: Tensor) -> Tensor:
    """Copy each token's entry of x to the rows of `out` that its slots name."""
    token, slot = (index >= 0).nonzero(as_tuple=True)
    out[index[token, slot].long()] = x[token]
    return out


def dispatch(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    x = tensors["x"]
    index, counts = sort_slots(tensors["ids"], attrs["num_experts"])
    rows = scatter_rows(x, index, x.new_zeros(index.numel(), x.shape[1]))
    return {"rows": rows, "index": index, "counts": counts}


def gate_dispatch_partial(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    x, ids = tensors["x"], tensors["expert_id"]
    first, end, experts = attrs["expert_start_index"], attrs["expert_end_index"], attrs["num_experts"]
    capacity, expert = attrs["capacity"], ids.clamp(min=0).long()

    # Survival goes by slot and then by token, hence the transposes.
    queue_row, asked = sort_slots(ids.T, experts)
    place = queue_row.T - (asked.cumsum(0) - asked)[expert]
    if attrs["reverse_token_drop"]:
        place = asked[expert] - 1 - place
    kept = (ids >= first) & (ids < end) & (place < capacity)

    # The rows go by token and then by slot.
    index, counts = sort_slots(torch.where(kept, ids, -1), experts)
    rows = int(counts.sum())
    if attrs["use_pad"]:
        padded = index - (counts.cumsum(0) - counts)[expert] + (expert - first) * capacity
        index, rows = torch.where(kept, padded, -1).to(torch.int32), (end - first) * capacity
        counts[first:end] = asked[first:end]

    tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)
    return {
        "y": scatter_rows(x, index, x.new_zeros(rows, x.shape[1])),
        "combine_weights_out": torch.where(kept, tensors["combine_weights"], 0),
        "scatter_index": index.clamp(min=0).T,
        "scatter_index_rev": scatter_rows(tokens, index, tokens.new_full((rows,), len(x))),
        "expert_offset": asked,
        "expert_nums_local": counts,
    }


def weighted_sum(rows: Tensor, weights: Tensor, index: Tensor) -> Tensor:
    """Each token's rows, weighted and summed in float32. Slots that add nothing are not read."""
    out = rows.new_zeros(len(index), rows.shape[1], dtype=torch.float32)
    for weight, row in zip(weights.T, index.T, strict=True):
        live = (row != -1) & (weight != 0)
        out[live] += weight[live, None] * rows[row[live].long()].float()
    return out.to(rows.dtype)


def combine(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    return {"out": weighted_sum(tensors["rows"], tensors["weights"], tensors["index"])}

"""The operators on several ranks: their exchanges over torch.distributed, around any local compute."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from moespec.spec.tensors import Attrs
from .collectives import Groups, all_gather, all_to_all, process_group, reduce_scatter
from .tensors import TorchTensors

# By act_type: none, GELU, SiLU, ReLU, FastGELU.
_ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda z: z,
    lambda z: functional.gelu(z, approximate="tanh"),
    functional.silu,
    torch.relu,
    lambda z: z * torch.sigmoid(1.702 * z),
)


@dataclass(frozen=True)
class LocalCompute:
    """The work of one rank between the exchanges."""

    sort: Callable[[Tensor, int], tuple[Tensor, Tensor]]
    """(ids, number of experts) -> Dispatch's index and counts."""

    quantize: Callable[[Tensor], tuple[Tensor, Tensor]]
    """Rows -> their int8 codes, and a float32 scale a row."""

    int8_ffn: Callable[[Tensor, Tensor, Tensor, TorchTensors, Attrs], Tensor]
    """(codes, scales, each row's local expert, DispatchFFNCombine's inputs and attributes) -> y."""

    experts: Callable[[TorchTensors, Attrs, torch.dtype], Tensor]
    """(the inputs and attributes of Experts or QuantizedExperts, a type) -> their output in that type."""

    combine: Callable[[Tensor, Tensor, Tensor], Tensor]
    """(rows, weights, index) -> Combine's output."""

    bmm: Callable[[Tensor, Tensor], Tensor]
    """[L, rows, K] x [L, K, N] -> float32 [L, rows, N]. The second factor may be a transposed view."""


def dispatch_ffn_combine(
    local: LocalCompute, tensors: TorchTensors, attrs: Attrs, groups: Groups
) -> TorchTensors:
    ranks, held = attrs["world_size"], len(tensors["weight1"])
    group = process_group(groups, attrs["group"], ranks) if ranks > 1 else None
    rank = group.rank() if group else 0
    ids = tensors["expert_idx"]
    if "x_active_mask" in tensors:
        ids = torch.where(tensors["x_active_mask"][:, None], ids, -1)
    # To refuse an id out of range, the host would have to wait for the device. Its token is made NaN.
    stray = (ids < -1) | (ids >= ranks * held)
    ids = ids.masked_fill(stray, -1)

    # Every rank learns every count, and so knows before sending which of its slots the receiver would cut.
    index, counts = local.sort(ids, ranks * held)
    asked = all_gather(counts, group).view(ranks, ranks, held)  # by source, receiver, local expert
    taken = _cut(asked, attrs["max_output_size"])
    ends = counts.cumsum(0) - counts + taken[rank].flatten()
    ids = torch.where(index < ends[ids.clamp(min=0).long()], ids, -1)
    index, _ = local.sort(ids, ranks * held)

    sent, received = taken[rank].sum(1).tolist(), taken[:, rank].sum(1).tolist()
    token = tokens_by_row(index, sum(sent))
    codes, scales = local.quantize(tensors["x"])
    codes = all_to_all(codes[token], group, sent, received)
    scales = all_to_all(scales[token], group, sent, received)
    expert = torch.arange(held, dtype=torch.int32, device=ids.device).repeat(ranks)
    expert = expert.repeat_interleave(taken[:, rank].flatten(), output_size=sum(received))
    y = all_to_all(local.int8_ffn(codes, scales, expert, tensors, attrs), group, received, sent)
    return {
        "out": local.combine(y, tensors["probs"], index).masked_fill(stray.any(1, keepdim=True), torch.nan),
        "expert_token_nums": asked[:, rank].sum(0).to(torch.int32),
    }


def _cut(asked: Tensor, limit: int) -> Tensor:
    """How many of the rows asked for each receiver takes: its first `limit`, by expert and then by source."""
    queues = asked.permute(1, 2, 0).flatten(1)
    room = (limit - (queues.cumsum(1) - queues)).clamp(min=0)
    return torch.minimum(queues, room).view(len(asked), -1, len(asked)).permute(2, 0, 1)


def tokens_by_row(index: Tensor, rows: int) -> Tensor:
    """Invert `index`. Slots without a row all land on one spare entry."""
    token = torch.empty(rows + 1, dtype=torch.int64, device=index.device)
    token[index.long()] = torch.arange(len(index), device=index.device)[:, None]
    return token[:rows]


def all_to_all_all_gather_bmm(
    local: LocalCompute, tensors: TorchTensors, attrs: Attrs, groups: Groups
) -> TorchTensors:
    x, weight = tensors["x"], _weight(tensors, attrs)
    ep, tp = _grid(groups, attrs)
    received = all_to_all(x, ep).view(ep.size(), len(weight), *x.shape[1:])
    gathered = all_gather(received, tp)  # by tp rank, ep rank, local expert, row, column
    # The tp ranks hold parts of each row (shard type 0) or parts of each expert's rows (1).
    axes = (2, 1, 0, 3, 4) if attrs["x_shard_type"] else (2, 1, 3, 0, 4)
    y2 = gathered.permute(axes).reshape(len(weight), -1, weight.shape[1])
    y3 = _add_bias(local.bmm(y2, weight), tensors)
    outputs = {"y1": _ACTIVATIONS[attrs["act_type"]](y3).to(x.dtype)}
    if attrs["output_y2_flag"]:
        outputs["y2"] = y2
    if attrs["output_y3_flag"]:
        outputs["y3"] = y3.to(x.dtype)
    return outputs


def bmm_reduce_scatter_all_to_all(
    local: LocalCompute, tensors: TorchTensors, attrs: Attrs, groups: Groups
) -> TorchTensors:
    x, weight = tensors["x"], _weight(tensors, attrs)
    ep, tp = _grid(groups, attrs)
    partial = local.bmm(x, weight)
    held, rows, hidden = partial.shape
    if attrs["y_shard_type"]:
        parts = partial.view(held, ep.size(), tp.size(), -1, hidden).movedim(2, 0).flatten(2, 3)
    else:
        parts = partial.view(held, rows, tp.size(), -1).movedim(2, 0)
    summed = _add_bias(reduce_scatter(parts, tp), tensors).to(x.dtype)
    by_receiver = torch.unflatten(summed, 1, (ep.size(), -1)).transpose(0, 1).flatten(0, 1)
    return {"y": all_to_all(by_receiver, ep)}


def _grid(groups: Groups, attrs: Attrs) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
    return (
        process_group(groups, attrs["group_ep"], attrs["ep_world_size"]),
        process_group(groups, attrs["group_tp"], attrs["tp_world_size"]),
    )


def _weight(tensors: TorchTensors, attrs: Attrs) -> Tensor:
    return tensors["weight"].mT if attrs["transpose_weight"] else tensors["weight"]


def _add_bias(values: Tensor, tensors: TorchTensors) -> Tensor:
    return values + tensors["bias"].float().view(len(values), 1, -1) if "bias" in tensors else values

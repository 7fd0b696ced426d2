"""CPU stand-ins for Huawei's kernels, written from their documented conventions.

They test the adapter's translation of indices and layouts, and say nothing about the kernels. Each refuses
what its manual rules out, and fills what the manual leaves unspecified with NaN.
"""

import torch
import torch.distributed as dist
from torch.nn import functional

HALF = (torch.float16, torch.bfloat16)
FLOAT = (torch.float32, *HALF)
NIBBLES = torch.arange(0, 32, 4)

# HCCL's name of a communicator -> its process group.
communicators = {}
# The tensors that were cast to the NZ layout, by address.
fractal = {}


def best(values, k):
    return values.sort(dim=-1, descending=True, stable=True).indices[..., :k]


def quantize(rows):
    scale = rows.float().abs().amax(-1) / 127
    return (rows.float() / scale[..., None]).nan_to_num(0).round().to(torch.int8), scale


def npu_moe_gating_top_k_softmax(x, finished=None, k=1):
    assert x.dtype in FLOAT
    assert finished is None
    assert k <= min(x.shape[1], 1024)
    scores = x.double().softmax(1).float()
    ids = best(scores, k)
    rows = torch.arange(ids.numel(), dtype=torch.int32).view(k, -1).T
    return scores.gather(1, ids).to(x.dtype), ids.int(), rows


def npu_moe_gating_top_k(
    x, k, *, bias=None, k_group=1, group_count=1, group_select_mode=0, norm_type=0, out_flag=False,
    routed_scaling_factor=1.0, eps=1e-20,
):  # fmt: skip
    size = x.shape[1] // group_count
    assert bias is None or bias.dtype == x.dtype
    assert size > 2
    assert group_count * -(-size // 32) * 32 <= 2048
    scores = (x.double().sigmoid() if norm_type else x.double().softmax(1)).float()
    grouped = (scores if bias is None else scores + bias).view(len(x), group_count, size)
    chosen = best(grouped.topk(1 + group_select_mode).values.sum(2), k_group)
    others = torch.ones(len(x), group_count, dtype=torch.bool).scatter(1, chosen, False)
    ids = best(grouped.masked_fill(others[..., None], -torch.inf).flatten(1), k)
    y = scores.gather(1, ids)
    if norm_type:
        y = y / (y.sum(1, keepdim=True) + eps)
    return (y * routed_scaling_factor).to(x.dtype), ids.int(), scores if out_flag else scores * torch.nan


def npu_moe_init_routing_v2(
    x, expert_idx, *, active_num=-1, expert_num=-1, expert_tokens_num_type=0, expert_tokens_num_flag=False,
    quant_mode=-1, active_expert_range=(), row_idx_type=0,
):  # fmt: skip
    ids = expert_idx.flatten()
    start, end = active_expert_range or (0, expert_num)
    assert expert_idx.dtype == torch.int32
    assert 0 <= ids.min() <= ids.max() < expert_num <= 10240
    assert 0 <= start < end <= expert_num
    assert active_num in (-1, 0, len(ids))
    assert expert_tokens_num_flag
    order = ids.argsort(stable=True)
    order = order[(ids[order] >= start) & (ids[order] < end)]
    rows = x.new_full((len(ids), x.shape[1]), torch.nan)
    rows[: len(order)] = x[order // expert_idx.shape[1]]
    index = torch.full_like(ids, -1)
    if row_idx_type == 0:
        index[order] = torch.arange(len(order), dtype=torch.int32)
    else:
        index[: len(order)] = order
    counts = ids.bincount(minlength=expert_num)[start:end]
    rows, scales = quantize(rows) if quant_mode == 1 else (rows, torch.full([len(ids)], torch.nan))
    return rows, index, counts if expert_tokens_num_type == 1 else counts.cumsum(0), scales


def npu_convert_weight_to_int4pack(weight):
    assert (weight.dtype, weight.dim(), weight.shape[1] % 8) == (torch.int32, 2, 0)
    assert weight.is_contiguous()
    assert -8 <= weight.min() <= weight.max() <= 7
    return ((weight.unflatten(1, (-1, 8)) & 15) << NIBBLES).sum(2).int()


def dequantized(weights, scale, offset, dtype):
    assert dtype in HALF
    assert (scale.dtype, offset.dtype, scale.shape) == (dtype, dtype, offset.shape)
    if weights.dtype == torch.int32:
        weights = (((weights[..., None] >> NIBBLES) + 8 & 15) - 8).flatten(2)
    else:
        assert (weights.dtype, scale.dim()) == (torch.int8, 2)
    experts, inputs, outputs = weights.shape
    scale, offset = (each.view(experts, -1, 1, outputs) for each in (scale, offset))
    return ((weights.unflatten(1, (scale.shape[1], -1)).to(dtype) + offset) * scale).reshape(
        experts, inputs, -1
    )


def npu_grouped_matmul(
    x, weight, *, bias=None, scale=None, antiquant_scale=None, antiquant_offset=None, per_token_scale=None,
    group_list=None, split_item=0, group_type=None, group_list_type=0, output_dtype=None,
):  # fmt: skip
    (rows,), (weights,) = x, weight
    counts = group_list if group_list_type == 1 else group_list.diff(prepend=group_list.new_zeros(1))
    assert (split_item, group_type, group_list.dtype) == (2, 0, torch.int64)
    assert group_list_type == 0 or len(group_list) > 1
    if antiquant_scale:
        weights = dequantized(weights, *antiquant_scale, *antiquant_offset, rows.dtype)
    assert rows.dtype == weights.dtype
    assert len(counts) == len(weights) <= 1024
    assert max(weights.shape[1:]) < 65536
    runs = zip(rows.double().split(counts.tolist()), weights, strict=True)
    out = torch.cat([run @ matrix.double() for run, matrix in runs])
    if bias:
        assert bias[0].dtype == (torch.float16 if rows.dtype == torch.float16 else torch.float32)
        out = out + bias[0].repeat_interleave(counts, 0)
    if rows.dtype != torch.int8:
        return [out.float().to(rows.dtype)]
    # Later schemas take a dtype as torch's number for it.
    dtype = {5: torch.float16, 15: torch.bfloat16}.get(output_dtype, output_dtype)
    scale_dtype = {torch.float16: torch.float32, torch.bfloat16: torch.bfloat16}[dtype]
    assert (scale[0].dtype, per_token_scale[0].dtype) == (scale_dtype, torch.float32)
    return [(out * scale[0].repeat_interleave(counts, 0) * per_token_scale[0][:, None]).to(dtype)]


def npu_swiglu(x, dim=-1):
    return npu_clipped_swiglu(x, dim=dim, alpha=1.0, limit=torch.inf, bias=0.0, interleaved=False)


def npu_clipped_swiglu(x, *, dim=-1, alpha=1.702, limit=7.0, bias=1.0, interleaved=True):
    assert dim == -1
    assert x.is_contiguous()
    assert x.numel() > 0
    assert x.shape[-1] % 2 == 0
    gate, up = (x.float()[..., ::2], x.float()[..., 1::2]) if interleaved else x.float().chunk(2, -1)
    gate = gate.clamp(max=limit)
    return (gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + bias)).to(x.dtype)


def npu_dynamic_quant(rows):
    assert rows.dtype in HALF
    return quantize(rows)


def npu_moe_finalize_routing(rows, skip1, skip2, bias, scales, index, experts, drop_pad_mode=0):
    assert (skip1, skip2, bias, experts) == (None,) * 4
    assert (scales.dtype, index.dtype, index.dim()) == (rows.dtype, torch.int32, 1)
    tokens, k = scales.shape
    if drop_pad_mode in (1, 3):
        assert rows.dim() == 3
        assert len(rows) >= k
        rows = rows.flatten(0, 1)
        assert -1 <= index.min() <= index.max() < len(rows)
        rows = functional.pad(rows, (0, 0, 0, 1))
    else:
        assert 0 <= index.min() <= index.max() < len(rows) == tokens * k
    by_token = index.view(tokens, k) if drop_pad_mode >= 2 else index.view(k, tokens).T
    return (rows[by_token].float() * scales.float()[..., None]).sum(1).to(rows.dtype)


def npu_format_cast(tensor, acl_format):
    assert acl_format == 29
    assert tensor.is_contiguous()
    assert tensor.storage_offset() == 0
    cast = tensor.clone()
    fractal[cast.data_ptr()] = cast
    return cast


def gather(name, value):
    """Every member's value, and this member's index."""
    group = communicators[name]
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values, group.rank()


def read_scale_words(words):
    assert words.dtype == torch.int64
    assert not (words >> 32 & 0x1F).any(), "these bits ask for a shift of the accumulator"
    return (words & 0xFFFFE000).to(torch.int32).view(torch.float32)


def int8_expert(x, weight1, scale1, weight2, scale2, limit):
    def product(codes, weight, words):
        return (
            ((codes.double() @ weight.double()).float() * read_scale_words(words)).clamp(-65504, 65504).half()
        )

    s1 = x.float().abs().amax(1, keepdim=True) / 127
    quotient = (x.float() / s1).nan_to_num(0).double()
    gate, up = (product(quotient.sign() * (quotient.abs() + 0.5).floor(), weight1, scale1) * s1).chunk(2, 1)
    if limit > 0:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    h = gate / (1 + torch.exp(-gate)) * up
    peak = h.abs().amax(1, keepdim=True)
    codes = (h * (torch.full_like(peak, 127) / peak)).nan_to_num(0).round()
    return (product(codes, weight2, scale2) * (peak / 127)).to(x.dtype)


def dispatch_ffn_combine(
    x, weight1, weight2, expert_idx, scale1, scale2, probs, group, max_output_size, out, expert_token_nums,
    x_active_mask=None, swiglu_limit=1e6,
):  # fmt: skip
    assert all(fractal.pop(weight.data_ptr(), None) is not None for weight in (*weight1, *weight2))
    stacks = [
        parts[0] if len(weight1) == 1 else torch.stack(parts) for parts in (weight1, scale1, weight2, scale2)
    ]
    held, width, inner = stacks[0].shape
    experts = held * communicators[group].size()
    assert (held >= 2, width % 32, inner <= width, len(x) > 0) == (True, 0, True, True)
    assert 0 <= expert_idx.min() <= expert_idx.max() < experts
    if x_active_mask is not None:
        expert_idx[~x_active_mask] = experts
    ranks, me = gather(group, (expert_idx, stacks))
    assert len({ids.shape for ids, _ in ranks}) == 1
    counts = (
        torch.cat([ids.flatten() for ids, _ in ranks]).bincount(minlength=experts)[:experts].view(-1, held)
    )
    assert counts.sum(1).max() <= max_output_size
    y = x.new_full((*expert_idx.shape, width), torch.nan)
    for expert in range(experts):
        tokens, slots = (expert_idx == expert).nonzero(as_tuple=True)
        parts = (stack[expert % held] for stack in ranks[expert // held][1])
        y[tokens, slots] = int8_expert(x[tokens], *parts, swiglu_limit)
    out.copy_((y.float() * probs[..., None]).sum(1))
    expert_token_nums.copy_(counts[me])
    return out, expert_token_nums


def all_to_all(name, size, tensor):
    """[size * n, ...] -> [size, n, ...], the first axis now counting the sources."""
    tensors, me = gather(name, tensor)
    assert len(tensors) == size
    return torch.stack([each.chunk(size)[me] for each in tensors])


def with_bias(product, bias):
    assert bias is None or bias.dtype == (torch.float16 if product.dtype == torch.float16 else torch.float32)
    return product if bias is None else product + bias.view(len(bias), 1, -1)


def npu_alltoall_allgather_bmm(
    x, weight, *, group_ep, group_ep_worldsize, group_tp, group_tp_worldsize, bias=None, shard_type=0,
    act_type="None", need_allgather_out=False, need_activation_feature=False,
):  # fmt: skip
    parts, _ = gather(group_tp, all_to_all(group_ep, group_ep_worldsize, x).transpose(0, 1))
    assert len(parts) == group_tp_worldsize
    y2 = torch.cat(parts, 2 if shard_type else 3).flatten(1, 2)
    y3 = with_bias((y2.float() @ weight.float()).to(x.dtype), bias)
    y1 = {
        "none": lambda z: z,
        "gelu": lambda z: functional.gelu(z, approximate="tanh"),
        "silu": functional.silu,
        "relu": torch.relu,
        "fastgelu": lambda z: z * torch.sigmoid(1.702 * z),
    }[act_type.lower()](y3.float())
    return (
        y1.to(x.dtype),
        y2 if need_allgather_out else None,
        y3.to(x.dtype) if need_activation_feature else None,
    )


def npu_bmm_reducescatter_alltoall(
    x, weight, *, group_ep, group_ep_worldsize, group_tp, group_tp_worldsize, bias=None, shard_type=0
):
    products, me = gather(group_tp, (x.float() @ weight.float()).to(x.dtype))
    assert len(products) == group_tp_worldsize
    by_source = sum(products).unflatten(1, (group_ep_worldsize, -1))
    mine = by_source.chunk(group_tp_worldsize, 2 if shard_type else 3)[me]
    y = with_bias(mine.flatten(1, 2), bias).to(x.dtype).view(mine.shape).transpose(0, 1).flatten(0, 1)
    return all_to_all(group_ep, group_ep_worldsize, y).flatten(0, 1)


def npu_moe_distribute_dispatch_v2(
    x, expert_ids, group_ep, ep_world_size, ep_rank_id, moe_expert_num, *, x_active_mask, quant_mode=0
):
    """The handle has each row's rank, token and slot. The order within an expert is free, and is reversed."""
    (tokens, k), (held, left_over) = expert_ids.shape, divmod(moe_expert_num, ep_world_size)
    assert (x.dtype in HALF, expert_ids.dtype, left_over, x.shape[1] % 32) == (True, torch.int32, 0, 0)
    assert (1024 <= x.shape[1] <= 7168, 0 < tokens <= 256, k <= 16) == (True, True, True)
    assert 0 <= expert_ids.min() <= expert_ids.max() < moe_expert_num <= 1024
    assert expert_ids.sort(1).values.diff(dim=1).all(), "a token repeats an expert"
    assert (x_active_mask.dtype, x_active_mask.shape) == (torch.bool, expert_ids.shape)
    ranks, me = gather(group_ep, (x, expert_ids.masked_fill(~x_active_mask, -1)))
    assert (len(ranks), me) == (ep_world_size, ep_rank_id)
    xs, ids = (torch.stack(each) for each in zip(*ranks, strict=True))
    slots = [(ids == me * held + expert).nonzero().flip(0) for expert in range(held)]
    origins, room = torch.cat(slots), tokens * ep_world_size * min(held, k)
    rows, handle = x.new_full((room, x.shape[1]), torch.nan), torch.full((room, 128), -1, dtype=torch.int32)
    rows[: len(origins)], handle[: len(origins), :3] = xs[origins[:, 0], origins[:, 1]], origins
    rows, scales = quantize(rows) if quant_mode == 2 else (rows, torch.full([room], torch.nan))
    counts, opaque = torch.tensor([len(each) for each in slots]), handle.new_zeros(moe_expert_num)
    return rows, scales, handle.flatten(), counts, opaque, opaque[:0], scales[:0]


def npu_moe_distribute_combine_v2(
    expand_x, expert_ids, assist_info_for_combine, ep_send_counts, expert_scales, group_ep, ep_world_size,
    ep_rank_id, moe_expert_num, *, x_active_mask, expand_scales,
):  # fmt: skip
    assert (expand_x.dtype in HALF, expert_scales.dtype) == (True, torch.float32)
    assert (len(ep_send_counts), len(expand_scales)) == (moe_expert_num, 0)
    origins = assist_info_for_combine.view(len(expand_x), 128)[:, :3].long()
    ranks, me = gather(group_ep, (expand_x[origins[:, 0] >= 0], origins[origins[:, 0] >= 0]))
    assert (len(ranks), me) == (ep_world_size, ep_rank_id)
    rows, origins = (torch.cat(each) for each in zip(*ranks, strict=True))
    _, token, slot = origins[origins[:, 0] == me].T
    terms = rows[origins[:, 0] == me].float() * expert_scales[token, slot, None]
    out = terms.new_zeros(len(expert_ids), rows.shape[1]).index_add_(0, token, terms)
    return out.masked_fill(~x_active_mask.any(1, keepdim=True), torch.nan).to(expand_x.dtype)


TORCH_NPU = (
    npu_moe_gating_top_k_softmax,
    npu_moe_gating_top_k,
    npu_moe_init_routing_v2,
    npu_grouped_matmul,
    npu_swiglu,
    npu_clipped_swiglu,
    npu_dynamic_quant,
    npu_moe_finalize_routing,
    npu_format_cast,
    npu_convert_weight_to_int4pack,
    npu_moe_distribute_dispatch_v2,
    npu_moe_distribute_combine_v2,
)

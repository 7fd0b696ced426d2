"""The operators on several ranks, as calls of torch_npu, vllm-ascend and MindSpeed."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor

from moespec.conformance import Attrs, Unsupported
from moespec.kernels.collectives import Groups, process_group
from moespec.kernels.plain.routing import routing_map
from moespec.kernels.tensors import TorchTensors
from .claims import LEAST_EXCHANGED_WIDTH, MOST_EXCHANGED_TOKENS
from .operators import feed_forward, has_int8_tokens

_FRACTAL_NZ = 29
_ACTIVATIONS = ("none", "gelu", "silu", "relu", "fastgelu")
_UNQUANTISED, _INT8_BY_ROW = 0, 2
_A3_SOC_VERSIONS = range(250, 256)


def expert_parallel_experts(tensors: TorchTensors, attrs: Attrs, groups: Groups) -> TorchTensors:
    group = process_group(groups, attrs["group"], attrs["world_size"])
    x, experts = tensors["x"], group.size() * len(tensors["w1"])
    tokens, hidden = x.shape
    # With a mask, all ranks need the same number of tokens. Nothing else may run on this communicator, so
    # they cannot ask each other, and all fill up to the most that is claimed.
    length, width = MOST_EXCHANGED_TOKENS, -(-max(hidden, LEAST_EXCHANGED_WIDTH) // 32) * 32
    routing = routing_map(tensors["ids"], tensors["weights"], experts)
    totals, chosen = (_padded(each, {0: length}) for each in routing)
    # A token's ids must be valid and distinct, so masked slots name experts that it did not choose.
    ids = chosen.float().topk(min(tensors["ids"].shape[1], experts)).indices
    shared = {
        "expert_ids": ids.to(torch.int32),
        "x_active_mask": chosen.gather(1, ids),
        "group_ep": _communicator(group, x.device),
        "ep_world_size": group.size(),
        "ep_rank_id": group.rank(),
        "moe_expert_num": experts,
    }
    int8 = has_int8_tokens(tensors, attrs)
    rows, scales, handle, counts, received, _, expand_scales = torch_npu.npu_moe_distribute_dispatch_v2(
        _padded(x, {0: length, 1: width}), quant_mode=_INT8_BY_ROW if int8 else _UNQUANTISED, **shared
    )
    rows = feed_forward(rows[:, :hidden].contiguous(), scales if int8 else None, counts, tensors, attrs)
    out = torch_npu.npu_moe_distribute_combine_v2(
        _padded(rows, {1: width}),
        assist_info_for_combine=handle,
        ep_send_counts=received,
        expert_scales=totals.gather(1, ids),
        expand_scales=expand_scales,
        **shared,
    )
    # The manual does not say what a token gets whose slots are all masked.
    return {"out": out.masked_fill(~chosen.any(1, keepdim=True), 0)[:tokens, :hidden]}


def dispatch_ffn_combine(tensors: TorchTensors, attrs: Attrs, groups: Groups, *, lists: bool) -> TorchTensors:
    _library("vllm_ascend.utils", "vllm-ascend").enable_custom_op()
    kernel = getattr(torch.ops._C_ascend, "dispatch_ffn_combine", None)
    if kernel is None:
        raise Unsupported("this build of vllm-ascend has no dispatch_ffn_combine")
    declared = {argument.name: argument for argument in kernel.default._schema.arguments}
    if "expert_token_nums" not in declared:
        raise Unsupported("dispatch_ffn_combine gives no counts before vllm-ascend 0.15")
    group = process_group(groups, attrs["group"], attrs["world_size"])
    x = tensors["x"]
    tokens, hidden = x.shape
    held, first_width = tensors["scale1"].shape

    # The kernel needs H to be a multiple of 32 and at least N. Columns of zeros change no result.
    width = -(-max(hidden, first_width) // 32) * 32
    # It also needs the same number of tokens, at least one, on every rank. Masked ones fill up.
    extremes = torch.tensor([tokens, -tokens], dtype=torch.int32, device=x.device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    length, fewest = max(int(extremes[0]), 1), -int(extremes[1])
    mask = tensors.get("x_active_mask")
    if mask is not None or fewest < length:
        mask = _padded(x.new_ones(tokens, dtype=torch.bool) if mask is None else mask, {0: length})
    ids = _padded(tensors["expert_idx"], {0: length})

    weight1, weight2 = (
        tensors[name].mT if attrs["transB"] else tensors[name] for name in ("weight1", "weight2")
    )

    def parts(stack: Tensor) -> list[Tensor]:
        return [part.clone() for part in stack] if lists else [stack]

    def fractal(stack: Tensor) -> list[Tensor]:
        return [torch_npu.npu_format_cast(part, _FRACTAL_NZ) for part in parts(stack)]

    # By keyword: the positions differ between releases.
    out, counts = kernel(
        x=_padded(x, {0: length, 1: width}),
        weight1=fractal(_padded(weight1, {1: width})),
        weight2=fractal(_padded(weight2, {2: width})),
        expert_idx=ids,
        scale1=parts(scale_words(tensors["scale1"])),
        scale2=parts(scale_words(_padded(tensors["scale2"], {1: width}))),
        probs=_padded(tensors["probs"], {0: length}),
        group=_communicator(group, x.device),
        # Within the claim no row is cut, and this sizes a buffer.
        max_output_size=group.size() * ids.numel(),
        out=x.new_empty(length, width),
        expert_token_nums=ids.new_empty(held),
        **_later_arguments(declared, mask, attrs["swiglu_limit"]),
    )
    if mask is not None:
        # The kernel leaves a masked token's output as it finds it.
        out = out.masked_fill(~mask[:, None], 0)
    return {"out": out[:tokens, :hidden], "expert_token_nums": counts}


def _padded(tensor: Tensor, lengths: dict[int, int]) -> Tensor:
    """With zeros up to these lengths, by axis. Always a copy: the kernel overwrites masked tokens' ids."""
    result = tensor.new_zeros([lengths.get(axis, length) for axis, length in enumerate(tensor.shape)])
    result[tuple(map(slice, tensor.shape))] = tensor
    return result


def scale_words(scales: Tensor) -> Tensor:
    """float32 bits, zero-extended. A sign extension would set the bits that ask for a shift."""
    return scales.view(torch.int32).to(torch.int64) & 0xFFFFFFFF


def all_gather_bmm(tensors: TorchTensors, attrs: Attrs, groups: Groups) -> TorchTensors:
    outputs = _library("mindspeed.ops.npu_all_to_all_all_gather_bmm", "MindSpeed").npu_alltoall_allgather_bmm(
        **_on_grid(tensors, attrs, groups),
        bias=tensors.get("bias"),
        shard_type=attrs["x_shard_type"],
        act_type=_ACTIVATIONS[attrs["act_type"]],
        need_allgather_out=bool(attrs["output_y2_flag"]),
        need_activation_feature=bool(attrs["output_y3_flag"]),
    )
    return {name: y for name, y in zip(("y1", "y2", "y3"), outputs, strict=True) if y is not None}


def bmm_reduce_scatter(tensors: TorchTensors, attrs: Attrs, groups: Groups) -> TorchTensors:
    module = _library("mindspeed.ops.npu_bmm_reduce_scatter_all_to_all", "MindSpeed")
    y = module.npu_bmm_reducescatter_alltoall(
        **_on_grid(tensors, attrs, groups), bias=tensors.get("bias"), shard_type=attrs["y_shard_type"]
    )
    return {"y": y}


def _later_arguments(declared: Mapping[str, Any], mask: Tensor | None, limit: float) -> dict[str, Any]:
    """Those that releases after vllm-ascend 0.15 have added, as far as the installed one declares them."""
    if mask is not None and "x_active_mask" not in declared:
        raise Unsupported("a mask or unequal token counts need vllm-ascend 0.19.1 or later")
    if limit and "swiglu_limit" not in declared:
        raise Unsupported("a limit needs vllm-ascend 0.20.2 or later")
    # 0.19.1 takes None for no bias, and later releases an empty tensor.
    optional = "bias1" in declared and isinstance(declared["bias1"].type, torch.OptionalType)
    no_bias = None if optional else [torch.tensor([])]
    later = {"bias1": no_bias, "bias2": no_bias, "x_active_mask": mask, "swiglu_limit": limit}
    return {name: value for name, value in later.items() if name in declared}


def _on_grid(tensors: TorchTensors, attrs: Attrs, groups: Groups) -> dict[str, Any]:
    """The arguments of both MindSpeed operators, by keyword: an earlier release takes the groups only so."""
    x, weight = tensors["x"], tensors["weight"]
    # They read a transposition from the strides.
    arguments: dict[str, Any] = {"x": x, "weight": weight.mT if attrs["transpose_weight"] else weight}
    for axis in ("ep", "tp"):
        size = attrs[f"{axis}_world_size"]
        name = _communicator(process_group(groups, attrs[f"group_{axis}"], size), x.device)
        arguments |= {f"group_{axis}": name, f"group_{axis}_worldsize": size}
    return arguments


def _communicator(group: dist.ProcessGroup, device: torch.device) -> str:
    """HCCL's name for a group. Asking for it creates the communicator, and takes the global rank."""
    hccl: Any = group._get_backend(device)
    return str(hccl.get_hccl_comm_name(dist.get_rank()))


def _library(module: str, project: str) -> ModuleType:
    # vllm-ascend registers its operator on an A2 too, although it builds no kernel there.
    if torch_npu.npu.get_soc_version() not in _A3_SOC_VERSIONS:
        raise Unsupported(f"this operator's kernel, in {project}, is built only for an Atlas A3")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unsupported(
            f"this operator's kernel is in {project}, which cannot be imported: {error}"
        ) from error

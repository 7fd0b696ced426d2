"""The operators on several ranks, as calls of vllm-ascend and MindSpeed."""

import importlib
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor

from moespec.conformance import Attrs, Unsupported
from moespec.kernels.exchange import Groups, process_group
from moespec.kernels.tensors import TorchTensors

_FRACTAL_NZ = 29
_ACTIVATIONS = ("none", "gelu", "silu", "relu", "fastgelu")


def dispatch_ffn_combine(tensors: TorchTensors, attrs: Attrs, groups: Groups, *, lists: bool) -> TorchTensors:
    _library("vllm_ascend.utils", "vllm-ascend").enable_custom_op()
    kernel = getattr(torch.ops._C_ascend, "dispatch_ffn_combine", None)
    if kernel is None:
        raise Unsupported("this build of vllm-ascend has no dispatch_ffn_combine")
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

    # By keyword: the positions differ between the two signatures.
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
        **_later_arguments(kernel, mask, attrs["swiglu_limit"]),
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


def _later_arguments(kernel: Any, mask: Tensor | None, limit: float) -> dict[str, Any]:
    """Those that the first signature of dispatch_ffn_combine lacks."""
    if any(argument.name == "x_active_mask" for argument in kernel.default._schema.arguments):
        no_bias = [torch.tensor([])]
        return {"bias1": no_bias, "bias2": no_bias, "x_active_mask": mask, "swiglu_limit": limit}
    if mask is not None or limit:
        raise Unsupported("a mask, a limit or unequal token counts need a later vllm-ascend")
    return {}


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
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unsupported(
            f"this operator's kernel is in {project}, which cannot be imported: {error}"
        ) from error

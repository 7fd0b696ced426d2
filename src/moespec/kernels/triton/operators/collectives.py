"""The operators on several ranks."""

import torch
from torch import Tensor

from moespec.kernels import exchange, expert_parallel
from moespec.kernels.collectives import Groups
from moespec.kernels.tensors import TorchTensors
from moespec.kernels.triton.groups import equal_groups, group_slots
from moespec.kernels.triton.matmul import Activation, Weights, grouped_matmul
from moespec.kernels.triton.operands import Rows
from moespec.kernels.triton.rows import combine_rows, quantize_rows
from moespec.spec.tensors import Attrs
from .experts import layer
from .routing import index_and_counts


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
    h = grouped_matmul(Rows(codes), groups, up, swiglu, slot_scales=scales, dtype=torch.float32)
    codes, scales = quantize_rows(h)
    return grouped_matmul(Rows(codes), groups, down, slot_scales=scales, dtype=tensors["x"].dtype)


def _bmm(x: Tensor, weight: Tensor) -> Tensor:
    experts, rows, _ = x.shape
    groups = equal_groups(experts, rows, x.device)
    product = grouped_matmul(
        Rows(x.flatten(0, 1).contiguous()), groups, Weights(weight.mT), dtype=torch.float32
    )
    return product.view(experts, rows, -1)


_LOCAL = exchange.LocalCompute(
    sort=index_and_counts,
    quantize=quantize_rows,
    int8_ffn=_int8_ffn,
    experts=layer,
    combine=combine_rows,
    bmm=_bmm,
)


def dispatch_ffn_combine(tensors: TorchTensors, attrs: Attrs, groups: Groups) -> TorchTensors:
    return exchange.dispatch_ffn_combine(_LOCAL, tensors, attrs, groups)


def allto_all_all_gather_batch_mat_mul(tensors: TorchTensors, attrs: Attrs, groups: Groups) -> TorchTensors:
    return exchange.all_to_all_all_gather_bmm(_LOCAL, tensors, attrs, groups)


def batch_mat_mul_reduce_scatter_allto_all(
    tensors: TorchTensors, attrs: Attrs, groups: Groups
) -> TorchTensors:
    return exchange.bmm_reduce_scatter_all_to_all(_LOCAL, tensors, attrs, groups)


def expert_parallel_experts(tensors: TorchTensors, attrs: Attrs, groups: Groups) -> TorchTensors:
    return expert_parallel.expert_parallel_experts(_LOCAL, tensors, attrs, groups)

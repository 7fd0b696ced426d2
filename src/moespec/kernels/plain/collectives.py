"""The operators on several ranks."""

from moespec.kernels import exchange, expert_parallel
from moespec.kernels.collectives import Groups
from moespec.kernels.tensors import TorchTensors
from moespec.spec.tensors import Attrs
from . import experts, routing

_LOCAL = exchange.LocalCompute(
    sort=routing.sort_slots,
    quantize=experts.quantize_rows,
    int8_ffn=experts.int8_ffn,
    experts=experts.layer,
    combine=routing.weighted_sum,
    bmm=experts.bmm,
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

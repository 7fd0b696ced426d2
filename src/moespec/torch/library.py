"""Defines an operator in torch's dispatcher, with its CPU, CUDA and fake kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch._library.effects import EffectType

from moespec.distributed.groups import registered_communicators
from moespec.errors import MoespecError
from moespec.kernels import triton
from moespec.kernels.collectives import Groups
from moespec.kernels.tensors import TorchTensors, dtype_name
from moespec.spec.call import TensorInfo
from moespec.spec.opsets import lowest_opset
from moespec.spec.schema import Operator
from moespec.spec.tensors import Attrs
from .cpu import run_on_cpu
from .shapes import check_one_device, check_static, empty_outputs
from .signature import bind, torch_name, torch_schema


def define(op: Operator) -> Any:
    """Returns the operator's overload in ``torch.ops.moespec``."""

    def kernel(compute: Callable[[Operator, TorchTensors, Attrs], TorchTensors]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> torch.Tensor | tuple[torch.Tensor, ...]:
            outputs = compute(op, *bind(op, args, kwargs))
            ordered = tuple(outputs[name] for name in op.outputs)
            return ordered if len(ordered) > 1 else ordered[0]

        return call

    name = torch_name(op)
    definition = torch.library.custom_op(
        f"moespec::{name}", kernel(run_on_cpu), mutates_args=(), device_types="cpu", schema=torch_schema(op)
    )
    definition.register_kernel("cuda", kernel(run_on_cuda))
    definition.register_fake(kernel(empty_outputs))
    if op.is_distributed:
        # Other ranks wait for the call, so a compiler may neither drop it for an unused result nor move it.
        definition.register_effect(EffectType.ORDERED)
    return getattr(torch.ops.moespec, name).default


def run_on_cuda(op: Operator, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    check_one_device(op, tensors)
    # The Triton kernels trust their shapes, and would read out of bounds. Several ranks check together.
    if not op.is_distributed:
        check_static(op, tensors, attrs)
    if not _has_cuda_kernel(op, tensors, attrs):
        raise MoespecError(f"there is no CUDA kernel for this call of {op.name}")
    try:
        return triton.run(op.name, tensors, attrs, _process_groups() if op.is_distributed else None)
    except ImportError as error:
        raise MoespecError(f"{op.name} on CUDA needs Triton ({error}): pip install triton") from error


def _process_groups() -> Groups:
    """Those of `register_group` that torch can use. MPI's move only the host's memory."""
    registered = registered_communicators().items()
    return {name: each for name, each in registered if isinstance(each, torch.distributed.ProcessGroup)}


def _has_cuda_kernel(op: Operator, tensors: TorchTensors, attrs: Attrs) -> bool:
    if op.name not in triton.OPERATORS or op.since_version <= triton.OPSET:
        return op.name in triton.OPERATORS
    known = {name: TensorInfo(dtype_name(tensor), tuple(tensor.shape)) for name, tensor in tensors.items()}
    return lowest_opset(op.name, known, attrs) <= triton.OPSET

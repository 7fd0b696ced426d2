"""Defines an operator in torch's dispatcher, with its CPU, CUDA and fake kernels."""

from collections.abc import Callable
from typing import Any

import torch

from moespec.errors import MoespecError
from moespec.kernels import triton
from moespec.kernels.tensors import TorchTensors, dtype_name
from moespec.spec.call import TensorInfo
from moespec.spec.opsets import lowest_opset
from moespec.spec.schema import Operator
from moespec.spec.tensors import Attrs
from .cpu import run_on_cpu
from .shapes import check_static, empty_outputs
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
    return getattr(torch.ops.moespec, name).default


def run_on_cuda(op: Operator, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    # The Triton kernels trust their shapes, and would read out of bounds.
    check_static(op, tensors, attrs)
    if not _has_cuda_kernel(op, tensors, attrs):
        raise MoespecError(f"there is no CUDA kernel for this call of {op.name}")
    try:
        return triton.run(op.name, tensors, attrs)
    except ImportError as error:
        raise MoespecError(
            f"{op.name} on CUDA needs Triton ({error}): pip install 'moespec[cuda]'"
        ) from error


def _has_cuda_kernel(op: Operator, tensors: TorchTensors, attrs: Attrs) -> bool:
    if op.name not in triton.OPERATORS or op.since_version <= triton.OPSET:
        return op.name in triton.OPERATORS
    known = {name: TensorInfo(dtype_name(tensor), tuple(tensor.shape)) for name, tensor in tensors.items()}
    return lowest_opset(op.name, known, attrs) <= triton.OPSET

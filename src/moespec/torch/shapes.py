"""What follows from the dtypes and shapes of torch tensors, which may be symbolic."""

from typing import Any

import torch

from moespec.errors import MoespecError
from moespec.kernels.tensors import TorchTensors, dtype_name, torch_dtype
from moespec.spec.call import Call
from moespec.spec.inference import TensorType, infer
from moespec.spec.schema import Operator
from moespec.spec.tensors import Attrs


def check_one_device(op: Operator, tensors: TorchTensors) -> None:
    if len({tensor.device for tensor in tensors.values()}) > 1:
        places = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
        raise MoespecError(f"the inputs of {op.name} must be on one device; got {places}")


def check_static(op: Operator, tensors: TorchTensors, attrs: Attrs) -> dict[str, TensorType]:
    """Raise for a broken static constraint, and return the outputs' types.

    A symbolic size counts as unknown: comparing it would tie a traced graph to the example's value.
    """
    known = {
        name: (dtype_name(tensor), [size if type(size) is int else None for size in tensor.shape])
        for name, tensor in tensors.items()
    }
    return infer(op.name, known, attrs)


def empty_outputs(op: Operator, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    """The fake kernel: evaluates the schema's output shapes on torch's symbolic sizes."""
    check_one_device(op, tensors)
    types = check_static(op, tensors, attrs)
    layouts = Call(op, {}, attrs)
    sizes: dict[str, Any] = {}
    for name, tensor in tensors.items():
        if layout := layouts.layout(op.inputs[name]):
            for dim, size in zip(layout.shape, tensor.shape, strict=True):
                if dim.symbol:
                    sizes.setdefault(dim.symbol, size)
    call = Call(op, {}, attrs, sizes)

    from_data: dict[str, Any] = {}
    first = next(iter(tensors.values()))
    outputs = {}
    for name, output in op.outputs.items():
        layout = call.layout(output)
        assert layout, "valid attributes select a layout"
        shape = []
        for dim in layout.shape:
            size = call.evaluate(dim)
            if size is None and dim.text not in from_data:
                from_data[dim.text] = _size_from_data(op, name)
            shape.append(from_data[dim.text] if size is None else size)
        outputs[name] = first.new_empty(shape, dtype=torch_dtype(str(types[name][0])))
    return outputs


def _size_from_data(op: Operator, output: str) -> torch.SymInt:
    context = torch.library.get_ctx()
    if context is None:
        raise MoespecError(f"the shape of {op.name}'s {output} depends on data, which meta tensors lack")
    return context.new_dynamic_size()

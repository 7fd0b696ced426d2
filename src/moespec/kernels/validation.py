"""The constraints of an operator, on torch tensors."""

import re

from moespec.spec.call import TensorInfo
from moespec.spec.constraints import validate
from moespec.spec.schema import Operator
from moespec.spec.tensors import Attrs
from .tensors import TorchTensors, dtype_name, to_numpy


def validate_call(op: Operator, tensors: TorchTensors, attrs: Attrs) -> None:
    """Only the inputs whose values a constraint reads are brought to the host."""
    rules = " ".join(str(each.expression) for each in op.constraints if each.check == "data")
    read = set(re.findall(r"\w+", rules))
    known = {
        name: TensorInfo(dtype_name(tensor), tuple(tensor.shape), to_numpy(tensor) if name in read else None)
        for name, tensor in tensors.items()
    }
    validate(op.name, known, attrs)

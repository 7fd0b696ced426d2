"""NumPy arrays to and from OrtValue, without copies. onnxruntime's own conversions refuse bfloat16."""

import numpy as np
import onnxruntime

from moespec.spec.tensors import BFLOAT16, Array

_ONNX_BFLOAT16 = 16
BFLOAT16_TENSOR = "tensor(bfloat16)"


def dense(array: Array) -> Array:
    """The same values, contiguous, aligned and in this machine's byte order."""
    array = np.asarray(array)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.require(array, native, ("C_CONTIGUOUS", "ALIGNED"))


def to_value(array: Array) -> onnxruntime.OrtValue:
    """A view of a dense array, which must outlive it."""
    if array.dtype == BFLOAT16:
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


class _Bits:
    """Lends a bfloat16 value's memory to NumPy, and keeps it alive for as long as the array lives."""

    def __init__(self, value: onnxruntime.OrtValue) -> None:
        self._value = value
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(value.shape()),
            "typestr": np.dtype(np.uint16).str,
            "data": (value.data_ptr(), False),
        }


def to_array(value: onnxruntime.OrtValue) -> Array:
    if value.data_type() != BFLOAT16_TENSOR:
        array: Array = value.numpy()
        return array
    if 0 in value.shape():
        return np.empty(value.shape(), BFLOAT16)
    viewed: Array = np.asarray(_Bits(value)).view(BFLOAT16)
    return viewed

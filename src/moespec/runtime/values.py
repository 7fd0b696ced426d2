"""NumPy arrays to and from OrtValue, without copies. onnxruntime's own conversions lack ml_dtypes' types."""

from collections.abc import Iterable

import numpy as np
import onnxruntime
from onnx import TensorProto

from moespec.spec.tensors import BFLOAT16, Array, dtype_of

_ONNX_TYPES = {BFLOAT16: TensorProto.BFLOAT16, dtype_of("float8_e4m3fn"): TensorProto.FLOAT8E4M3FN}
_DTYPES = {f"tensor({TensorProto.DataType.Name(code).lower()})": each for each, code in _ONNX_TYPES.items()}


def needs_values(feeds: Iterable[Array], output_types: Iterable[str]) -> bool:
    """Whether a call has a type that `session.run` cannot convert."""
    return any(feed.dtype in _ONNX_TYPES for feed in feeds) or any(name in _DTYPES for name in output_types)


def dense(array: Array) -> Array:
    """The same values, contiguous, aligned and in this machine's byte order."""
    array = np.asarray(array)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.require(array, native, ("C_CONTIGUOUS", "ALIGNED"))


def to_value(array: Array) -> onnxruntime.OrtValue:
    """A view of a dense array, which must outlive it."""
    if array.dtype in _ONNX_TYPES:
        bits = array.view(f"u{array.itemsize}")
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _ONNX_TYPES[array.dtype])
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


class _Bits:
    """Lends a value's memory to NumPy, and keeps it alive for as long as the array lives."""

    def __init__(self, value: onnxruntime.OrtValue, itemsize: int) -> None:
        self._value = value
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(value.shape()),
            "typestr": np.dtype(f"u{itemsize}").str,
            "data": (value.data_ptr(), False),
        }


def to_array(value: onnxruntime.OrtValue) -> Array:
    dtype = _DTYPES.get(value.data_type())
    if dtype is None:
        array: Array = value.numpy()
        return array
    if 0 in value.shape():
        return np.empty(value.shape(), dtype)
    viewed: Array = np.asarray(_Bits(value, dtype.itemsize)).view(dtype)
    return viewed

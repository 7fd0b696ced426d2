"""Tensor types, and the facts about dtypes that the specification relies on."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Tensors: TypeAlias = dict[str, Array]
Attrs: TypeAlias = Mapping[str, Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_TYPES = ("float32", "float16", "bfloat16")


def dtype_of(name: npt.DTypeLike) -> np.dtype[Any]:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def largest(dtype: npt.DTypeLike) -> float:
    """The largest finite value of a float type."""
    return float(ml_dtypes.finfo(dtype_of(dtype)).max)


def round_to(values: Array, dtype: npt.DTypeLike) -> Array:
    """Round to the nearest value of a float type, once, with ties to even."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype_of(dtype) != BFLOAT16 or values.dtype != np.float64:
            return values.astype(dtype_of(dtype))
        # ml_dtypes goes through float32 and so rounds twice. Round to 8 bits first.
        _, exponent = np.frexp(values)
        step = np.ldexp(1.0, np.maximum(exponent, -125) - 8)
        rounded: Array = (np.rint(values / step) * step).astype(BFLOAT16)
        return rounded

"""Tensor types, and the facts about dtypes that the specification relies on."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Tensors: TypeAlias = dict[str, Array]
Attrs: TypeAlias = Mapping[str, Any]

FLOAT_TYPES = ("float32", "float16", "bfloat16")
# ml_dtypes is imported only for these: that can take a second, and an adapter's environment may lack it.
ML_DTYPES = ("bfloat16", "float8_e4m3fn")

if TYPE_CHECKING:
    BFLOAT16: np.dtype[Any]
else:

    def __getattr__(name):
        if name != "BFLOAT16":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return dtype_of("bfloat16")


def dtype_of(name: npt.DTypeLike) -> np.dtype[Any]:
    if isinstance(name, str) and name.startswith(("bfloat", "float8_")):
        import_module("ml_dtypes")
    return np.dtype(name)


def largest(dtype: npt.DTypeLike) -> float:
    """The largest finite value of a float type."""
    dtype = dtype_of(dtype)
    return float(
        import_module("numpy" if issubclass(dtype.type, np.floating) else "ml_dtypes").finfo(dtype).max
    )


def round_to(values: Array, dtype: npt.DTypeLike) -> Array:
    """Round to the nearest value of a float type, once, with ties to even."""
    with np.errstate(over="ignore", invalid="ignore"):
        if values.dtype != np.float64 or dtype_of(dtype).name != "bfloat16":
            return values.astype(dtype_of(dtype))
        # ml_dtypes goes through float32 and so rounds twice. Round to 8 bits first.
        step = np.clip(binade(values), 2.0**-126, 2.0**127) * 2.0**-7
        rounded: Array = (np.rint(values / step) * step).astype(dtype_of(dtype))
        return rounded


def binade(values: Array) -> Array:
    """The power of two at or below each float64 value's magnitude. It is infinite for infinity and NaN."""
    exponents: Array = np.asarray(values, np.float64).view(np.int64) & 0x7FF0_0000_0000_0000
    return exponents.view(np.float64)

"""The common functions of `triton.language.extra.libdevice`, which the interpreter lacks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter

_AS_IN_NUMPY = "ceil copysign exp exp2 expm1 floor isinf isnan log log1p log2 rint sqrt tanh trunc"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    "abs": np.abs,
    "div_rn": np.divide,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "nearbyint": np.rint,
    "pow": np.power,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def provide_libdevice() -> None:
    for module in (libdevice, cuda_libdevice):
        for name, function in _FUNCTIONS.items():
            setattr(module, name, _on_tensors(name, function))


def _on_tensors(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        tensors = [interpreter.interpreter_semantic.to_tensor(each) for each in arguments]
        kind = tensors[0].dtype
        if not (kind.is_fp32() or kind.is_fp64()):
            raise TypeError(f"libdevice.{name} takes float32 or float64, not {kind}")
        result = function(*(each.handle.data.astype(np.float64) for each in tensors))
        kind = tl.int1 if result.dtype == bool else kind
        handle = interpreter.TensorHandle(result.astype(interpreter._get_np_dtype(kind)), kind)
        is_block = any(each.type.is_block() for each in tensors)
        return tl.tensor(handle, tl.block_type(kind, list(result.shape)) if is_block else kind)

    return call

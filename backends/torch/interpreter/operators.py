"""Index arithmetic straight in NumPy, which is most of what a kernel's steps are.

Triton checks, casts and broadcasts the operands of every `+` anew. Here it does so the first time that an
operator meets a pair of types. That gives the type of the result, and NumPy computes the later ones.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_Function = Callable[[Any, Any], Any]
_ON_NUMBERS: dict[str, _Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
# Triton's quotient rounds toward zero.
_ON_INDICES: dict[str, _Function] = {
    **_ON_NUMBERS,
    "mod": np.fmod,
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,
}
# NumPy promotes these as Triton does. It does not do so for narrow or unsigned types.
_INDICES = ("int32", "int64", "literal")


@functools.cache
def shorten_operators() -> None:
    """Call it once the interpreter has put its own operators on `tl.tensor`."""
    for name in (*_ON_INDICES, "and"):
        setattr(tl.tensor, f"__{name}__", _operator(name, getattr(tl.tensor, f"__{name}__")))
    tl.tensor.__getitem__ = _new_axes(tl.tensor.__getitem__)


def _function_for(name: str, left: Any, right: Any) -> _Function | None:
    first, second = left.dtype.name, "literal" if type(right) is int else right.dtype.name
    if first in _INDICES and second in _INDICES:
        return _ON_INDICES.get(name)
    if first == second == "fp32":
        return _ON_NUMBERS.get(name)
    if first == second == "int1" and name == "and":
        return np.bitwise_and
    if left.dtype.is_ptr() and second in _INDICES and name == "add":
        size = max(1, left.dtype.element_ty.primitive_bitwidth // 8)
        return lambda address, offset: address + size * np.asarray(offset).astype(np.uint64)
    return None


def _operator(name: str, general: Callable[..., Any]) -> Callable[..., Any]:
    known: dict[Hashable, tuple[_Function | None, Any, Any]] = {}

    def apply(left: Any, right: Any, **context: Any) -> Any:
        if type(right) is tl.tensor:
            operand = right.handle.data
            key: Hashable = left.type.name, left.handle.data.dtype, right.type.name, operand.dtype
        elif type(right) is int and -(2**31) <= right < 2**31:
            operand, key = right, (left.type.name, left.handle.data.dtype)
        else:
            return general(left, right, **context)
        if key not in known:
            result, function = general(left, right, **context), _function_for(name, left, right)
            # Some values, such as a bool among a kernel's arguments, are not held in their own type.
            if function and function(left.handle.data, operand).dtype != result.handle.data.dtype:
                function = None
            known[key] = function, result.handle.dtype, result.type
            return result
        function, element, kind = known[key]
        if function is None:
            return general(left, right, **context)
        return tl.tensor(TensorHandle(function(left.handle.data, operand), element), kind)

    return apply


def _new_axes(general: Callable[..., Any]) -> Callable[..., Any]:
    known: dict[Hashable, tuple[tuple[int, ...], Any]] = {}

    def index(tensor: Any, slices: Any, **context: Any) -> Any:
        key = tensor.type.name, repr(slices)
        if key not in known:
            result = general(tensor, slices, **context)
            known[key] = result.handle.data.shape, result.type
            return result
        shape, kind = known[key]
        return tl.tensor(TensorHandle(tensor.handle.data.reshape(shape), tensor.handle.dtype.scalar), kind)

    return index

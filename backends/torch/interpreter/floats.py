"""Float arithmetic as an NVIDIA GPU does it. The interpreter computes on narrow floats' bits as integers."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_Builder, _Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
# By Triton's names. The interpreter holds these as unsigned integers.
_NARROW = {
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp8e4nv": np.dtype(ml_dtypes.float8_e4m3fn),
    "fp8e5": np.dtype(ml_dtypes.float8_e5m2),
    "fp8e4b8": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "fp8e5b16": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
_LEVELS = {
    name: np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float32)
    for name, dtype in _NARROW.items()
}
_TF32_BITS = -(1 << 13)


def repair_floats() -> None:
    _repair_casts()
    _repair_elementwise()
    _repair_dot()
    _repair_reductions()
    _repair_atomics()


def _is_narrow(handle: Any) -> bool:
    # A comparison's result keeps its operands' type.
    return handle.dtype.scalar.name in _NARROW and handle.data.dtype != bool


def _widened(handle: Any) -> Any:
    if not _is_narrow(handle):
        return handle
    return _Handle(_LEVELS[handle.dtype.scalar.name].take(handle.data), tl.float32)


def _rounded(values: Any, kind: Any) -> Any:
    """To the nearest, with ties to even. FP8 saturates and keeps a NaN, as `cvt.rn.satfinite` does."""
    dtype = _NARROW[kind.name]
    if dtype.itemsize == 1:
        largest = float(ml_dtypes.finfo(dtype).max)
        values = values.astype(np.float32, copy=False).clip(-largest, largest)
    return _Handle(values.astype(dtype).view(f"u{dtype.itemsize}"), kind)


def _repair_casts() -> None:
    """It truncates to bfloat16. In FP8 it reads NaN as a number, and loses the carry when it rounds."""
    cast = _Builder.cast_impl

    def nearest(self: Any, source: Any, target: Any) -> Any:
        source = _widened(source)
        if target.scalar.name in _NARROW:
            return _rounded(source.data, target.scalar)
        return cast(self, source, target)

    def as_asked(self: Any, source: Any, target: Any, rounding: Any) -> Any:
        result = nearest(self, source, target)
        if getattr(rounding, "name", None) == "RTZ":
            beyond = np.abs(_widened(result).data) > np.abs(_widened(source).data)
            bits = result.data.view(f"u{result.data.itemsize}")
            bits -= beyond
        return result

    _Builder.cast_impl, _Builder.create_fp_to_fp = nearest, as_asked
    _Builder.get_bf16 = lambda self, value: _rounded(np.array([value], np.float32), tl.bfloat16)


def _in_float32(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of the builder, whose first argument has the type of its result."""

    def rounding_once(self: Any, first: Any, *rest: Any) -> Any:
        if not _is_narrow(first):
            return method(self, first, *rest)
        result = method(self, *(_widened(x) if isinstance(x, _Handle) else x for x in (first, *rest)))
        if result.data.dtype == bool:
            return _Handle(result.data, tl.int1)
        return _rounded(result.data, first.dtype.scalar)

    return rounding_once


def _repair_elementwise() -> None:
    """Besides, it keeps a NaN in a minimum, maximum or clamp, which a GPU skips unless it is told not to."""

    def clamp(self: Any, values: Any, low: Any, high: Any, propagate: Any) -> Any:
        larger, smaller = (np.maximum, np.minimum) if propagate.name == "ALL" else (np.fmax, np.fmin)
        return self.binary_op(self.binary_op(values, low, larger), high, smaller)

    for name in ("binary_op", "unary_op", "create_fma"):
        setattr(_Builder, name, _in_float32(getattr(_Builder, name)))
    _Builder.create_minnumf = lambda self, first, second: self.binary_op(first, second, np.fmin)
    _Builder.create_maxnumf = lambda self, first, second: self.binary_op(first, second, np.fmax)
    _Builder.create_clampf = clamp


def _repair_dot() -> None:
    """Besides, it ignores `input_precision`, whose default lets a GPU cut float32 operands to TF32."""
    dot = _Builder.create_dot

    def operand(handle: Any, precision: Any) -> Any:
        if handle.dtype.scalar.is_fp32() and precision.name == "TF32":
            return _Handle((handle.data.view(np.int32) & _TF32_BITS).view(np.float32), tl.float32)
        return _widened(handle)

    def create_dot(self: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
        return dot(self, operand(a, precision), operand(b, precision), total, precision, *rest)

    _Builder.create_dot = create_dot


def _repair_reductions() -> None:
    """Each release of Triton widens only some of these itself."""

    def in_float32(method: Callable[..., Any]) -> Callable[..., Any]:
        def rounding_once(self: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            def narrowed(result: Any) -> Any:
                """A result may be several tensors, and indices among them."""
                if isinstance(result, list | tuple):
                    return tuple(map(narrowed, result))
                if not result.dtype.is_fp32():
                    return result
                bits = _rounded(result.handle.data, tensor.dtype).data
                return self.to_tensor(bits if result.type.is_block() else bits[0], tensor.dtype)

            if not _is_narrow(tensor.handle):
                return method(self, tensor, *args, **kwargs)
            wide = self.to_tensor(_widened(tensor.handle).data, tl.float32)
            return narrowed(method(self, wide, *args, **kwargs))

        return rounding_once

    methods = {interpreter.ReduceOps: ("sum", "min_max"), interpreter.ScanOps: ("cumsum", "cumprod")}
    for owner, names in methods.items():
        for name in names:
            setattr(owner, name, in_float32(getattr(owner, name)))


def _repair_atomics() -> None:
    """It has no atomic sum in bfloat16."""
    # The builder's own loads and stores have other parameters in each release.
    atomic, memory = _Builder.create_atomic_rmw, interpreter._interpreter

    def create_atomic_rmw(
        self: Any, operation: Any, pointers: Any, values: Any, mask: Any, *rest: Any
    ) -> Any:
        if operation.name != "FADD" or not _is_narrow(values):
            return atomic(self, operation, pointers, values, mask, *rest)
        waiting, before = np.broadcast_to(mask.data, pointers.data.shape).astype(bool), values.data * 0
        while waiting.any():
            # Lanes with one address take turns.
            lanes, turn = np.flatnonzero(waiting), np.zeros(waiting.shape, bool)
            turn.flat[lanes[np.unique(pointers.data.flat[lanes], return_index=True)[1]]] = True
            before = memory.load(pointers.data, turn, before, before.dtype)
            sums = self.create_fadd(_Handle(before, values.dtype.scalar), values)
            memory.store(pointers.data, sums.data, turn)
            waiting &= ~turn
        return _Handle(before, values.dtype.scalar)

    _Builder.create_atomic_rmw = create_atomic_rmw

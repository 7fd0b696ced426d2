"""Corrections to Triton's interpreter, so that the kernels need no second version of any line for it."""

import functools
import warnings
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from .shortcuts import take_shortcuts

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
_E4M3_LEVELS = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)


@functools.cache
def repair() -> None:
    """Patch the interpreter of this process, once."""
    _repair_narrow_floats()
    _repair_extremes()
    _repair_masks()
    _repair_loops()
    _silence_numpy()
    take_shortcuts()


def _repair_narrow_floats() -> None:
    """It multiplies bfloat16's bits as integers in a dot, and truncates to it where a GPU rounds.

    It reads E4M3's NaN as 480. Its cast to E4M3 sends ties away from zero, loses the carry out of the
    mantissa, does not saturate and makes NaN 384. A GPU's is `cvt.rn.satfinite`, which keeps a NaN.
    """
    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def widen(handle: Any) -> Any:
        if handle.dtype.scalar.is_bf16():
            return interpreter.TensorHandle(handle.data.view(BFLOAT16).astype(np.float32), tl.float32)
        if handle.dtype.scalar.is_fp8e4nv():
            return interpreter.TensorHandle(_E4M3_LEVELS.take(handle.data), tl.float32)
        return handle

    def rounding_cast(self: Any, source: Any, target: Any) -> Any:
        source = widen(source)
        if target.scalar.is_bf16():
            return interpreter.TensorHandle(source.data.astype(BFLOAT16).view(np.uint16), tl.bfloat16)
        if target.scalar.is_fp8e4nv():
            codes = source.data.clip(-448, 448).astype(E4M3).view(np.uint8)
            return interpreter.TensorHandle(codes, tl.float8e4nv)
        return cast(self, source, target)

    builder.cast_impl = rounding_cast
    builder.create_fp_to_fp = lambda self, source, target, _: rounding_cast(self, source, target)
    builder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)


def _repair_extremes() -> None:
    """It keeps a NaN in `tl.minimum` and `tl.maximum`, where a GPU skips it unless it is told otherwise."""
    builder = interpreter.InterpreterBuilder
    builder.create_minnumf = lambda self, first, second: self.binary_op(first, second, np.fmin)
    builder.create_maxnumf = lambda self, first, second: self.binary_op(first, second, np.fmax)


def _repair_masks() -> None:
    """A comparison of scalars keeps its operands' type when broadcast, and Triton 3.9 refuses such a mask."""
    builder = interpreter.InterpreterBuilder
    splat = builder.create_splat

    def typed_splat(self: Any, block: Any, scalar: Any) -> Any:
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(self, block, scalar)

    builder.create_splat = typed_splat


def _repair_loops() -> None:
    """Triton 3.6 reads a loop's bound with int(array), which NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _silence_numpy() -> None:
    """A GPU overflows and meets NaN in silence, and masked lanes do both."""
    launch = interpreter.GridExecutor.__call__

    def silent_launch(self: Any, *args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning), np.errstate(all="ignore"):
            launch(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = silent_launch

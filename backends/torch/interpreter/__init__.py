"""Corrections to Triton's interpreter, so that a kernel needs no second version of any line for it."""

import functools
import warnings
import zlib
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import autotuner, interpreter

from .floats import repair_floats
from .libdevice import provide_libdevice
from .shortcuts import take_shortcuts


@functools.cache
def repair() -> None:
    """Patch the interpreter of this process, once."""
    repair_floats()
    provide_libdevice()
    _draw_configurations()
    _repair_masks()
    _repair_loops()
    _silence_numpy()
    take_shortcuts()


def _draw_configurations() -> None:
    """Autotuning needs a GPU's clock. Any configuration may win there, so here each key draws one."""
    prune = autotuner.Autotuner.prune_configs

    def one_of_them(self: Any, given: dict[str, Any]) -> list[Any]:
        self.cache_results = False
        admitted = prune(self, given)
        # By the key alone, so that a replay gets the same one.
        key = [(self.nargs | given).get(name) for name in self.keys]
        return [admitted[zlib.crc32(repr(key).encode()) % len(admitted)]]

    autotuner.Autotuner.prune_configs = one_of_them
    autotuner.Autotuner._bench = lambda *args, **kwargs: [0.0]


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
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", RuntimeWarning)
            launch(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = silent_launch

"""Our C++ kernels, each call as a one-node model in onnxruntime."""

import math
import os
import platform
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import onnxruntime

from moespec import OPSET_VERSION, MoespecError, make_model, run, session
from moespec.conformance import Attrs, Backend, Tensors, Unavailable, all_dtypes
from moespec.distributed import register_group
from moespec.runtime import instruction_set, library_operators

Answer = TypeVar("Answer")
# A session keeps the working memory of its calls, so that of a larger call is not kept.
_SMALL_BYTES = 4 << 20


def _asked(question: Callable[[], Answer]) -> Answer:
    """The library may be missing, or unable to run here."""
    try:
        return question()
    except (MoespecError, OSError) as error:
        raise Unavailable(str(error)) from None


def _new_session(model: bytes, threads: int | None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # Spinning threads would only take a core from the judge.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return session(model, options, threads=threads)


class CpuBackend(Backend):
    name = "cpu"
    opset = OPSET_VERSION
    supports = all_dtypes(_asked(library_operators), OPSET_VERSION)
    refuses_invalid = True
    views = True

    def __init__(self) -> None:
        self._instruction_set = _asked(instruction_set)
        # The suite repeats calls, and a session takes longer to make than most calls take to run.
        self._recent_session = lru_cache(maxsize=2)(_new_session)

    def run(self, op: str, inputs: Tensors, attrs: Attrs) -> Tensors:
        model = make_model(op, inputs, attrs).SerializeToString()
        is_small = sum(array.nbytes for array in inputs.values()) <= _SMALL_BYTES
        with ExitStack() as registered:
            groups = [registered.enter_context(register_group(*each)) for each in self.groups.items()]
            # The ranks of a case usually share one machine.
            ranks = math.prod(group.size for group in groups)
            threads = max(1, (os.cpu_count() or 1) // ranks) if groups else None
            return run((self._recent_session if is_small else _new_session)(model, threads), inputs)

    def describe(self) -> Mapping[str, str]:
        return {
            "device": f"{_processor()} ({self._instruction_set} microkernels)",
            "onnxruntime": onnxruntime.__version__,
        }


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text(errors="replace").splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())

"""Our C++ kernels, each call as a one-node model in onnxruntime."""

import os
import platform
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import onnxruntime

from ..conformance.backend import Backend, Unavailable
from ..distributed import register_group
from ..runtime import instruction_set, run, session
from ..spec.constraints import world_size
from ..spec.errors import MoespecError
from ..spec.onnx.model import make_model
from ..spec.registry import operators
from ..spec.tensors import Attrs, Tensors


class CpuBackend(Backend):
    name = "cpu"
    supports: Mapping[str, tuple[str, ...]] = {op.name: op.dtypes for op in operators()}
    refuses_invalid = True

    def __init__(self) -> None:
        try:
            self._instruction_set = instruction_set()
        except (MoespecError, OSError) as error:
            raise Unavailable(str(error)) from None

    def run(self, op: str, inputs: Tensors, attrs: Attrs) -> Tensors:
        # The ranks of a case usually share one machine.
        threads = max(1, (os.cpu_count() or 1) // world_size(op, attrs)) if self.groups else None
        options = onnxruntime.SessionOptions()
        # A session lives for one call, so spinning threads would only take a core from the judge.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with ExitStack() as registered:
            for name, communicator in self.groups.items():
                registered.enter_context(register_group(name, communicator))
            return run(session(make_model(op, inputs, attrs), options, threads=threads), inputs)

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

"""The base of an adapter for Triton kernels: on a GPU, or under Triton's interpreter without one."""

import os
import sys
from collections.abc import Mapping

from moespec.conformance import Unavailable
from .base import TorchDeviceBackend, interpreter_is_asked_for, require


def repair_triton_interpreter() -> None:
    """Run Triton kernels on the CPU, with a GPU's arithmetic. Call it before `import triton`."""
    if "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    if not require("triton", "cuda").knobs.runtime.interpret:
        raise Unavailable(
            "this process has already imported triton as a compiler; start it with TRITON_INTERPRET=1"
        )
    from .interpreter import repair

    repair()


class TritonBackend(TorchDeviceBackend):
    """With TRITON_INTERPRET=1 the kernels run on the CPU, and the run is marked as simulated."""

    device = "cuda"

    def __init__(self) -> None:
        if self.simulated or interpreter_is_asked_for():
            super().__init__("cpu", "cuda")
            repair_triton_interpreter()
            self.simulated = True
            return
        require("torch", "cuda")
        try:
            super().__init__(extra="cuda")
        except Unavailable as error:
            raise Unavailable(f"{error}. Without one, set TRITON_INTERPRET=1 to run on the CPU") from error

    def describe(self) -> Mapping[str, str]:
        device = {"device": "CPU, under Triton's interpreter; no GPU was used"} if self.simulated else {}
        return {**super().describe(), "triton": require("triton", "cuda").__version__, **device}

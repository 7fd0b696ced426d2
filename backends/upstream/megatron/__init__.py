"""`--backend megatron`: Megatron Core's MoE layer with its all-to-all dispatcher, on the CPU over gloo.

Importing this package imports neither torch nor Megatron, so that claims can be listed without them.
"""

from __future__ import annotations

from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING

from moespec.backends.torch import TorchDeviceBackend
from moespec.conformance import Attrs, Unavailable, all_dtypes

if TYPE_CHECKING:
    from moespec.kernels.tensors import TorchTensors

_LIMITS = (
    "world_size >= 2 and not present(placement) and E % world_size == 0",
    "bits == 0 and transport_scheme == 'none' and dtype(w1) == dtype(x)",
    "gating != 'interleaved' and alpha == 1 and limit_after_activation == 0",
    "gate_softcap == 0 and up_softcap == 0 and not present(gamma)",
    "weight_on_input == 0 or k == 1",
)


class MegatronBackend(TorchDeviceBackend):
    name = "megatron"
    device = "cpu"
    opset = 2
    supports = all_dtypes(["ExpertParallelExperts"], opset=2)
    limits = {"ExpertParallelExperts": _LIMITS}

    def __init__(self) -> None:
        super().__init__()
        try:
            from .layer import stand_in_for_cuda
        except ImportError as error:
            raise Unavailable(
                f"Megatron Core cannot be imported ({error}); run: pip install megatron-core"
            ) from error
        stand_in_for_cuda()

    def compute(self, op: str, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
        from .layer import forward

        return {"out": forward(tensors, attrs, self.groups[attrs["group"]])}

    def describe(self) -> Mapping[str, str]:
        stand_ins = "the CPU for the current CUDA device, an idle stream, and the counts' copy to the host"
        return {**super().describe(), "megatron-core": version("megatron-core"), "stand-ins": stand_ins}

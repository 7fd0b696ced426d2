"""`--backend ascend`: hands each operator to torch_npu, vllm-ascend or MindSpeed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib import metadata
from typing import TYPE_CHECKING

from moespec.backends.torch.base import TorchDeviceBackend, require
from moespec.conformance import Attrs
from .claims import LIMITS, SUPPORTS

if TYPE_CHECKING:
    from moespec.kernels.tensors import TorchTensors


class AscendBackend(TorchDeviceBackend):
    """With MOESPEC_ASCEND_WEIGHT_LISTS=1, DispatchFFNCombine gets a tensor for each expert, not a stack."""

    name = "ascend"
    opset = 2
    supports = SUPPORTS
    limits = LIMITS

    def __init__(self, device: str = "npu") -> None:
        torch_npu = require("torch_npu", "ascend")
        super().__init__(device, "ascend")
        # Without it, a cast to the NZ layout silently leaves a weight as it is.
        torch_npu.npu.config.allow_internal_format = True
        self._weight_lists = os.environ.get("MOESPEC_ASCEND_WEIGHT_LISTS") == "1"

    def compute(self, op: str, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
        from . import collectives, operators

        match op:
            case "ExpertParallelExperts":
                return collectives.expert_parallel_experts(tensors, attrs, self.groups)
            case "DispatchFFNCombine":
                return collectives.dispatch_ffn_combine(tensors, attrs, self.groups, lists=self._weight_lists)
            case "AlltoAllAllGatherBatchMatMul":
                return collectives.all_gather_bmm(tensors, attrs, self.groups)
            case "BatchMatMulReduceScatterAlltoAll":
                return collectives.bmm_reduce_scatter(tensors, attrs, self.groups)
        return operators.ON_ONE_RANK[op](tensors, attrs)

    def describe(self) -> Mapping[str, str]:
        versions = {name: _version(name) for name in ("torch-npu", "vllm-ascend", "mindspeed")}
        form = "a tensor for each expert" if self._weight_lists else "stacked"
        return {**super().describe(), **versions, "dispatch_ffn_combine weights": form}


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"

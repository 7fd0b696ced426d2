"""`--backend vllm`: vLLM's `fused_experts`. The path without stand-ins, for a GPU, has never been run."""

from __future__ import annotations

import functools
import logging
import os
from importlib import import_module
from typing import TYPE_CHECKING, Any
from unittest import mock

from moespec.conformance import Attrs
from .vllm_family import FORMAT_LIMITS, GROUPED, LAYER_LIMITS, PLAIN_ACTIVATION, SUPPORTS, FusedMoeBackend

if TYPE_CHECKING:
    from moespec.kernels.tensors import TorchTensors
    from .vllm_family.weights import Weights

_PACKAGE = "vllm.model_executor.layers.fused_moe"
_LAYER_LIMITS = (
    *LAYER_LIMITS,
    # The CUDA alignment gives each expert a thread, in whole warps, and needs one more.
    "E <= 992",
    # Without a map, -1 marks padding tokens, whose results vLLM discards.
    "present(expert_map) or E > L or all(ids >= 0)",
    # `fused_experts` takes the name of an activation, and none of its parameters.
    "gate_softcap == 0 and up_softcap == 0",
    "activation in ('silu', 'gelu', 'gelu_tanh') or activation == 'relu2' and gating == 'none'",
    f"gating != 'interleaved' and {PLAIN_ACTIVATION} or activation == 'silu' and limit == 7 and ("
    "gating == 'interleaved' and alpha == 1.702 and up_offset == 1 and limit_after_activation == 0 or "
    "gating == 'concat' and alpha == 1 and up_offset == 0 and limit_after_activation == 1)",
)


class VllmBackend(FusedMoeBackend):
    name = "vllm"
    opset = 2
    supports = SUPPORTS
    limits = {
        "Experts": (*_LAYER_LIMITS, "dtype(w1) == dtype(x)"),
        "QuantizedExperts": (
            *_LAYER_LIMITS,
            *FORMAT_LIMITS,
            "weight_type != 'e4m3' or block_rows != 128 "
            "or activation_scheme in ('fp8_block', 'fp8_block_pow2')",
            "block_rows != 128 or H % 128 == I % 128 == 0",
            # On an NVIDIA GPU, small batches in 4 bits go to a CUDA kernel that has only these types.
            f"not {GROUPED} or bits == 8 or dtype(s1) == dtype(x) != 'float32'",
        ),
    }
    install = (
        "pip install --no-deps vllm==0.36.0 xgrammar==0.2.9 && pip install aiohttp apache-tvm-ffi cachetools "
        "cbor2 cloudpickle llguidance msgspec pillow prometheus_client py-cpuinfo pybase64 pydantic pyzmq "
        "requests transformers uvloop"
    )
    stand_ins = (
        "torch for the CUDA helpers moe_align_block_size, moe_sum, silu_and_mul, gelu_and_mul, "
        "gelu_tanh_and_mul, swigluoai_and_mul, static_scaled_fp8_quant and "
        "dynamic_per_token_scaled_fp8_quant; vLLM's own code for other devices in place of its CUDA relu2, "
        "block quantisers and 4-bit kernel; the tiles are those of an H100, loaded without TMA"
    )

    def load(self) -> None:
        if self.simulated:
            _load_without_gpu()
        self._package = import_module(_PACKAGE)
        self._fused_experts = import_module(f"{_PACKAGE}.fused_moe").fused_experts
        self._fp8 = import_module("vllm.model_executor.layers.quantization.utils.fp8_utils")

    def compute(self, op: str, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
        from .vllm_family.weights import expert_map, lay_out

        weights, local = lay_out(tensors, attrs, tokens_need_rows=False), expert_map(tensors, attrs)
        # vLLM chooses between the two block schemes for a whole process, by its GPU and environment.
        powers_of_two = attrs.get("activation_scheme") == "fp8_block_pow2"
        with mock.patch.object(self._fp8, "is_deep_gemm_e8m0_used", return_value=powers_of_two):
            out = self._fused_experts(
                tensors["x"],
                weights.w1,
                weights.w2,
                tensors["weights"],
                tensors["ids"],
                activation=self._package.MoEActivation(_activation(attrs)),
                apply_router_weight_on_input=bool(attrs["weight_on_input"]),
                global_num_experts=-1 if local is None else len(local),
                expert_map=local,
                quant_config=self._quant_config(weights, tensors),
            )
        return {"out": out}

    def _quant_config(self, weights: Weights, tensors: TorchTensors) -> Any:
        config = self._package.config
        given = {"w1_bias": tensors.get("b1"), "w2_bias": tensors.get("b2"), **weights.scales}
        if weights.method.endswith("a16"):
            return getattr(config, f"{weights.method}_moe_quant_config")(
                block_shape=weights.block_shape, **given
            )
        return config.FusedMoEQuantConfig.make(
            None if weights.method == "float" else weights.w1.dtype,
            per_act_token_quant=weights.by_token,
            per_out_ch_quant=weights.by_row,
            block_shape=weights.block_shape,
            **given,
        )


def _activation(attrs: Attrs) -> str:
    if attrs["limit"]:
        return "swiglustep" if attrs["limit_after_activation"] else "swigluoai"
    return f"{attrs['activation']}{'_no_mul' if attrs['gating'] == 'none' else ''}"


@functools.cache
def _load_without_gpu() -> None:
    import torch

    from .vllm_family import stand_ins

    # It warns for each shape that has no tuned tiles.
    logging.getLogger("vllm").setLevel(logging.ERROR)
    # vLLM turns Triton off if it finds no GPU, unless the GPUs are hidden on purpose.
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        platforms: Any = import_module("vllm.platforms")
        platform = platforms.interface.UnspecifiedPlatform
        platform.import_kernels = staticmethod(lambda: None)
        platforms.current_platform = platform()
        import_module(f"{_PACKAGE}.fused_moe")
    platform.get_device_name = staticmethod(lambda device_id=0: "NVIDIA H100 80GB HBM3")
    platform.get_device_capability = staticmethod(
        lambda device_id=0: platforms.interface.DeviceCapability(9, 0)
    )

    def align(ids: Any, _experts: int, block: int, *rest: Any) -> None:
        *buffers, local, _scatter = rest
        stand_ins.align(ids if local is None else local[ids].masked_fill(ids < 0, -1), 0, block, *buffers)

    def gate(name: str, out: Any, z: Any) -> None:
        stand_ins.gate(name, z, out, rounds_activation=True)

    vars(torch.ops._moe_C).update(
        moe_align_block_size=align, moe_sum=lambda terms, out, _ids, _map: stand_ins.add_slots(terms, out)
    )
    vars(torch.ops._C).update(
        {f"{name}_and_mul": functools.partial(gate, name) for name in stand_ins.ACTIVATIONS},
        swigluoai_and_mul=stand_ins.gate_as_gpt_oss,
        static_scaled_fp8_quant=stand_ins.quantize_statically,
        dynamic_per_token_scaled_fp8_quant=stand_ins.quantize_by_token,
    )

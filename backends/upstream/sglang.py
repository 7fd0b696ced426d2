"""`--backend sglang`: SGLang's `fused_experts_impl`. The path for a GPU has never been run."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from moespec.conformance import Attrs
from .vllm_family import FORMAT_LIMITS, GROUPED, LAYER_LIMITS, PLAIN_ACTIVATION, SUPPORTS, FusedMoeBackend

if TYPE_CHECKING:
    from moespec.kernels.tensors import TorchTensors

_PACKAGE = "sglang.srt.layers.moe.moe_runner.triton_utils"
_LAYER_LIMITS = (
    *LAYER_LIMITS,
    f"gating != 'none' or activation in ('silu', 'gelu', 'relu2') and {PLAIN_ACTIVATION}",
    f"gating == 'none' or gating == 'concat' and activation in ('silu', 'gelu', 'gelu_tanh') and "
    f"{PLAIN_ACTIVATION} or activation == 'silu' and limit > 0 and ("
    "up_offset == 1 and limit_after_activation == 0 or "
    "gating == 'concat' and alpha == 1 and up_offset == 0 and (limit_after_activation == 1 or limit == 10))",
    "up_softcap == 0 or gate_softcap > 0",
    # The CUDA activations read 16 bytes at a time. The other forms are torch's.
    "gating == 'none' or gate_softcap > 0 or up_offset == 1 or limit_after_activation == 1 "
    "or I % (4 if dtype(x) == 'float32' else 8) == 0",
)


class SglangBackend(FusedMoeBackend):
    name = "sglang"
    opset = 2
    supports = SUPPORTS
    limits = {
        "Experts": (*_LAYER_LIMITS, "dtype(w1) == dtype(x)"),
        "QuantizedExperts": (
            *_LAYER_LIMITS,
            *FORMAT_LIMITS,
            "weight_type != 'e4m3' or block_rows != 128 or activation_scheme == 'fp8_block'",
            "weight_type != 'int' or block_rows != 128 or H % 128 == I % 128 == 0",
            # Where only the weights are quantised, it documents 16-bit activations.
            f"dtype(x) != 'float32' or weight_type == 'e4m3' or activation_bits == 8 and not {GROUPED}",
            "activation_scheme != 'fp8_token' or H % 4 == I % 4 == 0",
        ),
    }
    install = (
        "pip install --no-deps sglang==1.0.1 && "
        "pip install aiohttp apache-tvm-ffi meteorjson msgspec pybase64 pyzmq requests tqdm"
    )
    stand_ins = (
        "torch for the CUDA helpers moe_align_block_size, moe_sum_reduce, silu_and_mul, silu_and_mul_clamp, "
        "gelu_and_mul and gelu_tanh_and_mul; eager float32 for torch.compile; SGLang's own code for other "
        "devices in place of its CUDA quantisers; the tiles and the server's settings are the default ones"
    )

    def load(self) -> None:
        if self.simulated:
            _load_without_gpu()
        else:
            # The host code reads a server's settings, and this publishes the default ones.
            import_module("sglang.srt.runtime_context").get_context().override_server_args().install()
        self._fused_moe = import_module(f"{_PACKAGE}.fused_moe")

    def compute(self, op: str, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
        from .vllm_family.weights import expert_map, lay_out

        weights, local = lay_out(tensors, attrs, tokens_need_rows=True), expert_map(tensors, attrs)
        ids = tensors["ids"]
        method = {} if weights.method == "float" else {f"use_{weights.method}": True}
        out = self._fused_moe.fused_experts_impl(
            # In place, as its layers call it by default.
            tensors["x"].clone(),
            weights.w1,
            weights.w2,
            tensors["weights"],
            # Its dispatcher makes the ids local.
            ids if local is None else local[ids].masked_fill(ids < 0, -1),
            tensors.get("b1"),
            tensors.get("b2"),
            inplace=True,
            filter_expert=local is not None,
            apply_router_weight_on_input=bool(attrs["weight_on_input"]),
            per_channel_quant=weights.by_row,
            block_shape=weights.block_shape,
            **method,
            **weights.scales,
            **_activation(attrs),
        )
        return {"out": out}


def _activation(attrs: Attrs) -> dict[str, Any]:
    if attrs["gate_softcap"]:
        caps = {"gemm1_alpha": attrs["gate_softcap"], "gemm1_limit": attrs["up_softcap"] or None}
        return {"activation": "situ", **caps}
    if attrs["up_offset"]:
        interleaved = attrs["gating"] == "interleaved"
        return {
            "gemm1_alpha": attrs["alpha"],
            "gemm1_limit": attrs["limit"],
            "gate_up_interleaved": interleaved,
        }
    if attrs["limit"]:
        return {"gemm1_limit" if attrs["limit_after_activation"] else "swiglu_limit": attrs["limit"]}
    return {"activation": attrs["activation"], "is_gated": attrs["gating"] != "none"}


@functools.cache
def _load_without_gpu() -> None:
    from .vllm_family import stand_ins

    # Without a GPU it imports vLLM, if that is there, for helpers that CUDA's path never calls.
    vllm = sys.modules.setdefault("vllm", None)  # type: ignore[arg-type]
    try:
        fused_moe = import_module(f"{_PACKAGE}.fused_moe")
    finally:
        if vllm is None:
            del sys.modules["vllm"]

    def align(ids: Any, _buckets: int, block: int, *rest: Any) -> None:
        stand_ins.align(ids, -1, block, *rest[:3])

    def gate(name: str, z: Any, out: Any, limit: float = float("inf"), **_rows_to_skip: Any) -> None:
        stand_ins.gate(name, z, out, rounds_activation=False, limit=limit)

    def in_float32(compiled: Any) -> Callable[..., Any]:
        """Inductor rounds only the result."""
        return lambda z, *parameters: compiled.__wrapped__(z.float(), *parameters).to(z.dtype)

    # A server's two settings that the host code reads, at their defaults. The real ones need all of SGLang.
    settings = SimpleNamespace(
        moe=SimpleNamespace(enable_fused_moe_sum_all_reduce=False),
        deterministic=SimpleNamespace(enable_deterministic_inference=False),
    )
    compiled = (
        "_swiglu_silu_clamp_mul",
        "swiglu_gpt_oss_sigmoid_alpha",
        "swiglu_no_interleaved_with_alpha_and_limit",
    )
    vars(fused_moe).update(
        {name: in_float32(getattr(fused_moe, name)) for name in compiled}
        | {f"{name}_and_mul": functools.partial(gate, name) for name in stand_ins.ACTIVATIONS},
        _is_cuda=True,
        get_exec=lambda: settings,
        moe_sum_reduce=stand_ins.add_slots,
        moe_sum_reduce_torch_compile=fused_moe.moe_sum_reduce_torch_compile.__wrapped__,
    )
    clamped = import_module("sglang.kernels.ops.activation.silu_and_mul_clamp")
    vars(clamped).update(silu_and_mul_clamp=functools.partial(gate, "silu"))
    vars(import_module(f"{_PACKAGE}.moe_align_block_size")).update(sgl_moe_align_block_size=align)
    tuning = import_module(f"{_PACKAGE}.fused_moe_triton_config")
    vars(tuning).update(get_device_name=lambda: "interpreter", get_exec=lambda: settings)
    # It warns for each shape that this device has no tuned tiles.
    tuning.logger.setLevel(logging.ERROR)

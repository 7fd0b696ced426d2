"""Experts on the model classes behind transformers' experts interface."""

import math
from typing import Any

import torch
from transformers import MixtralConfig, MixtralPreTrainedModel

from moespec.conformance import Attrs
from moespec.kernels.tensors import TorchTensors
from .classes import build

_ACTIVATIONS = {"gelu_tanh": "gelu_pytorch_tanh"}


def resolved(implementation: str | None) -> str:
    """The implementation that a model gets when its user asks for this one."""
    asked: dict[str, Any] = {"experts_implementation": implementation}
    return str(MixtralPreTrainedModel(MixtralConfig(**asked)).config._experts_implementation)


def experts_module(tensors: TorchTensors, attrs: Attrs, implementation: str) -> Any:
    count, hidden, inner = tensors["w2"].shape
    config = _config(attrs, count, hidden, inner) | {"_experts_implementation": implementation}
    arguments = {"layer_idx": 0} if attrs["limit_after_activation"] else {}
    module = build(classes_for(tensors, attrs), count + tensors["ids"].shape[1], config, **arguments)
    module.load_state_dict(_parameters(module, tensors), assign=True)
    return module


def experts(tensors: TorchTensors, attrs: Attrs, implementation: str) -> TorchTensors:
    x, count, module = tensors["x"], len(tensors["w2"]), experts_module(tensors, attrs, implementation)
    # As under expert parallelism, a slot with no expert here has the id after the last, and the weight 0.
    ids = tensors["ids"].long()
    local = tensors["expert_map"].long()[ids] if "expert_map" in tensors else ids - attrs["expert_start"]
    absent = (ids < 0) | (local < 0) | (local >= count)
    module._is_expert_parallel = bool(absent.any())
    return {"out": module(x, local.masked_fill(absent, count), tensors["weights"].masked_fill(absent, 0))}


def classes_for(tensors: TorchTensors, attrs: Attrs) -> tuple[str, ...]:
    """Each stands for the classes of other models that have the same code."""
    biased = "b1" in tensors or "b2" in tensors
    rows = (
        ("gamma" in tensors, "ergo.ErgoExperts"),
        (attrs["gating"] == "none", "nemotron_h.NemotronHExperts"),
        (attrs["gating"] == "interleaved", "gpt_oss.GptOssExperts"),
        (biased, "openai_privacy_filter.OpenAIPrivacyFilterExperts"),
        (attrs["up_offset"], "minimax_m3_vl.MiniMaxM3VLExperts"),
        (attrs["gate_softcap"], "inkling2.Inkling2Experts"),
        (attrs["limit_after_activation"], "step3p7.Step3p7Experts"),
        (attrs["limit"], "deepseek_v4.DeepseekV4Experts"),
        (attrs["activation"] == "gelu_tanh", "gemma4.Gemma4TextExperts"),
        (attrs["activation"] == "silu", "mixtral.MixtralExperts", "aria.AriaExperts"),
        (True, "mixtral.MixtralExperts"),
    )
    return next(tuple(names) for applies, *names in rows if applies)


def _config(attrs: Attrs, count: int, hidden: int, inner: int) -> dict[str, Any]:
    """Under the names of all the classes."""
    activation = _ACTIVATIONS.get(attrs["activation"], attrs["activation"])
    return {
        **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"), count),
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), inner),
        **dict.fromkeys(("hidden_act", "hidden_activation", "mlp_hidden_act"), activation),
        "hidden_size": hidden,
        "moe_latent_size": None,
        "swiglu_alpha": attrs["alpha"],
        "swiglu_limit": attrs["limit"] or math.inf,
        "swiglu_limits": [attrs["limit"]],
        "limit_after_act": bool(attrs["limit_after_activation"]),
        "mlp_gate_softcap": attrs["gate_softcap"],
        "mlp_up_softcap": attrs["up_softcap"],
        "rms_norm_eps": attrs["norm_epsilon"],
    }


def _parameters(module: Any, tensors: TorchTensors) -> TorchTensors:
    parameters = {"post_expert_norm.weight": tensors["gamma"]} if "gamma" in tensors else {}
    for number, name in (("1", "gate_up_proj" if module.has_gate else "up_proj"), ("2", "down_proj")):
        matrices = tensors[f"w{number}"]
        # contiguous() would leave any stride on an axis of one element.
        stored = (
            matrices.mT.clone(memory_format=torch.contiguous_format) if module.is_transposed else matrices
        )
        parameters[name] = stored
        if module.has_bias:
            parameters[f"{name}_bias"] = tensors.get(f"b{number}", matrices.new_zeros(matrices.shape[:2]))
    return parameters

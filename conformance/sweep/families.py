"""What each family's config says of its MoE layer, by ``model_type``.

The rows follow the modelling code of transformers, and tests/export/test_swept_families.py holds them to it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Key:
    """The config's value under the first of ``names`` that is not null. Without a default it is required."""

    names: tuple[str, ...]
    default: Any = None


def _key(*names: str, default: Any = None) -> Key:
    return Key(names, default)


@dataclass(frozen=True, kw_only=True)
class Family:
    """The values of ``experts`` and ``router`` are attributes or `Key`s. None is a router of its own."""

    H: Key = Key(("hidden_size",))
    I: Key = Key(("moe_intermediate_size",))
    E: Key = Key(("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"))
    k: Key = Key(("num_experts_per_tok",))
    dtype: str | None = None
    """For a config that names none."""
    experts: Mapping[str, Any] = field(default_factory=lambda: {"activation": _key("hidden_act")})
    expert_biases: bool = False
    router: Mapping[str, Any] | None
    router_bias: bool | Key = False
    float32_logits: bool = False
    grouped_if: tuple[str, str] | None = None
    """The key and the value without which the config's groups are not used."""
    assumes: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Keys that transformers ignores and a model's own code may read, with the values that the row is for."""


_WHOLE = _key("intermediate_size")
_NORMALIZE = {"normalize": _key("norm_topk_prob")}
_SCALE = {"scale": _key("routed_scaling_factor")}
_GROUPS = {
    "num_groups": _key("n_group", "num_expert_group", default=1),
    "top_groups": _key("topk_group", default=1),
}
_SIGMOID = {"score": "sigmoid", "normalize": 1}
_TOP2 = {**_NORMALIZE, **_SCALE, **_GROUPS, "group_score": "top2_sum"}

_MIXTRAL = Family(I=_WHOLE, router={"normalize": 1})
_QWEN = Family(router=_NORMALIZE)
_QWEN_NORMALIZED = Family(router={"normalize": 1}, assumes={"norm_topk_prob": (True,)})
_OLMOE = Family(I=_WHOLE, router=_NORMALIZE)
_GLM = Family(
    router={**_SIGMOID, **_TOP2},
    router_bias=True,
    float32_logits=True,
    assumes={"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
)
# Its configs have groups by default, so they must state them.
_DEEPSEEK_V3 = replace(
    _GLM, router={**_SIGMOID, **_TOP2, "num_groups": _key("n_group"), "top_groups": _key("topk_group")}
)

FAMILIES = {
    "afmoe": Family(
        router={**_SIGMOID, "scale": _key("route_scale")},
        router_bias=True,
        assumes={"score_func": ("sigmoid",), "route_norm": (True,), "n_group": (1,)},
    ),
    "deepseek_v2": Family(
        router={**_SCALE, **_GROUPS},
        float32_logits=True,
        grouped_if=("topk_method", "group_limited_greedy"),
        assumes={
            "scoring_func": ("softmax",),
            "topk_method": ("greedy", "group_limited_greedy"),
            "norm_topk_prob": (False,),
        },
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "dots1": _GLM,
    "ernie4_5_moe": Family(k=_key("moe_k"), router={"normalize": 1}, router_bias=True, float32_logits=True),
    "exaone_moe": _GLM,
    "flex_olmo": _OLMOE,
    "gemma4_text": Family(
        E=_key("num_experts", default=0),
        k=_key("top_k_experts"),
        experts={"activation": _key("hidden_activation")},
        router=None,
    ),
    "glm4_moe": _GLM,
    "glm4_moe_lite": _GLM,
    "glm4v_moe_text": _GLM,
    "glm_moe_dsa": _GLM,
    "gpt_oss": replace(
        _MIXTRAL,
        dtype="bfloat16",
        experts={
            "gating": "interleaved",
            "alpha": _key("swiglu_alpha", default=1.702),
            "up_offset": 1.0,
            "limit": _key("swiglu_limit", default=7.0),
        },
        expert_biases=True,
    ),
    "granitemoe": _MIXTRAL,
    "granitemoehybrid": _MIXTRAL,
    "granitemoeshared": _MIXTRAL,
    "hunyuan_v1_moe": replace(_MIXTRAL, k=_key("moe_topk"), float32_logits=True),
    "hy_v3": Family(
        router={**_SIGMOID, "scale": _key("router_scaling_factor")}, router_bias=True, float32_logits=True
    ),
    "jamba": Family(I=_WHOLE, router={}),
    "kimi_k2": _DEEPSEEK_V3,
    "kimi_linear": replace(
        _GLM,
        k=_key("num_experts_per_token"),
        router={**_SIGMOID, **_TOP2, "normalize": _key("moe_renormalize")},
        assumes={"moe_router_activation_func": ("sigmoid",)},
    ),
    "kolibri1": Family(
        router={"score": "sigmoid", "bias_on_logits": 1, **_NORMALIZE}, router_bias=True, float32_logits=True
    ),
    "lfm2_moe": Family(
        experts={},
        router={**_SIGMOID, **_NORMALIZE, **_SCALE, "epsilon": 1e-6},
        router_bias=_key("use_expert_bias"),
    ),
    "llama4_text": Family(
        I=_WHOLE,
        experts={"activation": _key("hidden_act"), "weight_on_input": 1},
        router={"score": "sigmoid"},
    ),
    "mellum": _QWEN,
    "mimo_v2_flash": replace(
        _GLM, router={**_SIGMOID, **_TOP2, "scale": _key("routed_scaling_factor", default=1.0)}
    ),
    "minimax": _MIXTRAL,
    "minimax_m2": Family(
        I=_WHOLE,
        router=_SIGMOID,
        router_bias=True,
        assumes={"scoring_func": ("sigmoid",), "use_routing_bias": (True,)},
    ),
    "mistral4": Family(router=_TOP2),
    "mixtral": _MIXTRAL,
    "nemotron_h": replace(
        _GLM,
        H=_key("moe_latent_size", "hidden_size"),
        experts={"activation": _key("mlp_hidden_act"), "gating": "none"},
        assumes={"mlp_bias": (False,)},
    ),
    "olmoe": _OLMOE,
    "phimoe": Family(I=_WHOLE, router=None),
    "qwen2_moe": _QWEN,
    "qwen3_5_moe_text": _QWEN_NORMALIZED,
    "qwen3_moe": _QWEN,
    "qwen3_next": _QWEN,
    "qwen3_vl_moe_text": _QWEN_NORMALIZED,
    "solar_open": _GLM,
}

ACTIVATIONS = {
    **{name: name for name in ("silu", "gelu", "relu", "relu2")},
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
"""From the names of transformers to those of the specification."""

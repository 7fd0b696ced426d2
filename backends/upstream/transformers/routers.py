"""TopKRouter on the routers of transformers' model classes."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from moespec.conformance import Attrs
from moespec.kernels.tensors import TorchTensors
from .classes import build

_BIAS_NAMES = ("e_score_correction_bias", "expert_bias")
_PLAIN_SOFTMAX = (
    "mixtral.MixtralTopKRouter",
    "qwen3_moe.Qwen3MoeTopKRouter",
    "gpt_oss.GptOssTopKRouter",
    "granitemoe.GraniteMoeTopKRouter",
)
_GROUPED_SIGMOID = "deepseek_v3.DeepseekV3TopkRouter"


class _GivenLogits(TorchFunctionMode):
    """A router starts with a projection, and the operator after it. Its result is the logits, in its dtype.

    Multiplying by an identity matrix would spread a logit of -inf over its row, as NaN.
    """

    def __init__(self, logits: torch.Tensor) -> None:
        super().__init__()
        self.logits = logits

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.linear:
            return self.logits.to(args[0].dtype, copy=True)
        return func(*args, **(kwargs or {}))


def route(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    logits = tensors["logits"]
    tokens, count = logits.shape
    router = build(classes_for(tensors, attrs), count + attrs["k"], _config(tensors, attrs))

    # A class holds its bias, or takes it with the call. The hash router looks its ids up by token.
    bias = tensors.get("bias", torch.zeros(count))
    values = dict.fromkeys(_BIAS_NAMES, bias) | {"input_ids": torch.arange(tokens)}
    if "given_ids" in tensors:
        values["tid2eid"] = tensors["given_ids"]
    for name, held in router.state_dict().items():
        if (value := values.get(name.rpartition(".")[2])) is not None:
            held.copy_(value)
    passed = {name: values[name] for name in values.keys() & inspect.signature(router.forward).parameters}

    with _GivenLogits(logits):
        _, weights, ids = router(logits.new_zeros(tokens, 1), **passed)
    return {"ids": ids.int(), "weights": weights.float()}


def classes_for(tensors: TorchTensors, attrs: Attrs) -> tuple[str, ...]:
    """Each stands for the classes of other models that have the same code.

    Those with an epsilon of 1e-20 also take calls without one, as the specification lets them.
    """
    sigmoid, biased, grouped = attrs["score"] == "sigmoid", "bias" in tensors, attrs["num_groups"] > 1
    normalize = attrs["normalize"]
    plain = attrs["scale"] == 1 and not (attrs["epsilon"] or grouped)
    rows = (
        ("given_ids" in tensors, "deepseek_v4.DeepseekV4HashRouter"),
        (attrs["bias_on_logits"], "kolibri1.Kolibri1TopKRouter"),
        (
            attrs["score"] == "sqrt_softplus",
            "deepseek_v4.DeepseekV4TopKRouter",
            "inkling2.Inkling2TopKRouter",
        ),
        (math.isclose(attrs["epsilon"], 1e-6, rel_tol=1e-6), "lfm2_moe.Lfm2MoeTopKRouter"),
        (sigmoid and grouped, _GROUPED_SIGMOID, "axk2.AXK2TopkRouter"),
        (sigmoid and normalize and plain, "minimax_m2.MiniMaxM2TopKRouter"),
        (sigmoid, _GROUPED_SIGMOID),
        (biased and normalize, "ernie4_5_moe.Ernie4_5_MoeTopKRouter"),
        (biased, "longcat_flash.LongcatFlashTopkRouter"),
        (plain and normalize, *_PLAIN_SOFTMAX),
        (plain, "qwen3_moe.Qwen3MoeTopKRouter"),
        (normalize or attrs["group_score"] == "top2_sum", "mistral4.Mistral4TopkRouter"),
        (True, "deepseek_v2.DeepseekV2TopkRouter"),
    )
    return next(tuple(names) for applies, *names in rows if applies)


def _config(tensors: TorchTensors, attrs: Attrs) -> dict[str, Any]:
    """Under the names of all the classes."""
    tokens, count = tensors["logits"].shape
    return {
        **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), count),
        "hidden_size": 1,
        "vocab_size": tokens,
        "zero_expert_num": 0,
        "num_experts_per_tok": attrs["k"],
        "scoring_func": attrs["score"].replace("_", ""),
        "norm_topk_prob": bool(attrs["normalize"]),
        "moe_norm_min": 1e-12,
        "routed_scaling_factor": attrs["scale"],
        "use_expert_bias": "bias" in tensors,
        "topk_method": "group_limited_greedy" if attrs["num_groups"] > 1 else "greedy",
        "n_group": attrs["num_groups"],
        "topk_group": attrs["top_groups"],
    }

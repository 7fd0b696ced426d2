"""Each row of the sweep's families against the MoE block that transformers builds from the same config."""

import importlib
import json
import re

import numpy as np
import pytest

from moespec import reference
from moespec.conformance.sweep.config import read_layer
from moespec.conformance.sweep.families import FAMILIES

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# Each value differs from every default, so that a row which reads the wrong key cannot pass.
SETTINGS = {
    "hidden_size": 32,
    "intermediate_size": 20,
    "moe_intermediate_size": 12,
    "moe_latent_size": None,
    **dict.fromkeys(("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"), 12),
    **dict.fromkeys(
        ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts"), 3
    ),
    **dict.fromkeys(("n_group", "num_expert_group"), 4),
    "topk_group": 2,
    "n_shared_experts": 1,
    **dict.fromkeys(("routed_scaling_factor", "route_scale", "router_scaling_factor"), 1.75),
    "swiglu_limit": 1.5,
    "hidden_act": "gelu",
}
VARIANTS = [
    {"norm_topk_prob": False, "moe_renormalize": False, "topk_method": "group_limited_greedy"},
    {"norm_topk_prob": True, "topk_method": "greedy", "use_expert_bias": False},
]
BLOCK = re.compile(r"(SparseMo[eE]Block|Mo[eE]|GptOssMLP)$")
BUILT_AS = {"kimi_k2": "deepseek_v3"}


def build(kind, variant):
    """The config, and the block. Where the router is the family's own, the experts alone."""
    config = transformers.CONFIG_MAPPING[BUILT_AS.get(kind, kind)]()
    stored = config.to_dict()
    for key, value in (SETTINGS | variant).items():
        if key in stored and value in FAMILIES[kind].assumes.get(key, [value]):
            setattr(config, key, value)
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    pattern = re.compile("Experts$") if FAMILIES[kind].router is None else BLOCK
    (name,) = filter(pattern.search, vars(module))
    config._experts_implementation = "eager"
    block = getattr(module, name)(config, *[0] * (kind == "hunyuan_v1_moe")).eval()
    return config.to_dict() | {"model_type": kind}, block


@pytest.mark.parametrize("variant", VARIANTS, ids=["first", "second"])
@pytest.mark.parametrize("kind", FAMILIES)
@torch.no_grad()
def test_a_family_computes_what_its_row_says(kind, variant, tmp_path):
    torch.manual_seed(0)
    config, block = build(kind, variant)
    (tmp_path / "config.json").write_text(json.dumps(config))
    layer = read_layer(str(tmp_path), dtype="float32")
    tensors = dict([*block.named_parameters(), *block.named_buffers()])
    for name, tensor in tensors.items():
        tensor.normal_(std=0 if "shared" in name else 0.3)

    def find(pattern):
        found = [
            each.numpy()
            for name, each in tensors.items()
            if re.search(pattern, name) and "shared" not in name
        ]
        return found[0] if found else None

    x = torch.randn(40, layer.H)
    if layer.router is None:
        ids, weights = torch.rand(40, layer.E).topk(layer.k)[::-1]
        expected, routed = block(x, ids, weights), {"ids": ids.int().numpy(), "weights": weights.numpy()}
    else:
        expected = block(x[None])
        expected = expected[0] if isinstance(expected, tuple) else expected
        logits = x.numpy() @ find(r"(gate|router|wg)\.weight").T
        logits += 0 if (offsets := find(r"router\.bias")) is None else offsets
        bias = find("e_score_correction_bias|expert_bias")
        assert layer.router_bias == (bias is not None)
        inputs = {"logits": logits, **({"bias": bias.reshape(-1)} if layer.router_bias else {})}
        routed = reference("TopKRouter", inputs, layer.attrs("TopKRouter"))
    held = {
        "w1": find("up_proj$"),
        "w2": find("down_proj$"),
        "b1": find("up_proj_bias"),
        "b2": find("down_proj_bias"),
    }
    if kind in ("gpt_oss", "llama4_text"):
        held |= {name: held[name].swapaxes(1, 2) for name in ("w1", "w2")}
    held = {name: each for name, each in held.items() if each is not None}
    assert {name: ("float32", each.shape) for name, each in held.items()} == layer.weights
    out = reference("Experts", {"x": x.numpy(), **routed, **held}, layer.attrs("Experts"))["out"]
    np.testing.assert_allclose(out, expected.reshape(40, -1).numpy(), rtol=1e-4, atol=1e-4)

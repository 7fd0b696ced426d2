"""From a config to a layer, and the configs and layers that are refused."""

import json
import sys
import types
from pathlib import Path

import pytest

from moespec import MoespecError
from moespec.conformance.sweep.config import read_layer
from moespec.conformance.sweep.families import FAMILIES
from moespec.conformance.sweep.layer import Layer
from support.sweeps import GPTQ, TINY, tiny_model

MODELS = Path(__file__).parents[2] / "benchmarks" / "models"
INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel", "group_size": None}
A8 = {**INT8, "strategy": "token", "dynamic": True}


def compressed(*groups, **more):
    named = {str(number): {"targets": ["Linear"], **group} for number, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, **more}


def test_a_shard_of_deepseek_v3():
    layer = read_layer(str(MODELS / "deepseek-v3.json"), expert_shard=(2, 32), tensor_parallel=2)
    assert (layer.name, layer.untested_format, layer.logits) == ("deepseek-v3", "FP8", "float32")
    assert layer.weights == {"w1": ("bfloat16", (8, 2048, 7168)), "w2": ("bfloat16", (8, 7168, 1024))}
    assert layer.attrs("Experts") == {"activation": "silu", "expert_start": 8, "num_experts": 256}
    groups = {"num_groups": 8, "top_groups": 4, "group_score": "top2_sum"}
    assert layer.attrs("TopKRouter") == {"k": 8, "score": "sigmoid", "normalize": 1, "scale": 2.5, **groups}


def test_the_page_lists_every_family():
    page = (MODELS.parents[1] / "docs" / "real-models.md").read_text()
    assert [kind for kind in FAMILIES if f"`{kind}`" not in page] == []


def test_a_nested_config_saved_by_an_editor(tmp_path):
    text = TINY | {"torch_dtype": None, "dtype": None}
    outer = {"model_type": "other", "dtype": "float16", "quantization_config": GPTQ, "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(outer, indent=1), "utf-8-sig", newline="\r\n")
    layer = read_layer(str(tmp_path / "config.json"))
    assert (layer.name, layer.dtype, layer.op, layer.E) == (tmp_path.name, "float16", "QuantizedExperts", 16)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (GPTQ, {"bits": 4, "block_size": 32}),
        (GPTQ | {"bits": 8, "group_size": -1, "desc_act": True}, {"bits": 8, "block_size": 0}),
        (GPTQ | {"sym": False}, "int4 with zero points"),
        (GPTQ | {"desc_act": True}, "int4 with scattered groups"),
        (GPTQ | {"bits": 3}, "int3 in blocks of 32"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}, "int4 with zero points"),
        (compressed({"weights": INT4}, ignore=["re:.*shared_experts.*"]), {"bits": 4, "block_size": 32}),
        (
            compressed({"weights": INT8, "input_activations": A8}),
            {"bits": 8, "block_size": 0, "activation_bits": 8},
        ),
        (compressed({"weights": INT4, "input_activations": A8}), "int4 with a quantisation of activations"),
        (
            compressed({"weights": INT8}, {"weights": INT4, "targets": ["re:.*experts.*"]}),
            {"bits": 4, "block_size": 32},
        ),
        (compressed({"weights": INT8 | {"type": "float"}}), "FP8"),
    ],
)
def test_formats(tmp_path, settings, expected):
    layer = read_layer(tiny_model(tmp_path, quantization_config=settings))
    if isinstance(expected, str):
        assert (layer.op, layer.untested_format[: len(expected)]) == ("Experts", expected)
    else:
        assert (layer.experts, layer.untested_format) == ({"activation": "silu", **expected}, "")


def test_a_format_in_a_file_of_its_own(tmp_path):
    folder = tiny_model(tmp_path)
    Path(folder, "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert read_layer(folder).untested_format == "NVFP4 of ModelOpt"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "dbrx"}, "the family 'dbrx' is not known"),
        ({"model_type": "deepseek_v3", "routed_scaling_factor": 2.5}, "lacks n_group"),
        ({"model_type": None}, "no model_type"),
        (
            {
                "model_type": "llama",
                "moe_intermediate_size": None,
                "num_experts": 0,
                "num_experts_per_tok": 0,
            },
            "dense",
        ),
        ({"num_experts": 1}, "dense model"),
        ({"norm_topk_prob": None}, "lacks norm_topk_prob"),
        ({"torch_dtype": None}, "add --dtype"),
        ({"torch_dtype": "float64"}, "'float64' is not one of"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "its scoring_func is 'softmax'"),
        ({"num_experts": [16, 32]}, "its layers differ"),
        ({"num_experts_per_tok": 17}, "chooses 17 experts a token"),
        ({"hidden_size": "64"}, "not of type 'integer'"),
        ({"hidden_size": 10**9}, "greater than the maximum"),
        ({"hidden_size": 16384, "moe_intermediate_size": 65536}, "96 GiB of weights, and the limit is 40"),
        ({"model_type": "glm4_moe", "routed_scaling_factor": 1e300}, "TopKRouter.C5"),
        ({"text_config": 3}, "wrong type"),
        ({"quantization_config": {"quant_method": "gguf"}}, "its quant_method is 'gguf'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "lacks 'bits'"),
        ({"quantization_config": GPTQ | {"group_size": 128}}, "QuantizedExperts.C"),
        ({"quantization_config": compressed({"weights": INT4}, {"weights": INT8})}, "no one group"),
        ({"quantization_config": compressed({"weights": INT4}, ignore=["re:.*experts"])}, "under 'ignore'"),
    ],
)
def test_refusals(tmp_path, changes, words):
    with pytest.raises(MoespecError, match=words):
        read_layer(tiny_model(tmp_path, **changes))


def test_experts_in_a_nested_config_are_not_called_dense(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "dbrx", "ffn_config": {"moe_num_experts": 16}}')
    with pytest.raises(MoespecError, match="'dbrx' is not known"):
        read_layer(str(tmp_path))


@pytest.mark.parametrize(
    "changes",
    [
        {"expert_shard": [3, 2]},
        {"expert_shard": [1, 5]},
        {"tensor_parallel": 3},
        {"E": 2**20},
        {"experts": {"bits": 5}},
        {"experts": {"bits": 4, "block_size": "32"}},
        {"experts": {"limit": "high"}},
        {"experts": {"expert_start": 3}},
        {"router": {"k": 2**20}},
    ],
)
def test_a_doctored_layer_is_refused(tmp_path, changes):
    layer = read_layer(tiny_model(tmp_path))
    assert Layer.from_json(layer.to_json() | {"H": 64.0}).signature("Experts", 1) == layer.signature(
        "Experts", 1
    )
    with pytest.raises(MoespecError):
        Layer.from_json(layer.to_json() | changes)


def test_weights_that_the_memory_cannot_hold_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=30 << 30))
    with pytest.raises(MoespecError, match=r"need 42.0 GiB .* --expert-shard"):
        read_layer(str(MODELS / "deepseek-v3.json")).require_memory(copies=2)


def test_a_hub_id_fetches_only_configs(tmp_path, monkeypatch):
    asked, folder = [], Path(tiny_model(tmp_path))

    def download(model, file):
        asked.append(file)
        return (folder / file).resolve(strict=True)

    hub = types.SimpleNamespace(hf_hub_download=download, EntryNotFoundError=FileNotFoundError)
    for module in ("huggingface_hub", "huggingface_hub.errors"):
        monkeypatch.setitem(sys.modules, module, hub)
    assert read_layer("owner/name").name == "owner/name"
    assert asked == ["config.json", "quantize_config.json", "hf_quant_config.json"]
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(MoespecError, match="pip install huggingface_hub"):
        read_layer("owner/name")
    with pytest.raises(MoespecError, match="neither a folder"):
        read_layer("./owner/name")

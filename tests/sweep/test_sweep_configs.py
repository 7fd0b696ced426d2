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
from moespec.spec.weight_formats import weight_format
from support.pages import VECTORS
from support.sweeps import FP8, GPTQ, TINY, tiny_model

MODELS = Path(__file__).parents[2] / "benchmarks" / "models"
INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel", "group_size": None}
A8 = {**INT8, "strategy": "token", "dynamic": True}


def compressed(*groups, **more):
    named = {str(number): {"targets": ["Linear"], **group} for number, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, **more}


def test_a_shard_of_deepseek_v3():
    layer = read_layer(str(MODELS / "deepseek-v3.json"), expert_shard=(2, 32), tensor_parallel=2)
    assert (layer.name, layer.untested_format, layer.logits) == ("deepseek-v3", "", "float32")
    assert layer.weights == {
        "w1": ("uint8", (8, 2048, 7168)),
        "s1": ("float32", (8, 16, 56)),
        "w2": ("uint8", (8, 7168, 1024)),
        "s2": ("float32", (8, 56, 8)),
    }
    attrs = layer.attrs("QuantizedExperts")
    assert (attrs["activation_scheme"], attrs["expert_start"], attrs["num_experts"]) == ("fp8_block", 8, 256)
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


def format_of(layer):
    """The weights, their block, the scales, the activations, and what is left untested."""
    attrs, parts = layer.experts, []
    if layer.op == "QuantizedExperts":
        form = weight_format(attrs)
        parts = [form.name, form.block_columns, layer.scales, layer.zero_points and "zeros"]
        parts += [attrs.get("activation_scheme"), attrs.get("activation_bits") and "a8"]
    return " ".join(
        str(each) for each in (*parts, layer.untested_format and f"[{layer.untested_format}]") if each
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (GPTQ, "int4 32 float16"),
        (GPTQ | {"bits": 8, "group_size": -1, "desc_act": True}, "int8 float16"),
        (GPTQ | {"sym": False}, "int4 32 float16 zeros"),
        (GPTQ | {"desc_act": True}, "[int4 weights with scattered groups (act-order)]"),
        (GPTQ | {"bits": 3}, "[int3 weights in blocks of 32]"),
        (compressed({"weights": INT4}, ignore=["re:.*shared_experts.*"]), "int4 32 bfloat16"),
        (compressed({"weights": INT8, "input_activations": A8}), "int8 bfloat16 a8"),
        (
            compressed({"weights": INT4, "input_activations": A8}),
            "int4 32 bfloat16 [int8_token activations]",
        ),
        (compressed({"weights": INT8}, {"weights": INT4, "targets": ["re:.*experts.*"]}), "int4 32 bfloat16"),
        (compressed({"weights": INT8 | {"type": "float"}}), "fp8_row bfloat16"),
        (
            compressed({"weights": INT4 | {"type": "float", "num_bits": 6}}),
            "[weights of the kind 'float 6 group 32']",
        ),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8_tensor float32 fp8_static"),
        (FP8 | {"expert_dtype": "fp4"}, "mxfp4 32 uint8 [fp8 activations]"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "[MIXED_PRECISION weights]"),
    ],
)
def test_formats(tmp_path, settings, expected):
    assert format_of(read_layer(tiny_model(tmp_path, quantization_config=settings))) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "awq": "int4 64 float16 zeros",
        "ct_fp8_block": "fp8_block 128 bfloat16 fp8_block",
        "ct_fp8_channel": "fp8_row bfloat16 fp8_token",
        "ct_fp8_tensor": "fp8_tensor bfloat16 fp8_static",
        "ct_int4_zero_points": "int4 32 bfloat16 zeros",
        "ct_mxfp4": "mxfp4 32 uint8",
        "ct_nvfp4": "nvfp4 16 float8_e4m3fn nvfp4",
        "fp8_block_partial": "fp8_block 128 float32 fp8_block",
        "fp8_block_ue8m0": "fp8_block 128 uint8 fp8_block_pow2",
        "gpt_oss_mxfp4": "mxfp4 32 uint8",
        "modelopt_nvfp4": "nvfp4 16 float8_e4m3fn nvfp4",
    }.items(),
)
def test_configs_that_each_formats_own_package_wrote(name, expected):
    if not (VECTORS / "checkpoints").is_dir():
        pytest.skip("MOESPEC_UPSTREAM_VECTORS names no folder")
    assert format_of(read_layer(str(VECTORS / "checkpoints" / name))) == expected


@pytest.mark.parametrize(
    ("part", "expected"),
    [("weights", "fp8_block 128 float32 [fp8_block activations]"), ("none", "[fp8_block weights]")],
)
def test_a_part_of_the_format(tmp_path, part, expected):
    assert format_of(read_layer(tiny_model(tmp_path, quantization_config=FP8), quantization=part)) == expected


def test_a_format_in_a_file_of_its_own(tmp_path):
    folder = tiny_model(tmp_path)
    Path(folder, "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A16_NVFP4"}}')
    assert format_of(read_layer(folder)) == "nvfp4 16 float8_e4m3fn"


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
        {"experts": {"bits": 4, "weight_type": "e4m3"}},
        {"experts": {"bits": 8}, "scales": "uint8"},
        {"experts": {"norm_epsilon": 1.0}},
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
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=20 << 30))
    with pytest.raises(MoespecError, match=r"need 21.0 GiB .* --expert-shard"):
        read_layer(str(MODELS / "deepseek-v3.json")).require_memory(copies=2)


def test_a_container_has_less_memory_than_its_host(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000\n")
    monkeypatch.setattr("moespec.conformance.machine._CONTAINER_LIMIT", tmp_path / "memory.max")
    with pytest.raises(MoespecError, match=r"0.0 GiB are free"):
        read_layer(tiny_model(tmp_path)).require_memory(copies=2)


def test_a_block_of_three_axes_is_refused(tmp_path):
    with pytest.raises(MoespecError, match="cannot be tested"):
        read_layer(tiny_model(tmp_path, quantization_config=FP8 | {"weight_block_size": [1, 128, 128]}))


def test_a_config_past_its_limit(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate((32 << 20) + 1)
    with pytest.raises(MoespecError, match="more than its limit of 33,554,432"):
        read_layer(str(tmp_path))


def test_a_hub_id_fetches_only_configs(tmp_path, monkeypatch):
    asked, folder = [], Path(tiny_model(tmp_path))

    def download(model, file):
        asked.append(file)
        return (folder / file).resolve(strict=True)

    hub = types.SimpleNamespace(hf_hub_download=download, EntryNotFoundError=FileNotFoundError)
    for module in ("huggingface_hub", "huggingface_hub.errors"):
        monkeypatch.setitem(sys.modules, module, hub)
    assert read_layer("owner/name").name == "owner/name"
    assert asked == ["config.json", "quantize_config.json", "hf_quant_config.json", "quant_config.json"]
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(MoespecError, match="pip install huggingface_hub"):
        read_layer("owner/name")
    with pytest.raises(MoespecError, match="neither a folder"):
        read_layer("./owner/name")

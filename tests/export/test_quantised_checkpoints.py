"""Exporting quantised checkpoints."""

import json
from functools import partial as writing

import numpy as np
import onnx
import onnxruntime
import pytest

import moespec
from moespec.generation import TextModel
from support.pages import VECTORS
from support.split_models import split_logits

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from moespec.exporter import loading, stock  # noqa: E402
from moespec.exporter.meter import silent  # noqa: E402
from moespec.exporter.twin import Twin  # noqa: E402
from support import quantised_checkpoints as write  # noqa: E402
from support.quantised_checkpoints import arguments, compressed, write_checkpoint  # noqa: E402
from support.quantised_layouts import FP8, GPTQ  # noqa: E402
from support.tiny_models import VOCABULARY, compare, tiny_model  # noqa: E402

IDS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 24))
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
FP8_ROWS = writing(write.fp8, block=(1, 0), scale="weight_scale")


def error(logits, expected):
    return np.abs(np.asarray(logits) - np.asarray(expected)).max() / np.abs(np.asarray(expected)).max()


def errors_of(folder, reference):
    """With our kernels, and without."""
    expected = reference(torch.tensor(IDS)).logits
    decoders = (TextModel(folder, kernels=kernels).decoder(len(IDS)) for kernels in (True, False))
    return [error(decoder.step(IDS, keep=0), expected) for decoder in decoders]


def logits_as_read(folder, ids=IDS):
    """From torch, with the weights that an export would store. It is far quicker than an export."""
    source, notes = str(folder), []
    outline, quantization = loading.load_outline(source, False), loading.load_quantization(source)
    twin = Twin(loading.load_weights(source, outline, quantization, None, notes, silent))
    with torch.no_grad(), twin.with_weights():
        return twin.model(torch.tensor(ids), use_cache=False).logits, "\n".join(notes)


def test_a_checkpoint_of_many_formats_is_kept(tmp_path, caplog):
    """The experts differ, and so do the other layers. Experts 3 and 4 have two formats, and 5 floats too."""
    schemes = {
        r"experts\.0\.|q_a_proj": (
            arguments("float", 8, "block", [128, 128]),
            writing(FP8_ROWS, block=(128, 128)),
        ),
        r"experts\.1\.|shared_experts\.up": (
            arguments("float", 4, "tensor_group", 16),
            writing(write.nvfp4, modelopt=False),
        ),
        r"experts\.([27]\.|5\.gate)|shared_experts\.gate": (arguments("float", 4, "group", 32), write.mxfp4),
        r"experts\.3\.up|kv_b_proj": (arguments("int", 8, "channel"), write.plain_integers),
        r"experts\.4\.down|embed_tokens|mlp\.gate\b": (arguments("float", 8, "channel"), FP8_ROWS),
        r"experts\.[34]\.|o_proj|lm_head": (
            arguments("int", 4, "group", 32, symmetric=False),
            writing(write.packed_integers, symmetric=False),
        ),
    }
    settings = compressed(*(([f"re:.*({name})"], each[0]) for name, each in schemes.items()))
    model = tiny_model("deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0, moe_intermediate_size=160)
    extras = {"model.layers.0.self_attn.k_scale": torch.ones(1)}
    writers = {name: each[1] for name, each in schemes.items()}
    reference = write_checkpoint(model, tmp_path / "in", settings, writers, extras)

    report = moespec.export(tmp_path / "in", tmp_path / "out", activations="float32")
    assert max(errors_of(report.folder, reference)) < 1e-5
    assert error(split_logits(report.folder, 3, IDS), reference(torch.tensor(IDS)).logits) < 1e-5
    assert "so rank 0 holds them all" in caplog.text
    manifest = report.manifest
    assert (
        manifest.experts
        == "fp8_block and fp8_row and int4 and int8 and mxfp4 and nvfp4 and bfloat16 and float32"
    )
    assert (manifest.activations, manifest.quantized_by) == ("float32", "compressed-tensors")
    nodes = [
        node.op_type for node in onnx.load(report.folder / "model.onnx", load_external_data=False).graph.node
    ]
    counts = map(nodes.count, ("QuantizedExperts", "Experts", "MatMulNBits", "QuantizedRaggedMatMul"))
    assert list(counts) == [3, 1, 2, 4 + 7]
    assert "Left out their scales: 5" in str(report)
    assert "as they are: 2, such as" in str(report)
    assert "quantization_config" not in json.loads((report.folder / "config.json").read_text())
    assert "keeps those weights' values" in (report.folder / "README.md").read_text()


def test_gpt_oss_is_kept_with_int8_activations(tmp_path):
    """Its experts are square, so that a missing transposition passes every check of shapes."""
    model = tiny_model("gpt_oss", intermediate_size=64, num_hidden_layers=1, layer_types=["full_attention"])
    reference = write_checkpoint(
        model, tmp_path / "in", {"quant_method": "mxfp4"}, {"experts": write.gpt_oss}
    )
    report = moespec.export(tmp_path / "in", tmp_path / "out")
    with_kernels, without = errors_of(report.folder, reference)
    assert without < 1e-5 < with_kernels < 0.05
    assert (report.manifest.experts, report.manifest.activations) == ("mxfp4", "int8")


def test_integers_are_right_where_constants_are_not_folded(tmp_path, monkeypatch):
    """The self-check of a large export folds none, and nor does a session without optimisations."""
    monkeypatch.setattr(stock, "_MOST_FOLDED_BYTES", 0)
    model = tiny_model("mixtral", num_hidden_layers=1, num_local_experts=2)
    reference = write_checkpoint(model, tmp_path / "in", AWQ, {"experts|self_attn": write.awq})
    report = moespec.export(tmp_path / "in", tmp_path / "out", genai=False)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(report.folder / "model.onnx", options)
    assert compare(reference, session)["cached decode"] < 1e-5
    assert (
        1e-4
        < compare(reference, onnxruntime.InferenceSession(report.folder / "model.onnx"))["cached decode"]
        < 0.1
    )


def test_act_order_is_refused_early_but_can_be_quantised_again(tmp_path, command):
    source, model = tmp_path / "in", tiny_model("mixtral", num_hidden_layers=1, num_local_experts=2)
    writers = {"experts|self_attn": writing(write.gptq, scattered=True)}
    reference = write_checkpoint(model, source, GPTQ | {"desc_act": True}, writers)
    options = "--quantize", "int8", "--activations", "float32", "--no-genai"
    status, report, _ = command("export", source, tmp_path / "out", *options)
    assert (status, "rounds its weights twice" in report) == (0, True)
    assert max(errors_of(tmp_path / "out", reference)) < 0.05
    readme = (tmp_path / "out" / "README.md").read_text()
    assert "rounded a second time.\nAll activations are float32." in readme

    (source / "model.safetensors").unlink()
    with pytest.raises(moespec.MoespecError, match=r"\(act-order\).*--dtype float32"):
        moespec.export(source, tmp_path / "refused")


def test_the_formats_own_packages_agree():
    folders = [path.parent for path in sorted((VECTORS / "checkpoints").glob("*/expected.npz"))]
    if not folders:
        pytest.skip("the checkpoints that other packages wrote are not here")
    for folder in folders:
        expected = np.load(folder / "expected.npz")
        assert error(logits_as_read(folder, expected["input_ids"])[0], expected["logits"]) < 1e-5, folder.name


@pytest.mark.parametrize(
    ("family", "settings", "writer"),
    [
        ("granitemoe", compressed((["Linear"], arguments("float", 8, "channel"))), FP8_ROWS),
        ("glm4_moe", FP8, write.fp8),
        ("qwen3_next", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, write.nvfp4),
        ("qwen2_moe", AWQ, write.awq),
    ],
)
def test_other_families(family, settings, writer, tmp_path):
    reference = write_checkpoint(
        tiny_model(family), tmp_path, settings, {r"(_proj|_linear|qkvz)\.weight": writer}
    )
    assert error(logits_as_read(tmp_path)[0], reference(torch.tensor(IDS)).logits) < 1e-5


@pytest.mark.parametrize(
    ("file", "document", "writer"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, write.nvfp4),
        ("hf_quant_config.json", {"quant_algo": "NVFP4", "ignore": ["lm_head"]}, write.nvfp4),
        ("quantize_config.json", {"bits": 4, "group_size": 32}, write.gptq),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, write.awq),
    ],
)
def test_a_format_in_a_file_of_its_own(file, document, writer, tmp_path):
    reference = write_checkpoint(tiny_model("mixtral"), tmp_path, None, {"experts": writer})
    with pytest.raises(moespec.MoespecError, match="experts"):
        logits_as_read(tmp_path)
    (tmp_path / file).write_text(json.dumps(document), "utf-8-sig")
    assert error(logits_as_read(tmp_path)[0], reference(torch.tensor(IDS)).logits) < 1e-5


@pytest.mark.parametrize(("bias", "is_accepted"), [(0, True), (1, False)])
def test_only_a_bias_of_zeros_is_passed_over(bias, is_accepted, tmp_path):
    extras = {"model.layers.0.block_sparse_moe.experts.1.w1.bias": torch.full((32,), float(bias))}
    reference = write_checkpoint(tiny_model("mixtral"), tmp_path, GPTQ, {"experts": write.gptq}, extras)
    if is_accepted:
        assert error(logits_as_read(tmp_path)[0], reference(torch.tensor(IDS)).logits) < 1e-5
    else:
        with pytest.raises(moespec.MoespecError, match=r"does not use, such as .*\.bias"):
            logits_as_read(tmp_path)


def test_a_layer_for_multi_token_prediction_need_not_make_sense(tmp_path):
    extras = {
        "model.layers.2.eh_proj.weight": torch.ones(4, 4),
        "model.layers.2.self_attn.o_proj.weight": torch.ones(4, 4).to(torch.float8_e4m3fn),
    }
    write_checkpoint(tiny_model("deepseek_v3"), tmp_path, FP8, {"_proj": write.fp8}, extras)
    assert "multi-token prediction: 2" in logits_as_read(tmp_path)[1]


def test_a_scale_that_changes_the_product_is_not_dropped(tmp_path):
    writers = {"o_proj": writing(write.fp8, pre_quant_scale=np.ones(64, np.float32))}
    write_checkpoint(tiny_model("mixtral"), tmp_path, FP8, writers)
    with pytest.raises(moespec.MoespecError, match="pre_quant_scale"):
        logits_as_read(tmp_path)


def test_a_model_that_was_loaded_quantised_is_refused(tmp_path):
    model = tiny_model("mixtral")
    model.config.quantization_config = FP8
    with pytest.raises(moespec.MoespecError, match=r"loaded quantised \(fp8\); pass its folder"):
        moespec.export(model, tmp_path)

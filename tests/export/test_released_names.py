"""Released checkpoints whose type or whose tensors' names transformers does not take as they are."""

import re

import pytest

import moespec

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from safetensors.torch import load_file, save_file  # noqa: E402

from moespec.exporter import loading  # noqa: E402
from support.reading import opened  # noqa: E402
from support.tiny_models import tiny_config, tiny_model  # noqa: E402

OWN_CODE = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}


def assert_has_the_matrices_of(model, folder, **trust):
    matrices = opened(folder, **trust)[0].matrices
    assert any(matrix.ndim == 3 for matrix in matrices.values())
    assert all(torch.equal(matrix.read(), model.get_parameter(name)) for name, matrix in matrices.items())


@pytest.mark.parametrize("trust", [False, True])
def test_kimi_k2_is_read_as_deepseek_v3(trust, tmp_path, edit):
    """Its tokenizer needs trust, which must not bring in the model's own code. That is not even here."""
    model = tiny_model("deepseek_v3")
    model.save_pretrained(tmp_path)
    edit(tmp_path / "config.json", model_type="kimi_k2", auto_map=OWN_CODE)
    assert_has_the_matrices_of(model, tmp_path, trust_remote_code=trust)


def test_kimi_k25_names_a_class_that_transformers_spells_otherwise(tmp_path, edit):
    text = tiny_config("deepseek_v3").to_dict() | {"model_type": "kimi_k2"}
    transformers.Kimi_K25Config(vision_config={"num_hidden_layers": 1}).save_pretrained(tmp_path)
    names = {"architectures": ["KimiK25ForConditionalGeneration"], "auto_map": OWN_CODE}
    edit(tmp_path / "config.json", text_config=text, **names)
    assert type(loading.load_outline(str(tmp_path), False)) is transformers.Kimi_K25ForConditionalGeneration


def test_a_tensor_for_each_expert_in_a_family_that_is_saved_in_stacks(tmp_path):
    """There are over ten experts, so that their order as numbers is not that as text."""
    model, file, tensors = tiny_model("gemma4_text", num_experts=12), tmp_path / "model.safetensors", {}
    model.save_pretrained(tmp_path)
    for name, tensor in load_file(file).items():
        if match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            parts = match[2].split("_")
            for expert, matrix in enumerate(tensor):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    tensors[f"{match[1]}.{expert}.{part}_proj.weight"] = rows.clone()
        else:
            tensors[name] = tensor.clone()
    save_file(tensors, file)
    assert_has_the_matrices_of(model, tmp_path)

    del tensors["model.layers.0.experts.11.up_proj.weight"]
    save_file(tensors, file)
    with pytest.raises(moespec.MoespecError, match="one part has 11 experts"):
        opened(tmp_path)

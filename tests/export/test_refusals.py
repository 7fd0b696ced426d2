"""Bad input gets one line, and leaves nothing behind."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import moespec

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from safetensors.torch import load_file, save_file  # noqa: E402

from moespec.exporter import chatter, pipeline  # noqa: E402
from moespec.exporter.room import Room  # noqa: E402
from moespec.exporter.tokenizer import find_tokenizer  # noqa: E402
from support.tiny_models import tiny_model  # noqa: E402


def refused(source, tmp_path, match, **options):
    with pytest.raises(moespec.MoespecError, match=match) as caught:
        moespec.export(source, tmp_path / "new" / "out", **options)
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "new").exists()


def edited(checkpoint, tmp_path, **settings):
    folder = shutil.copytree(checkpoint, tmp_path / "checkpoint")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


def test_a_dense_model_is_refused_before_its_weights_are_read(tmp_path):
    transformers.LlamaConfig(num_hidden_layers=1).save_pretrained(tmp_path / "dense")
    refused(tmp_path / "dense", tmp_path, "LlamaForCausalLM is a dense model")


def test_what_the_opset_cannot_express_is_named(tmp_path):
    refused(tiny_model("mixtral", hidden_act="mish"), tmp_path, "MixtralExperts.*Mish")


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_experts_without_a_width(tmp_path):
    refused(tiny_model("mixtral", intermediate_size=0), tmp_path, "the experts of MixtralExperts are empty")


def test_what_is_not_a_language_model(tmp_path):
    refused(object(), tmp_path, "expected a transformers model")
    refused(tiny_model("mixtral").model, tmp_path, "not a causal language model")
    refused(tmp_path / "no" / "such" / "folder", tmp_path, "neither a folder nor a model")
    refused(tmp_path, tmp_path, "has no config.json")


def test_a_name_that_transformers_does_not_know(checkpoint, tmp_path):
    refused(edited(checkpoint, tmp_path, hidden_act="SILU"), tmp_path, "'SILU' is unknown")


def test_a_damaged_checkpoint(checkpoint, tmp_path):
    folder = edited(checkpoint, tmp_path, num_hidden_layers=2)
    refused(folder, tmp_path, "lacks .* of its weights")
    (folder / "model.safetensors").write_bytes(b"cut short")
    refused(folder, tmp_path, "cannot load")


def with_weights(checkpoint, tmp_path, extra):
    """`extra` gives more weights, from those that the checkpoint has."""
    folder = edited(checkpoint, tmp_path)
    weights = load_file(folder / "model.safetensors")
    more = {name: tensor.clone() for name, tensor in extra(weights).items()}
    save_file(weights | more, folder / "model.safetensors", {"format": "pt"})
    return folder


def second_layer(weights):
    return {
        name.replace("layers.0.", "layers.1."): each for name, each in weights.items() if "layers." in name
    }


def loaded(folder, tokenizer=None):
    """The stage of an export that reads the checkpoint."""
    with chatter.noted(notes := []):
        weighted, tokenizer = pipeline._load(str(folder), tokenizer, False, notes, Room(folder), print)
    return weighted.model, tokenizer, notes


@pytest.mark.parametrize(
    ("extra", "name"),
    [
        (second_layer, "model.layers.1."),
        (lambda _: {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "q_proj.bias"),
    ],
)
def test_weights_that_nothing_uses(checkpoint, tmp_path, extra, name):
    refused(with_weights(checkpoint, tmp_path, extra), tmp_path, f"does not use, such as .*{name}")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (
            ["model.layers.1.eh_proj.weight", "model.layers.1.input_layernorm.weight"],
            "multi-token prediction: 2,",
        ),
        (["mtp.fc.weight"], "multi-token prediction: 1, such as mtp.fc.weight"),
        (["model.visual.merger.weight"], "images or audio"),
        (["model.layers.0.self_attn.rotary_emb.inv_freq"], "rotary frequencies"),  # transformers hides this
    ],
)
def test_known_extras_are_left_out_and_named(checkpoint, tmp_path, names, words):
    *_, [note] = loaded(with_weights(checkpoint, tmp_path, lambda _: dict.fromkeys(names, torch.ones(4))))
    assert words in note


def test_weights_of_the_wrong_shape_are_named(checkpoint, tmp_path):
    refused(edited(checkpoint, tmp_path, vocab_size=300), tmp_path, r"weight is \[257, 64\].* \[300, 64\]")
    tiny_model("mixtral", num_hidden_layers=1).save_pretrained(tmp_path / "mixtral")
    odd = {"model.layers.0.block_sparse_moe.experts.3.w2.weight": torch.ones(5, 5)}
    folder = with_weights(tmp_path / "mixtral", tmp_path / "odd", lambda _: odd)
    refused(folder, tmp_path, r"down_proj do not fit together: .*\[5, 5\]")


def test_a_warning_while_loading_is_reported(checkpoint, tmp_path):
    folder = with_weights(checkpoint, tmp_path, lambda _: {"lm_head.weight": torch.ones(257, 64)})
    *_, [note] = loaded(folder)
    assert re.match("Warning while loading: .*tie", note)


@pytest.mark.parametrize(
    ("name", "change", "match"),
    [
        ("generation_config.json", lambda _: '{"eos_token_id": [0, 7],}', "is not JSON at line 1"),
        ("generation_config.json", lambda _: "", "is not JSON"),
        ("generation_config.json", lambda _: '{"eos_token_id": "7"}', "eos_token_id must be"),
        ("config.json", lambda text: text[:-5], "is not JSON"),
        ("config.json", lambda text: "\ufeff" + text, "byte order mark"),
        ("tokenizer_config.json", lambda text: "\ufeff" + text, "byte order mark.*--no-tokenizer"),
        ("tokenizer.json", lambda text: "\ufeff" + text, "byte order mark"),
        ("tokenizer.json", lambda text: "version https://git-lfs.github.com/spec/v1", "is not JSON"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(checkpoint, tmp_path, name, change, match):
    path = edited(checkpoint, tmp_path) / name
    path.write_text(change(path.read_text("utf-8")), "utf-8")
    refused(path.parent, tmp_path, f"/{name}.*{match}")


@pytest.mark.parametrize(
    ("name", "mebibytes"),
    [
        ("config.json", 32),
        ("generation_config.json", 1),
        ("quantize_config.json", 32),
        ("tokenizer.json", 128),
        ("merges.txt", 128),
        ("chat_template.jinja", 1),
    ],
)
def test_a_file_past_its_limit_or_a_pipe_is_not_read(checkpoint, tmp_path, name, mebibytes):
    with (path := edited(checkpoint, tmp_path) / name).open("ab") as file:
        file.truncate((mebibytes << 20) + 1)
    refused(path.parent, tmp_path, f"/{name} has .* more than its limit of {mebibytes << 20:,}")
    path.unlink()
    os.mkfifo(path)
    refused(path.parent, tmp_path, f"/{name} is not a regular file")


def test_a_model_that_was_loaded_without_its_end_tokens(checkpoint, tmp_path):
    folder = edited(checkpoint, tmp_path)
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 7],}')
    refused(
        transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path, "generation_config.json is not"
    )


def test_a_byte_order_mark_that_transformers_would_silently_misread(checkpoint, tmp_path):
    folder = edited(checkpoint, tmp_path)
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 7]}', "utf-8-sig")
    (folder / "chat_template.jinja").write_text("Hello", "utf-8-sig")
    model, tokenizer, _ = loaded(folder)
    assert (model.generation_config.eos_token_id, tokenizer.chat_template) == ([0, 7], "Hello")


def test_a_chat_template_is_never_lost(checkpoint, tmp_path):
    folder = edited(checkpoint, tmp_path)
    (folder / "chat_template.jinja").write_text("Hello", "utf-16")
    refused(folder, tmp_path, "chat_template.jinja is not UTF-8")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text('{"chat_template": "Hello"}')
    assert find_tokenizer(str(folder), trust_remote_code=False, offline=True).chat_template == "Hello"


def test_a_tokenizer_that_does_not_load_gives_its_cause(checkpoint, tmp_path, edit):
    folder = edited(checkpoint, tmp_path)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "tokenizer.json").unlink()
    refused(folder, tmp_path, "the tokenizer of .*serialization file.*--no-tokenizer")
    (folder / "config.json").rename(tmp_path / "config.json")
    edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    with pytest.raises(moespec.MoespecError, match="no vocabulary"):
        find_tokenizer(str(folder), trust_remote_code=False, offline=True)
    (tmp_path / "config.json").rename(folder / "config.json")
    edit(
        folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]}
    )
    refused(folder, tmp_path, "the tokenizer of .* needs code of its own.*--trust-remote-code")
    assert not (tmp_path / "ran").exists()
    assert loaded(folder, tokenizer=False)[1] is None


def test_a_model_that_cannot_be_traced_prints_no_graph(tmp_path, capfd):
    model = tiny_model("mixtral", num_hidden_layers=1)
    model.model.embed_tokens.register_forward_hook(lambda module, ids, x: x if x.sum() > 0 else -x)
    refused(model, tmp_path, "torch cannot trace MixtralForCausalLM")
    assert capfd.readouterr() == ("", "")


def test_remote_code_is_not_run(checkpoint, tmp_path):
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = edited(checkpoint, tmp_path, model_type="own", auto_map=classes)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    refused(folder, tmp_path, "--trust-remote-code")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"dtype": "float64"}, "dtype must be"),
        ({"activations": "fp8"}, "activations must be"),
        ({"quantize": "int3"}, "quantize must be"),
        ({"quantize": "int8", "block_size": 48}, "block size must be"),
        ({"block_size": 32}, "only when quantising"),
    ],
)
def test_bad_options(checkpoint, tmp_path, options, match):
    refused(checkpoint, tmp_path, match, **options)


def test_the_self_check_stops_a_wrong_graph(checkpoint, tmp_path, monkeypatch):
    describe = pipeline.describe

    def mistaken(module):
        return dataclasses.replace(describe(module), attrs={"activation": "gelu"})

    monkeypatch.setattr(pipeline, "describe", mistaken)
    refused(checkpoint, tmp_path, "disagrees with the torch model")


def test_the_self_check_sees_a_fault_that_rounded_activations_would_hide(checkpoint, tmp_path, monkeypatch):
    describe = pipeline.describe

    def mistaken(module):
        layer = describe(module)
        return dataclasses.replace(layer, attrs=layer.attrs | {"alpha": 1.1})

    monkeypatch.setattr(pipeline, "describe", mistaken)
    refused(checkpoint, tmp_path, "where 0.001 is allowed", quantize="int4")


def test_a_missing_extra(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from moespec.cli.main import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", program, "export", "a", tmp_path / "out"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (
        2,
        "moespec: exporting needs torch: pip install '.[export]' in the checkout\n",
    )

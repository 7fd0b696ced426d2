"""Bad input gets one line, and leaves nothing behind."""

import dataclasses
import errno
import json
import shutil
import subprocess
import sys

import pytest

import moespec

pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from moespec.exporter import pipeline, staging  # noqa: E402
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


def test_what_is_not_a_language_model(tmp_path):
    refused(object(), tmp_path, "expected a transformers model")
    refused(tiny_model("mixtral").model, tmp_path, "not a causal language model")
    refused(tmp_path / "no" / "such" / "folder", tmp_path, "neither a folder nor a model")
    refused(tmp_path, tmp_path, "has no config.json")


def test_a_quantised_checkpoint(checkpoint, tmp_path):
    folder = edited(checkpoint, tmp_path, quantization_config={"quant_method": "mxfp4"})
    refused(folder, tmp_path, r"already quantised \(mxfp4\)")


def test_a_damaged_checkpoint(checkpoint, tmp_path):
    folder = edited(checkpoint, tmp_path, num_hidden_layers=2)
    refused(folder, tmp_path, "lacks .* of its weights")
    (folder / "model.safetensors").write_bytes(b"cut short")
    refused(folder, tmp_path, "cannot load")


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


def test_an_export_is_not_overwritten_unasked(checkpoint, exported):
    with pytest.raises(moespec.MoespecError, match="--overwrite"):
        moespec.export(checkpoint, exported)
    with pytest.raises(moespec.MoespecError, match="the checkpoint itself"):
        moespec.export(checkpoint, checkpoint, overwrite=True)


def test_a_full_disk_leaves_the_earlier_export_whole(checkpoint, exported, tmp_path, monkeypatch):
    def fill_the_disk(model, stage, *_):
        (stage / "model.onnx.data").write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pipeline, "_write_graph", fill_the_disk)
    refused(checkpoint, tmp_path, "cannot write .*No space left")
    before = {path: path.read_bytes() for path in exported.iterdir()}
    with pytest.raises(moespec.MoespecError, match="No space left"):
        moespec.export(checkpoint, exported, overwrite=True)
    assert {path: path.read_bytes() for path in exported.iterdir()} == before


def test_overwriting_removes_the_earlier_export_and_nothing_else(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "out")
    (folder / "notes.txt").write_text("mine")
    with staging.staged(folder, overwrite=True) as stage:
        for name in ("model.onnx", "moespec.json"):
            (stage / name).write_text("new")
    contents = {path.name: path.read_text() for path in folder.iterdir()}
    assert contents == {"model.onnx": "new", "moespec.json": "new", "notes.txt": "mine"}


def test_overwriting_replaces_a_folder_of_chat_templates(tmp_path):
    for text in ("old", "new"):
        with staging.staged(tmp_path, overwrite=True) as stage:
            (stage / "templates").mkdir()
            for name in ("model.onnx", "moespec.json", "templates/rag.jinja"):
                (stage / name).write_text(text)
    assert (tmp_path / "templates" / "rag.jinja").read_text() == "new"


def test_what_a_killed_export_left_is_removed_but_not_a_running_one(checkpoint, tmp_path):
    (tmp_path / ".unfinished-killed").mkdir()
    with staging.staged(tmp_path, overwrite=False) as stage:
        with pytest.raises(moespec.MoespecError, match="another export is writing"):
            moespec.export(checkpoint, tmp_path)
        assert list(tmp_path.iterdir()) == [stage]
        for name in ("model.onnx", "moespec.json"):
            (stage / name).touch()


def test_a_missing_extra(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from moespec.cli.main import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", program, "export", "a", tmp_path / "out"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (
        2,
        "moespec: exporting needs torch: pip install 'moespec[export]'\n",
    )

"""`moespec lower`."""

import errno
import shutil
import sys

import numpy as np
import onnx
import pytest

import moespec
from moespec.cli.main import main
from support.bodies import random_call, run_stock

INPUTS, ATTRS = random_call("Experts")
FEEDS = {name: INPUTS[name] for name in ("x", "ids", "weights")}


@pytest.fixture
def lower(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["moespec", "lower", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().err

    return call


def save(folder, **options):
    folder.mkdir(exist_ok=True)
    model = moespec.make_model("Experts", INPUTS, ATTRS, constants=["w1", "w2", "b1", "b2"])
    options = {"save_as_external_data": True, "size_threshold": 0, "location": "weights"} | options
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def assert_runs(path):
    expected = moespec.reference("Experts", INPUTS, ATTRS)["out"]
    np.testing.assert_allclose(run_stock(path, FEEDS)["out"], expected, atol=1e-5)


def contents(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def test_beside_the_model_the_weights_are_shared(lower, tmp_path):
    save(tmp_path)
    assert lower(tmp_path, tmp_path / "plain.onnx") == (0, "")
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "weights", "plain.onnx"}
    assert_runs(tmp_path / "plain.onnx")


@pytest.mark.parametrize(
    "options", [{}, {"all_tensors_to_one_file": False}, {"save_as_external_data": False}], ids=str
)
def test_elsewhere_the_result_stands_alone(lower, tmp_path, options):
    assert lower(save(tmp_path / "in", **options), tmp_path / "out" / "plain.onnx") == (0, "")
    shutil.rmtree(tmp_path / "in")
    assert_runs(tmp_path / "out" / "plain.onnx")


@pytest.mark.parametrize("existing", ["plain.onnx", "plain.onnx.data"])
def test_only_overwrite_replaces_a_file(lower, tmp_path, existing):
    model = save(tmp_path / "in")
    (tmp_path / existing).write_text("mine")
    code, message = lower(model, tmp_path / "plain.onnx")
    assert (code, (tmp_path / existing).read_text()) == (2, "mine")
    assert "--overwrite" in message
    assert lower(model, tmp_path / "plain.onnx", "--overwrite") == (0, "")
    assert_runs(tmp_path / "plain.onnx")


def test_in_place(lower, tmp_path):
    model = save(tmp_path)
    assert lower(model, model, "--overwrite") == (0, "")
    assert_runs(model)


def test_even_overwrite_spares_the_weights_of_the_model(lower, tmp_path):
    model = save(tmp_path)
    before = contents(tmp_path)
    code, message = lower(model, tmp_path / "weights", "--overwrite")
    assert (code, contents(tmp_path)) == (2, before)
    assert "holds weights" in message


def test_a_full_disk_leaves_the_old_result(lower, tmp_path, monkeypatch):
    model = save(tmp_path / "in")
    lower(model, tmp_path / "plain.onnx")
    before = contents(tmp_path)

    def fill_the_disk(source, target, advance):
        target.write(source.read_bytes()[:8])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("moespec.spec.onnx.files.append_file", fill_the_disk)
    code, message = lower(model, tmp_path / "plain.onnx", "--overwrite")
    assert (code, contents(tmp_path)) == (2, before)
    assert "No space left" in message


def point_outside(model):
    proto = onnx.load(model, load_external_data=False)
    shutil.copy(model.parent / "weights", model.parent.parent / "other")
    proto.graph.initializer[0].external_data[0].value = "../other"
    model.write_bytes(proto.SerializeToString())


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda model: model.unlink(), "does not exist"),
        (lambda model: model.write_text("not a model"), "not an ONNX model"),
        (lambda model: model.write_text(""), "no graph"),
        (lambda model: model.with_name("weights").unlink(), "is missing"),
        (lambda model: model.with_name("weights").write_text("x"), "cut short"),
        (point_outside, "outside the model's folder"),
    ],
)
def test_a_damaged_model_gets_one_line_and_no_output(lower, tmp_path, damage, words):
    model = save(tmp_path / "in")
    damage(model)
    code, message = lower(model, tmp_path / "out" / "plain.onnx")
    assert (code, message.count("\n")) == (2, 1)
    assert words in message
    assert not (tmp_path / "out").exists()

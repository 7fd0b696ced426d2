import numpy as np
import onnx
import pytest

import moespec
from support.blocks import programs
from support.pages import ROOT


def run_program_of(page, heading=None):
    exec(programs(ROOT / page, heading)[0], names := {"__name__": "program"})
    return names


@pytest.mark.filterwarnings("ignore::moespec.conformance.ConformanceWarning")
def test_the_first_programs_choose_the_two_best_experts():
    by_reference = run_program_of("docs/python.md")["outputs"]["weights"]
    by_evaluator = run_program_of("docs/python.md", "The Python functions")["weights"]
    np.testing.assert_allclose([by_reference[0], by_evaluator[0]], [[0.6439, 0.2369]] * 2, atol=1e-4)


@pytest.mark.filterwarnings("error")
def test_the_implementation_in_the_specification_conforms():
    names = run_program_of("spec/README.md")
    np.testing.assert_allclose(
        names["combine"](**names["inputs"])["out"], names["expected"]["out"], atol=2e-3
    )


def test_the_program_that_draws_cases(capsys):
    assert run_program_of("docs/cases.md")["ranks"][0]["x"].ndim == 2
    assert "/opset2" in capsys.readouterr().out


@pytest.mark.parametrize("heading", ["Loading it", "With moespec.session"])
def test_the_programs_that_load_the_library(heading):
    assert run_program_of("docs/onnxruntime.md", heading)["session"].get_outputs()[0].name == "ids"


def test_the_program_that_attaches_bodies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(
        moespec.make_model("TopKRouter", {"logits": np.ones((1, 4), np.float32)}, {"k": 2}), "model.onnx"
    )
    run_program_of("docs/python.md", "Running without the library")
    assert [function.name for function in onnx.load("portable.onnx").functions] == ["TopKRouter"]


def test_the_program_in_torch(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    run_program_of("docs/torch.md")
    assert [node.op_type for node in onnx.load("layer.onnx").graph.node if node.domain] == [
        "TopKRouter",
        "Experts",
    ]

import re

import numpy as np
import onnx
import pytest

import moespec
from support.pages import ROOT


def run_program_of(page, heading=""):
    text = (ROOT / page).read_text("utf-8")
    program = re.findall(r"```python\n(.*?)```", text[text.index(heading) :], re.DOTALL)[0]
    exec(program, names := {"__name__": "program"})
    return names


@pytest.mark.filterwarnings("ignore::moespec.conformance.ConformanceWarning")
def test_the_first_programs_choose_the_two_best_experts():
    assert run_program_of("docs/python.md")["weights"][0] == pytest.approx([0.6439, 0.2369], abs=1e-4)


@pytest.mark.parametrize("heading", ["## Loading it", "## With moespec.session"])
def test_the_programs_that_load_the_library(heading):
    assert run_program_of("docs/onnxruntime.md", heading)["session"].get_outputs()[0].name == "ids"


def test_the_program_that_attaches_bodies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(
        moespec.make_model("TopKRouter", {"logits": np.ones((1, 4), np.float32)}, {"k": 2}), "model.onnx"
    )
    run_program_of("docs/python.md", "## Running without the library")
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

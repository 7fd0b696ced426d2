import re

import numpy as np
import onnx
import pytest

import moespec
from support.pages import ROOT


def run_program_of(page):
    [program] = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    exec(program, {"__name__": "program"})
    return program


@pytest.mark.filterwarnings("ignore::moespec.conformance.ConformanceWarning")
@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_program_checks_itself(page):
    assert "assert" in run_program_of(page)


def test_the_program_that_attaches_bodies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(
        moespec.make_model("TopKRouter", {"logits": np.ones((1, 4), np.float32)}, {"k": 2}), "model.onnx"
    )
    run_program_of("docs/standard-onnx.md")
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

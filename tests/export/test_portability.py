"""An export in onnxruntime alone. .ci/check-oldest runs one on the oldest onnxruntime."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from moespec.generation import Decoder, TextModel
from moespec.spec.onnx.graphs import nodes
from support.blocks import programs
from support.pages import ROOT


@pytest.fixture(scope="module")
def session(exported):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(exported / "model.onnx", options)


def step(session, cached=0, **changes):
    feeds = {"input_ids": [[5, 9]], "position_ids": [[0, 1]], "attention_mask": [[1, 1]]} | changes
    held = np.zeros((1, 2, cached, 16), np.float32)
    cache = {f"past_key_values.0.{kind}": held for kind in ("key", "value")}
    return session.run(["logits"], {name: np.int64(value) for name, value in feeds.items()} | cache)[0]


def test_loading_prints_nothing(exported, capfd):
    onnxruntime.InferenceSession(exported / "model.onnx")
    assert capfd.readouterr() == ("", "")


def test_attention_is_fused_with_the_inputs_of_older_releases(exported):
    for name in ("model.onnx", "genai.onnx"):
        graph = onnx.load(exported / name, load_external_data=False).graph
        assert {len(node.input) for node in nodes(graph) if node.op_type == "GroupQueryAttention"} == {11}


def test_logits_to_keep_is_optional(session):
    np.testing.assert_allclose(step(session, logits_to_keep=[1]), step(session)[:, 1:], atol=1e-5)
    assert step(session, logits_to_keep=[0]).shape == step(session).shape == (1, 2, 257)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"input_ids": [[5, 257]]}, "a token id is outside the vocabulary of 257"),
        ({"input_ids": [[-1, 9]]}, "a token id is outside"),
        ({"position_ids": [[1499, 1500]]}, "a position is outside the 1500"),
        ({"position_ids": [[-1, 0]]}, "a position is outside"),
        ({"attention_mask": [[1, 2]]}, "attention_mask holds something other"),
        ({"attention_mask": [[1, 1, 1]]}, "attention_mask must have a column"),
        ({"cached": 3, "position_ids": [[3, 4]]}, "attention_mask must have a column"),
        ({"cached": 3, "position_ids": [[3, 4]], "attention_mask": [[1] * 4]}, "attention_mask must have a"),
        ({"logits_to_keep": [-1]}, "logits_to_keep is negative"),
    ],
)
def test_the_graph_refuses_bad_input(session, changes, words):
    with pytest.raises(Exception, match=f"bad input: {words}"):
        step(session, **changes)


def test_the_last_token_and_position_pass_and_so_does_any_position_of_padding(session):
    assert np.isfinite(step(session, input_ids=[[0, 256]], position_ids=[[1498, 1499]])).all()
    assert np.isfinite(step(session, attention_mask=[[0, 1]], position_ids=[[-1, 0]])).all()


@pytest.mark.parametrize("in_place", [True, False])
def test_a_batch_goes_on_by_several_tokens(exported, session, torch_model, in_place):
    import torch

    ids, mask = np.arange(1, 25).reshape(2, 12), np.arange(12) >= np.array([[0], [3]])
    decoder = Decoder(session, TextModel(exported).manifest.in_place_states * in_place, batch=2)
    steps = [slice(0, 5), slice(5, 9), slice(9, 10), slice(10, 12)]
    got = np.hstack([decoder.step(ids[:, new], mask[:, new], keep=0) for new in steps])
    for row, real in enumerate(mask):
        np.testing.assert_allclose(
            got[row, real], torch_model(torch.tensor(ids[None, row, real])).logits[0], atol=1e-4
        )


def test_the_documented_programs_run(checkpoint, copy, torch_model, monkeypatch):
    import torch

    monkeypatch.chdir(copy.rename(copy.with_name("out")).parent)
    names = {}
    for program in programs(ROOT / "docs" / "generate.md"):
        exec(program, names)
    expected = torch_model.generate(torch.tensor([[5, 9, 2]]), max_new_tokens=8)
    assert names["tokens"] == expected[0].tolist()


def test_the_readme_of_the_folder_loads_the_kernels(exported):
    [program] = [each for each in programs(exported / "README.md") if "InferenceSession" in each]
    exec(program.replace("FOLDER", str(exported)), names := {})
    assert step(names["session"]).shape == (1, 2, 257)


def test_moespec_never_loads_the_library_in_the_folder(copy):
    program = (
        "from moespec.generation import TextModel; model = TextModel('.'); model.decoder().step([[1]])\n"
    )
    program += "import psutil; print(*(each.path for each in psutil.Process().memory_maps()), sep='\\n')"
    mapped = subprocess.check_output([sys.executable, "-c", program], cwd=copy, text=True).splitlines()
    libraries = [path for path in mapped if "libmoespec" in path]
    assert (copy / "libmoespec.so").is_file()
    assert libraries
    assert str((copy / "libmoespec.so").resolve()) not in libraries

"""Every later version must run what an earlier one exported. Never edit these archives; add new ones.

Each holds exports of one tiny random granitemoe, and `expected.npz`: token ids, the logits that torch gives
with the weights as each export stores them, and the text that transformers generates.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import moespec
from moespec.generation import Generation, TextModel

FROZEN = Path(__file__).parents[1] / "frozen" / "exports"
# Quantised exports round their activations, in ways that differ between kernels and processors.
TOLERANCES = {"bfloat16-no-fuse": 1e-4, "bfloat16": 1e-4, "int8": 0.05, "int4": 0.05}
# The first with GroupQueryAttention's `query_seqlens` that these were run on.
FUSED_ATTENTION_SINCE = (1, 32)


@pytest.fixture(scope="module", params=["0.1.0"])
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    shutil.unpack_archive(FROZEN / f"{request.param}.zip", folder)
    return folder


@pytest.fixture(params=TOLERANCES)
def folder(request, release):
    installed = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    if "no-fuse" not in request.param and installed < FUSED_ATTENTION_SINCE:
        pytest.skip("this onnxruntime is older than the one that the export was made for")
    return release / request.param


def assert_gives_the_logits(model, folder):
    """Over a padded prompt, then through the cache."""
    expected = np.load(folder.parent / "expected.npz")
    ids, mask, decoder = expected["ids"], expected["mask"], model.decoder(batch=2)
    steps = [slice(0, 9), slice(9, 10), slice(10, 12)]
    got = np.concatenate([decoder.step(ids[:, new], mask[:, new], keep=0) for new in steps], axis=1)[
        mask == 1
    ]
    logits = expected[folder.name][mask == 1]
    errors = np.linalg.norm(got - logits, axis=1) / np.linalg.norm(logits, axis=1)
    # Rounding changes the routing of a token now and then.
    assert np.quantile(errors, 0.75 if folder.name.startswith("int") else 1) < TOLERANCES[folder.name]


@pytest.mark.parametrize("kernels", [True, False])
def test_it_runs(folder, kernels):
    assert_gives_the_logits(TextModel(folder, threads=1, kernels=kernels), folder)


def test_it_lowers(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "lowered")
    lowered = moespec.lower(onnx.load(copy / "model.onnx", load_external_data=False))
    assert "ai.moespec" not in {node.domain for node in (*lowered.graph.node, *lowered.functions)}
    onnx.save(lowered, copy / "model.onnx")
    assert_gives_the_logits(TextModel(copy, threads=1, kernels=False), folder)


def test_it_passes_the_check(folder):
    result = subprocess.run(
        [sys.executable, "-m", "moespec", "check", folder], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "moespec nodes: 4, problems: 0\n")


def test_it_generates_the_same_text(release):
    pytest.importorskip("tokenizers")
    expected, model = np.load(release / "expected.npz"), TextModel(release / "bfloat16-no-fuse", threads=1)
    run = Generation(model.vocabulary.encode(str(expected["prompt"])))
    text = "".join(model.vocabulary.stream(run.prompt, model.tokens(run, len(expected["tokens"]))))
    assert (run.tokens, text) == (expected["tokens"].tolist(), str(expected["text"]))

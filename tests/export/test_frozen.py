"""Every later version must run what an earlier one exported. Never edit these archives; add new ones.

Each holds exports of tiny random models, and `expected.npz`: token ids, the logits of each export, and the
text that transformers generates. tests/frozen/write.py says where they come from.
"""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

import moespec
from moespec.generation import Generation, TextModel
from moespec.runtime.folder import read_manifest, write_manifest
from moespec.runtime.integrity import digest
from support.frozen import logits_of, unpacked
from support.runner import moespec as command

# Each release's exports. The first has a tokenizer, and generates what transformers does.
EXPORTS = {
    "0.1.0": ["bfloat16-no-fuse", "bfloat16", "int8", "int4"],
    "0.2.0": ["bfloat16", "recurrent", "mxfp4", "int4"],
}
# These round their activations, in ways that differ between kernels and processors.
QUANTISED = ("int8", "int4", "mxfp4")
# The fused attention of 0.1.0 has GroupQueryAttention's `query_seqlens`, which older onnxruntime lacks.
QUERY_SEQLENS_SINCE = (1, 32)


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return {release: unpacked("exports", release, tmp_path_factory.mktemp("frozen")) for release in EXPORTS}


@pytest.fixture(params=[(release, name) for release in EXPORTS for name in EXPORTS[release]], ids="-".join)
def folder(request, releases):
    release, name = request.param
    installed = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    if release == "0.1.0" and "no-fuse" not in name and installed < QUERY_SEQLENS_SINCE:
        pytest.skip("this onnxruntime is older than the one that the export was made for")
    return releases[release] / name


def assert_gives_the_logits(model, folder):
    expected = np.load(folder.parent / "expected.npz")
    real = expected["mask"] == 1
    got, logits = logits_of(model, expected["ids"], expected["mask"])[real], expected[folder.name][real]
    errors = np.linalg.norm(got - logits, axis=1) / np.linalg.norm(logits, axis=1)
    # Rounding changes the routing of a token now and then.
    share, tolerance = (0.75, 0.05) if folder.name in QUANTISED else (1, 1e-4)
    assert np.quantile(errors, share) < tolerance


@pytest.mark.parametrize("kernels", [True, False])
def test_it_runs(folder, kernels):
    assert_gives_the_logits(TextModel(folder, threads=1, kernels=kernels), folder)


def test_it_lowers(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "lowered")
    lowered = moespec.lower(onnx.load(copy / "model.onnx", load_external_data=False))
    assert "ai.moespec" not in {node.domain for node in (*lowered.graph.node, *lowered.functions)}
    onnx.save(lowered, copy / "model.onnx")
    if (manifest := read_manifest(copy)).digests:
        manifest.digests["model.onnx"] = digest(copy / "model.onnx")
        write_manifest(copy, manifest)
    assert_gives_the_logits(TextModel(copy, threads=1, kernels=False), folder)


def test_it_passes_the_check(folder):
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    ours = sum(node.domain == "ai.moespec" for node in graph.node)
    ran = command("check", folder)
    assert ours >= 4
    assert (ran.status, ran.out) == (0, f"moespec nodes: {ours}, problems: 0\n")


@pytest.mark.parametrize("release", EXPORTS)
def test_it_generates_the_same_text(releases, release):
    pytest.importorskip("tokenizers")
    expected = np.load(releases[release] / "expected.npz")
    model = TextModel(releases[release] / EXPORTS[release][0], threads=1)
    run = Generation(model.vocabulary.encode(str(expected["prompt"])))
    text = "".join(model.vocabulary.stream(run.prompt, model.tokens(run, len(expected["tokens"]))))
    assert (run.tokens, text) == (expected["tokens"].tolist(), str(expected["text"]))


def test_a_quantised_export_generates_from_the_command_line(releases):
    pytest.importorskip("tokenizers")
    ran = command("generate", releases["0.2.0"] / "int4", "Hello", "--max-new-tokens", 8, "--threads", 1)
    assert (ran.status, bool(ran.out.strip()), "8 tokens" in ran.err) == (0, True, True), ran

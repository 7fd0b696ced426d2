import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from moespec.bench import onnx_contenders, timing
from moespec.bench.layer import FORMATS, SHAPES, Layer
from moespec.bench.results import Results
from moespec.cli.commands.bench import command
from moespec.errors import MoespecError
from moespec.runtime.library import library_path

GGML = "MOESPEC_GGML_LIBRARY"


def bench(*arguments):
    # In a process of its own, because it pins its threads.
    return subprocess.run(
        [sys.executable, "-m", "moespec", "bench", *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {GGML: ""},
    )


def test_a_run_checks_and_times_every_contender(tmp_path):
    formats = ["float16", "int4", "int8-float"]
    options = ["--shape=tiny", "--tokens=3", "--threads=1", "--seconds=0", f"--json={tmp_path / 'out.json'}"]
    copy, junk = shutil.copy(library_path(), tmp_path / "copy.so"), tmp_path / "junk.so"
    junk.write_text("no library")
    options += ["--beside=nvfp4", f"--library={copy}", f"--library={junk}"]
    result = bench(*options, *(f"--format={name}" for name in formats))
    assert result.returncode == 0, result.stderr
    cells = Results.read(tmp_path / "out.json").cells
    assert [cell.format for cell in cells] == formats
    for cell in cells:
        # An older QMoE takes no int8 activations.
        is_left_out = cell.format == "int4" and "Not timed: ort-qmoe in int4" in result.stdout
        peers = set(() if is_left_out else FORMATS[cell.format].peers) - {"ggml"}
        assert set(cell.seconds) == {"moespec", *peers}
        assert {name: len(times) for name, times in cell.beside.items()} == {"nvfp4": 5, str(copy): 5}
        assert cell.errors[str(copy)] == cell.errors["moespec"]
        assert all(len(times) == 5 for times in cell.seconds.values())
        assert cell.errors["moespec"] < (0.03 if FORMATS[cell.format].int8_activations else 1e-5)
        assert is_left_out or f"{cell.format}: " in result.stdout
    assert f"Not timed: ggml in int4, as {GGML}" in result.stdout
    assert f"Not timed: {junk} in int4" in result.stdout
    assert result.stdout.count("nvfp4 takes") == len(formats)


@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if set(form.peers) <= {"ggml"}])
def test_a_format_that_onnxruntime_lacks_gives_its_true_result(name, tmp_path):
    layer = Layer(SHAPES["tiny"], FORMATS[name])
    ours = onnx_contenders.moespec(layer, tmp_path, SimpleNamespace(cores=[], threads=1))
    assert timing.checked_error("moespec", ours, layer) < (0.03 if FORMATS[name].int8_activations else 1e-5)


@pytest.mark.skipif(not os.environ.get(GGML), reason=f"{GGML} is not set")
@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if "ggml" in form.peers])
def test_ggml_gives_the_true_result_at_every_call(name, tmp_path, monkeypatch):
    from moespec.bench import ggml_contender

    monkeypatch.setattr(ggml_contender, "instruction_set", lambda: "portable")  # Any build will do.
    layer = Layer(SHAPES["tiny"], FORMATS[name])
    run = ggml_contender.mul_mat_id(layer, tmp_path, SimpleNamespace(threads=1))
    for tokens in (3, 1, 3):
        inputs = layer.draw(tokens, np.random.default_rng(tokens))
        truth = layer.true_result(*inputs)
        assert np.linalg.norm(run(*inputs) - truth) < 0.02 * np.linalg.norm(truth)


@pytest.mark.parametrize("name", ["float32", "fp8"])
def test_neighbouring_experts_differ_and_so_do_gate_and_up(name):
    first = Layer(SHAPES["granite"], FORMATS[name]).first
    halves = [half.tobytes() for matrix in list(first.each(first.stored))[:3] for half in np.split(matrix, 2)]
    assert len(set(halves)) == len(halves)


def test_blocks_that_do_not_divide_the_shape_are_refused():
    with pytest.raises(MoespecError, match="int4 do not divide gpt-oss-20b"):
        command(shapes=["gpt-oss-20b"], formats=["mxfp4"], beside=["int4"])


def test_an_unknown_name_is_refused_with_the_choices():
    result = bench("--format=int3")
    assert result.returncode == 2
    assert "unknown format 'int3'" in result.stderr
    assert "int4-block32" in result.stderr


def test_a_wrong_contender_is_not_timed():
    layer = Layer(SHAPES["tiny"], FORMATS["float32"])
    assert timing.checked_error("right", layer.true_result, layer) == 0
    with pytest.raises(MoespecError, match=r"wrong is wrong by 0\.1 "):
        timing.checked_error("wrong", lambda x, logits: 0.9 * layer.true_result(x, logits), layer)


def test_a_cell_is_held_against_its_fastest_peer_and_its_slower_ceiling():
    seconds = {"moespec": [1.0, 2.0, 9.0], "slow": [8.0], "fast": [3.0]}
    cell = timing.Cell("tiny", "int8", 1, False, 1, bytes=10, operations=60, seconds=seconds, errors={})
    cell.beside["other"] = [3.0, 2.5, 9.0]
    assert cell.ratio("other") == 1.25
    assert cell.peers() == ["fast", "slow"]
    assert cell.speed_up() == 1.5
    assert cell.share_of_roofline({"read": 10, "int8": 120}) == 0.5
    assert cell.share_of_roofline({"read": 10, "int8": 40}) == 0.75

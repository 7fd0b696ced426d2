import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from moespec.bench import onnx_contenders, timing
from moespec.bench.layer import FORMATS, SHAPES, Layer
from moespec.bench.results import Results
from moespec.errors import MoespecError


def bench(*arguments):
    # In a process of its own, because it pins its threads.
    return subprocess.run(
        [sys.executable, "-m", "moespec", "bench", *arguments], capture_output=True, text=True
    )


def test_a_run_checks_and_times_every_contender(tmp_path):
    formats = ["float16", "int4", "int8-float"]
    options = ["--shape=tiny", "--tokens=3", "--threads=1", "--seconds=0", f"--json={tmp_path / 'out.json'}"]
    result = bench(*options, *(f"--format={name}" for name in formats))
    assert result.returncode == 0, result.stderr
    cells = Results.read(tmp_path / "out.json").cells
    assert [cell.format for cell in cells] == formats
    for cell in cells:
        # An older QMoE takes no int8 activations.
        is_left_out = cell.format == "int4" and "Not timed: ort-qmoe in int4" in result.stdout
        assert set(cell.seconds) == {"moespec", *(() if is_left_out else FORMATS[cell.format].peers)}
        assert all(len(times) == 5 for times in cell.seconds.values())
        assert cell.errors["moespec"] < (0.03 if FORMATS[cell.format].int8_activations else 1e-5)
        assert is_left_out or f"{cell.format}: " in result.stdout


@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if not form.peers])
def test_a_format_without_peers_gives_its_true_result(name, tmp_path):
    layer = Layer(SHAPES["tiny"], FORMATS[name])
    ours = onnx_contenders.moespec(layer, tmp_path, SimpleNamespace(cores=[], threads=1))
    errors = timing.checked_errors({"moespec": ours}, layer, np.random.default_rng(0))
    assert errors["moespec"] < (0.03 if FORMATS[name].int8_activations else 1e-5)


def test_an_unknown_name_is_refused_with_the_choices():
    result = bench("--format=int3")
    assert result.returncode == 2
    assert "unknown format 'int3'" in result.stderr
    assert "int4-block32" in result.stderr


def test_a_wrong_contender_is_not_timed():
    layer = Layer(SHAPES["tiny"], FORMATS["float32"])
    contenders = {"right": layer.true_result, "wrong": lambda x, logits: 0.9 * layer.true_result(x, logits)}
    with pytest.raises(MoespecError, match=r"wrong is wrong by 0\.1 "):
        timing.checked_errors(contenders, layer, np.random.default_rng(0))


def test_a_cell_is_held_against_its_fastest_peer_and_its_slower_ceiling():
    seconds = {"moespec": [1.0, 2.0, 9.0], "slow": [8.0], "fast": [3.0]}
    cell = timing.Cell("tiny", "int8", 1, False, 1, bytes=10, operations=60, seconds=seconds, errors={})
    assert cell.peers() == ["fast", "slow"]
    assert cell.speed_up() == 1.5
    assert cell.share_of_roofline({"read": 10, "int8": 120}) == 0.5
    assert cell.share_of_roofline({"read": 10, "int8": 40}) == 0.75

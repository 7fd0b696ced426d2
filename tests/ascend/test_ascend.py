"""The Ascend adapter, as far as it can be checked without an NPU."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from moespec.backends.ascend import AscendBackend
from moespec.spec.registry import operator

pytest.importorskip("torch")
pytest.importorskip("yaml")

from support import ascend

needs_wheel = pytest.mark.skipif(not ascend.WHEEL.is_dir(), reason=ascend.MISSING)


def python(*arguments, **environment):
    """The stand-ins replace modules and register operators, so they live in processes of their own."""
    environment = os.environ | {"PYTHONPATH": str(Path(ascend.__file__).parents[1]), **environment}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.skipif(importlib.util.find_spec("torch_npu") is not None, reason="torch_npu is installed")
def test_without_torch_npu_it_says_what_to_install(tmp_path):
    result = python("-m", "moespec", "certify", "--backend", "ascend", "--out", tmp_path / "report")
    assert result.returncode == 2
    assert "pip install '.[ascend]'" in result.stderr


@needs_wheel
@pytest.mark.parametrize(("version", "ranks"), [(ascend.OLDEST, 8), (ascend.NEWEST, 1)])
def test_the_quick_tier_passes_over_the_stand_ins(tmp_path, version, ranks):
    """The next test makes the calls on several ranks with the newest release."""
    words = "--backend", f"{ascend.__file__}:StandInBackend", "--tier", "quick", "--max-ranks", ranks
    result = python("-m", "moespec", "certify", *words, "--out", tmp_path, MOESPEC_TORCH_NPU_VERSION=version)
    assert result.returncode == 0, result.stdout + result.stderr
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    passed = {case["op"] for case in cases if case["status"] == "passed"}
    assert passed == {op for op in AscendBackend.supports if ranks > 1 or not operator(op).is_distributed}


@needs_wheel
def test_translation_on_two_ranks():
    script = Path(__file__).with_name("two_ranks.py")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = python(*launcher, script, MOESPEC_ASCEND_WEIGHT_LISTS="1")
    assert result.returncode == 0, result.stderr


@needs_wheel
def test_the_wheel_itself_refuses_a_wrong_call():
    script = """if True:
        import pytest, torch, support.ascend
        support.ascend.install()
        import torch_npu as npu
        x, counts = torch.ones(2, 2), torch.tensor([2])
        with pytest.raises(RuntimeError, match="group_type"):
            npu.npu_grouped_matmul([x], [x[None]], group_list=counts, split_item=2)
        with pytest.raises(RuntimeError, match="export_for_source_row"):
            npu.npu_moe_finalize_routing(x, None, None, None, x, counts, expert_for_source_row=None)
    """
    result = python("-c", script)
    assert result.returncode == 0, result.stderr

"""The CUDA kernels' values and memory accesses, under Triton's interpreter."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from moespec import MoespecError
from moespec.backends.cuda import CudaBackend, CudaTf32Backend
from moespec.conformance import Unavailable
from moespec.conformance.judge import judge
from support import devices
from support.devices import TILE_EDGES, layer

pytestmark = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("triton")), reason="needs the extra cuda"
)

GRID_OPERATORS = ["AlltoAllAllGatherBatchMatMul", "BatchMatMulReduceScatterAlltoAll"]


@pytest.fixture(scope="module")
def process():
    with devices.own_process() as executor:
        yield executor


def interpret(process, op, inputs, attrs, options=()):
    return process.submit(devices.interpret, op, inputs, attrs, options).result()


def assert_passes(process, op, inputs, attrs):
    verdict = judge(op, [inputs], attrs, [interpret(process, op, inputs, attrs)])
    assert verdict.passed, verdict.failures[0]


def test_the_quick_tier_passes_and_certifies_no_gpu(tmp_path):
    backend = f"{devices.__file__}:StrictInterpreterBackend"
    options = "--tier", "quick", "--max-ranks", 2, "--timeout", 600
    done = devices.moespec("certify", "--backend", backend, *options, "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    report = devices.report_in(tmp_path)
    passed = [case for case in report["cases"] if case["status"] == "passed"]
    assert {case["op"] for case in passed} == set(CudaBackend.supports) - set(GRID_OPERATORS)
    assert {case["ranks"] for case in passed} == {1, 2}
    assert report["backend"]["simulated"]
    assert "no GPU" in report["backend"]["device"]["device"]


@pytest.mark.parametrize("op", GRID_OPERATORS)
@pytest.mark.parametrize(("dtype", "transposed"), [("float16", 0), ("bfloat16", 1)])
def test_a_grid_operator_agrees_with_the_plain_one_on_a_grid_of_one(process, op, dtype, transposed):
    """Their exchange is the same code, which the torch backend's quick tier runs on four ranks."""
    random = np.random.default_rng(0)
    shapes = {"x": (3, 37, 48), "weight": (3, 80, 48) if transposed else (3, 48, 80), "bias": (3, 80)}
    inputs = {name: random.integers(-2, 3, shape).astype(dtype) for name, shape in shapes.items()}
    ours, plain = process.submit(devices.run_on_a_grid_of_one, op, inputs, transposed).result()
    np.testing.assert_equal(ours, plain)
    assert all(each.shape == (3, 37, 80) and each.any() for each in ours.values())


@pytest.fixture
def pretended_gpu(monkeypatch):
    import torch
    import triton  # noqa: F401  (before any test sets TRITON_INTERPRET)

    for variable in ("TRITON_INTERPRET", "LOCAL_RANK"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    gpu = mock.Mock()
    gpu.configure_mock(
        **{
            "is_available.return_value": True,
            "device_count.return_value": 2,
            "get_device_name.return_value": "Pretended",
            "get_device_capability.return_value": (9, 0),
        }
    )
    for name in ("is_available", "device_count", "set_device", "get_device_name", "get_device_capability"):
        monkeypatch.setattr(torch.cuda, name, getattr(gpu, name))
    return gpu


def test_a_rank_takes_its_own_gpu_and_nccl(pretended_gpu, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    backend = CudaBackend()
    pretended_gpu.set_device.assert_called_once_with(1)
    assert backend.torch_backend == "nccl"
    assert backend.describe().items() >= {"device": "Pretended (cuda:1)", "architecture": "sm_90"}.items()


@pytest.mark.parametrize(("capability", "declared"), [((8, 0), False), ((9, 0), True), ((10, 0), False)])
def test_the_fp8_accumulator_is_declared_only_where_it_is_used(pretended_gpu, capability, declared):
    pretended_gpu.get_device_capability.return_value = capability
    assert set(CudaTf32Backend().options) == {"tf32", *["fp8_accumulator"] * declared}


@pytest.mark.parametrize(
    ("environment", "capability", "reason"),
    [
        ({"LOCAL_RANK": "2"}, (9, 0), "each rank needs its own"),
        ({"TRITON_INTERPRET": "1"}, (9, 0), "would run on the CPU"),
        ({}, (7, 5), "8.0 or later"),
    ],
)
def test_the_cuda_backend_says_why_a_gpu_will_not_do(
    pretended_gpu, monkeypatch, environment, capability, reason
):
    pretended_gpu.get_device_capability.return_value = capability
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(Unavailable, match=reason):
        CudaBackend()


def test_the_cuda_backend_never_falls_back_on_the_interpreter(tmp_path):
    done = devices.moespec("certify", "--backend", "cuda", "--out", tmp_path, TRITON_INTERPRET="1")
    assert done.returncode == 2
    assert "cannot run here" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("sizes", TILE_EDGES.values(), ids=TILE_EDGES)
def test_every_tile_is_right_at_its_ragged_edges(process, sizes):
    assert_passes(process, "Experts", layer("bfloat16", *sizes), {})


def test_the_search_for_a_tiles_expert_is_right_over_two_steps(process):
    random = np.random.default_rng(0)
    counts = np.zeros(131, np.int64)
    counts[[0, 1, 64, 127, 128, 130]] = 1, 32, 33, 2, 31, 64
    inputs = {
        "rows": random.normal(size=(170, 3)).astype(np.float32),
        "weights": random.normal(size=(131, 3, 5)).astype(np.float32),
        "counts": counts,
    }
    assert_passes(process, "RaggedMatMul", inputs, {})


def test_the_sort_is_stable_across_blocks(process):
    ids = np.random.default_rng(0).integers(-1, 3, (3000, 3), dtype=np.int32)
    inputs = {"x": np.arange(3000, dtype=np.float32)[:, None], "ids": ids}
    assert_passes(process, "Dispatch", inputs, {"num_experts": 3})


def test_offsets_past_2_to_the_31_do_not_wrap(process):
    far, near = process.submit(devices.interpret_far_offsets).result()
    for got, expected in zip(far, near, strict=True):
        assert expected.any()
        np.testing.assert_array_equal(got, expected)


def test_tf32_is_used_only_when_declared(process):
    inputs = layer("float32", 20, 64, 32, 2)
    outputs = [interpret(process, "Experts", inputs, {}, ("tf32",))]
    assert judge("Experts", [inputs], {}, outputs, options=["tf32"]).passed
    assert not judge("Experts", [inputs], {}, outputs).passed
    assert_passes(process, "Experts", inputs, {})


def test_the_router_refuses_more_experts_than_it_claims(process):
    logits = np.random.default_rng(0).normal(size=(1, 16385)).astype(np.float32)
    assert_passes(process, "TopKRouter", {"logits": logits[:, 1:]}, {"k": 2})
    with pytest.raises(MoespecError, match="at most 16384 experts"):
        interpret(process, "TopKRouter", {"logits": logits}, {"k": 2})


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [("overrun", "out of bounds"), ("neighbour", "both read and written"), ("collision", "written twice")],
)
def test_the_strict_interpreter_catches_planted_faults(process, fault, complaint):
    process.submit(devices.run_planted_fault, "none").result()
    with pytest.raises(Exception, match=complaint):
        process.submit(devices.run_planted_fault, fault).result()


def test_the_gpu_script_leaves_a_table_and_a_certificate(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    done = subprocess.run([sys.executable, script, tmp_path, "--rehearse"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    table = (tmp_path / "benchmark.md").read_text()
    assert "say nothing about any GPU" in table
    assert table.count("| 16 | eager |") == 2
    assert "FP8 blocks" in table
    assert not (tmp_path / "shards").exists()
    assert devices.report_in(tmp_path / "certificate")["backend"]["simulated"]

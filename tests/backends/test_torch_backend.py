import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from moespec.backends.torch import TorchBackend, TorchDeviceBackend
from moespec.conformance import Unavailable, all_dtypes
from moespec.conformance.checks import check
from moespec.conformance.execution import execute
from moespec.conformance.memory import laid_out
from moespec.conformance.problem import Problem
from moespec.errors import MoespecError
from moespec.spec.registry import operator, operators
from moespec.spec.tensors import dtype_of
from support.devices import moespec, report_in

torch = pytest.importorskip("torch")

COMBINE = {
    "rows": np.ones((2, 4), np.float32),
    "weights": np.ones((1, 2), np.float32),
    "index": np.array([[0, 1]], np.int32),
}


def test_claims_every_operator_in_every_dtype():
    claims = {op: set(dtypes) for op, dtypes in TorchBackend.supports.items()}
    assert claims == {op.name: set(op.dtypes) for op in operators()}


def test_passes_the_quick_tier_on_one_rank_and_over_gloo(tmp_path):
    done = moespec("certify", "--backend", "torch", "--tier", "quick", "--timeout", 600, "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    report = report_in(tmp_path)
    passed = [case for case in report["cases"] if case["status"] == "passed"]
    assert {case["op"] for case in passed} == set(TorchBackend.supports)
    assert {case["ranks"] for case in passed} == {1, 2, 4}
    assert report["backend"]["device"]["device"] == "cpu"


@pytest.mark.parametrize("device", ["cuda:99", "xpu:99", "abacus", "meta"])
def test_a_missing_device_is_refused_and_not_replaced_by_the_cpu(device, monkeypatch):
    monkeypatch.setenv("MOESPEC_TORCH_DEVICE", device)
    with pytest.raises(Unavailable, match=device.split(":")[0]):
        TorchBackend()


@pytest.mark.parametrize(
    ("missing", "adapter", "extra"),
    [
        ("torch", "torch.TorchBackend", "torch"),
        ("torch", "cuda.CudaBackend", "cuda"),
        ("triton", "cuda.CudaInterpreterBackend", "cuda"),
    ],
)
def test_a_missing_library_gives_the_install_command(missing, adapter, extra):
    program = (
        f"import sys; sys.modules[{missing!r}] = None\n"
        "from moespec.backends import cuda, torch\n"
        f"print(len({adapter}.supports)); {adapter}()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == f"{len(operators())}\n"
    assert f"Unavailable: {missing} cannot be imported" in done.stderr
    assert f"pip install '.[{extra}]'" in done.stderr


@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", np.uint16), ("float8_e4m3fn", np.uint8)])
def test_every_bit_pattern_survives_the_way_to_torch_and_back(dtype, bits):
    from moespec.kernels.tensors import to_numpy, to_torch

    array = np.arange(2**16).astype(bits).view(dtype_of(dtype)).reshape(256, 256).T[::-1]
    array.flags.writeable = False
    tensor = to_torch(array)
    assert tensor.dtype == getattr(torch, dtype)
    assert tensor.is_contiguous()
    assert to_numpy(tensor).tobytes() == array.tobytes()


def result_on_an_invalid_call(backend):
    problem = Problem("Combine", [COMBINE | {"weights": np.ones((1, 3), np.float32)}], {}, breaks="a shape")
    result = check(problem, partial(execute, backend)).result
    return result.status, result.cause


def test_an_input_modified_on_the_device_is_noticed():
    class Scribbler(TorchBackend):
        def compute(self, op, tensors, attrs):
            tensors["rows"][1, 3] = 2
            return {"out": torch.zeros(1, 4)}

    with pytest.raises(RuntimeError, match="modified its input rows"):
        Scribbler("cpu").run("Combine", COMBINE, {})
    assert result_on_an_invalid_call(Scribbler("cpu")) == ("failed", "modified")


@pytest.mark.parametrize(("layout", "stride"), [("dense", 4), ("strided", 8)])
def test_margins_and_strides_reach_the_device_and_a_write_there_is_noticed(layout, stride):
    class Overrunner(TorchBackend):
        def compute(self, op, tensors, attrs):
            rows = tensors["rows"]
            past = rows.as_strided((1,), (1,), rows.storage_offset() + stride + 4)
            assert (rows.stride(), rows.storage_offset() * 4 % 512) == ((stride, 1), 0)
            assert past.isnan()
            past.zero_()
            return super().compute(op, tensors, attrs)

    inputs = {name: laid_out(array, layout, 0) for name, array in COMBINE.items()}
    with pytest.raises(RuntimeError, match="rows, or the memory beside it"):
        Overrunner("cpu").run("Combine", inputs, {})


def test_other_kernels_do_not_inherit_the_claim_of_views():
    own = {"compute": lambda self, op, tensors, attrs: {}}
    bodies = [{"name": "renamed"}, own, {**own, "views": True}]
    assert [type("Mine", (TorchBackend,), body).views for body in bodies] == [True, False, True]
    assert not type("Mine", (type("Mixin", (), own), TorchBackend), {}).views


def test_other_kernels_stay_at_opset_1_unless_they_claim_more():
    own = {"compute": lambda self, op, tensors, attrs: {}}
    for base, body, opset in [
        (TorchDeviceBackend, own | {"supports": all_dtypes()}, 1),
        (TorchBackend, own, 1),
        (TorchBackend, own | {"supports": dict(TorchBackend.supports)}, 1),
        (TorchBackend, own | {"opset": 2}, 2),
        (TorchBackend, {"name": "renamed"}, 2),
    ]:
        mine = type("Mine", (base,), body)
        assert (mine.opset, mine.supports) == (opset, all_dtypes(opset=opset))


def test_an_output_on_another_device_is_noticed():
    class Stray(TorchBackend):
        def compute(self, op, tensors, attrs):
            return {"out": torch.empty(1, 4, device="meta")}

    with pytest.raises(RuntimeError, match="left its output out on meta"):
        Stray("cpu").run("Combine", COMBINE, {})
    assert result_on_an_invalid_call(Stray("cpu")) == ("failed", "accepted")


@pytest.mark.parametrize(("options", "expected"), [((), "ieee"), (("tf32",), "tf32")])
def test_float32_precision_follows_the_declaration_and_is_restored(options, expected):
    matmul, seen = torch.backends.cuda.matmul, []

    class Observer(TorchBackend):
        def compute(self, op, tensors, attrs):
            seen.append(matmul.fp32_precision)
            return {}

    backend, before = Observer("cpu"), matmul.fp32_precision
    backend.options = options
    backend.run("Combine", COMBINE, {})
    assert seen == [expected]
    assert matmul.fp32_precision == before


@pytest.mark.parametrize("score", ["sigmoid", "sqrt_softplus"])
def test_equal_logits_tie_exactly_wherever_they_stand(score):
    logits = np.repeat(np.linspace(-9, 9, 500, dtype=np.float32)[:, None], 37, axis=1)
    attrs = operator("TopKRouter").with_defaults({"k": 2, "score": score})
    backend = TorchBackend("cpu")
    for row in logits:
        assert backend.run("TopKRouter", {"logits": row[None]}, attrs)["ids"].tolist() == [[0, 1]]


def test_apple_s_gpu_adds_its_limits_to_those_of_a_subclass(monkeypatch):
    class Narrow(TorchBackend):
        limits = {"Combine": ["k == 2"], "DispatchFFNCombine": ["k == 2"]}  # noqa: RUF012

    monkeypatch.setattr("moespec.backends.torch.base._select_device", torch.device)
    limits = Narrow("mps").limits
    assert (limits["Combine"], limits["DispatchFFNCombine"]) == (["k == 2"], ["k == 2", "world_size == 1"])


def test_an_unknown_group_or_one_of_the_wrong_size_is_named():
    from moespec.kernels.collectives import process_group

    groups = {"ep": torch.distributed.ProcessGroup(0, 2)}
    assert process_group(groups, "ep", 2) is groups["ep"]
    with pytest.raises(MoespecError, match=r"no process group is named 'tp'; known groups: \['ep'\]"):
        process_group(groups, "tp", 2)
    with pytest.raises(MoespecError, match="'ep' has 2 ranks, not 4"):
        process_group(groups, "ep", 4)

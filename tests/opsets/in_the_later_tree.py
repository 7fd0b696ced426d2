"""Run by test_a_later_opset.py, in the copy that has the throwaway opset."""

import shutil

import numpy as np
import onnx
import pytest

import moespec
from moespec import OPSET_VERSION, MoespecError
from moespec.backends.cpu import CpuBackend
from moespec.backends.cuda import CudaBackend
from moespec.backends.onnx_functions import OnnxFunctionsBackend
from moespec.backends.reference import ReferenceBackend
from moespec.conformance import all_dtypes
from moespec.conformance.cases import suite
from moespec.conformance.claims import Claims
from moespec.conformance.judge.operators import movement
from moespec.spec.counterexamples import example
from moespec.spec.onnx.check import check_model
from moespec.spec.registry import operator
from support.in_process import check_backend
from support.pages import ROOT
from support.runner import forge, report_of, with_status
from support.runner import moespec as command

OP = "QuantizedExperts"
OLD_INPUTS, OLD_ATTRS = example(OP, opset=1)
LATER_CALLS = {
    "input": (OLD_INPUTS | {"gain": np.ones(4, np.float32)}, OLD_ATTRS),
    "attribute": (OLD_INPUTS, OLD_ATTRS | {"novel": "fp4"}),
    "dtype": (OLD_INPUTS | {n: OLD_INPUTS[n].astype(float) for n in ("x", "b1", "b2")}, OLD_ATTRS),
    "enum value": (
        OLD_INPUTS | {n: np.tile(OLD_INPUTS[n], r) for n, r in (("s1", 2), ("s2", 4))},
        {"bits": 8, "block_size": 16},
    ),
}


class OldAdapter(ReferenceBackend):
    opset, supports = 1, all_dtypes([OP])

    def run_ranks(self, op, inputs, attrs):
        assert attrs.keys() <= operator(op, 1).attributes.keys()
        assert "gain" not in inputs[0]
        return super().run_ranks(op, inputs, attrs)


def test_an_old_adapter_meets_nothing_later():
    results = list(check_backend(OldAdapter(), suite("quick", ops=[OP, "GatherRows"])))
    assert {result.status for result in results} == {"passed"}
    assert {result.id.rpartition("/")[2] for result in results if "later" in result.id} == {"later"}


def test_what_became_valid_need_no_longer_be_refused():
    first, latest = ({case.breaks for case in suite(ops=[OP], **each)} for each in ({"version": 1}, {}))
    assert first - latest == {f"{OP}.C17"}


def test_old_claims_cannot_name_anything_later():
    for claims in (
        {"supports": {OP: ["float64"]}},
        {"supports": {"GatherRows": ["float32"]}},
        {"supports": {}, "limits": {OP: ["novel == 'no'"]}},
    ):
        with pytest.raises(MoespecError, match=r"opset 1|novel is not"):
            Claims.from_json({"name": "old", **claims}, "claims")
        assert Claims.from_json({"name": "new", "opset": OPSET_VERSION, **claims}, "claims")


def test_an_adapter_that_opts_in_is_certified_in_the_new_format_and_operator(tmp_path):
    ran = command(
        "certify",
        "--backend",
        "reference",
        "--case",
        "*/later*",
        "--case",
        "GatherRows/exact/*",
        "--out",
        tmp_path,
    )
    passed = {case["id"].rpartition("/")[2] for case in with_status(report_of(tmp_path), "passed")}
    assert (ran.status, passed) == (0, {"later", "later-fp4", "later-block16", "uneven"})
    assert "is intact" in command("verify", tmp_path).out


def test_claims_follow_what_is_implemented():
    assert {*ReferenceBackend.supports} - {*CpuBackend.supports} == {"GatherRows"}
    assert "GatherRows" not in OnnxFunctionsBackend.supports | CudaBackend.supports
    # This library's kernel was not taught the format, and the suite says so.
    failed = [
        each.id
        for each in check_backend(
            CpuBackend(),
            [case for case in suite("quick", ops=[OP], opset=OPSET_VERSION) if case.group == "later"],
        )
        if each.status == "failed"
    ]
    assert {name.rpartition("/")[2] for name in failed} >= {"later-fp4"}


def test_an_old_call_makes_an_old_model_that_runs_on_the_kernel():
    moespec.register()
    model = moespec.make_model(OP, OLD_INPUTS, OLD_ATTRS | {"novel": "no"})
    assert (model.opset_import[1].version, [each.name for each in model.graph.node[0].attribute]) == (
        1,
        ["bits"],
    )
    assert [len(function.input) for function in moespec.attach_functions(model).functions] == [9]
    onnx.checker.check_model(model, full_check=True)
    outputs = moespec.run(moespec.session(model), OLD_INPUTS)
    assert np.allclose(outputs["out"], moespec.reference(OP, OLD_INPUTS, OLD_ATTRS)["out"])


@pytest.mark.parametrize("feature", LATER_CALLS)
def test_a_later_feature_needs_the_later_import(feature):
    moespec.register()
    model = moespec.make_model(OP, *LATER_CALLS[feature])
    assert model.opset_import[1].version == OPSET_VERSION
    onnx.checker.check_model(model, full_check=True)
    assert [node.errors for node in check_model(model)] == [()]
    model.opset_import[1].version = 1
    assert f"needs ai.moespec {OPSET_VERSION}" in str(check_model(model)[0].errors[0])


@pytest.mark.parametrize(("later", "opset"), [({}, 1), ({"novel": "fp4"}, OPSET_VERSION)])
def test_torch_appends_later_arguments_and_exports_the_lowest_opset(later, opset):
    pytest.importorskip("onnxscript")
    torch = pytest.importorskip("torch")
    from moespec.torch.library import run_on_cuda

    class Layer(torch.nn.Module):
        def forward(self, *tensors):
            return torch.ops.moespec.quantized_experts(*tensors, bits=8, **later)

    arguments = torch.ops.moespec.quantized_experts.default._schema.arguments
    assert [each.name for each in arguments[-2:]] == ["gain", "novel"]
    tensors = {name: torch.from_numpy(array) for name, array in OLD_INPUTS.items()}
    assert torch.onnx.export(Layer().eval(), (*tensors.values(),)).model.opset_imports["ai.moespec"] == opset
    with pytest.raises(MoespecError, match="no CUDA kernel"):
        run_on_cuda(operator(OP), tensors, OLD_ATTRS | {"novel": "fp4"})


def test_verify_tells_a_stricter_judge_from_a_forgery(tmp_path, monkeypatch):
    def stricter(call, lenient=movement.random_routing):
        checks = lenient(call)
        checks[0].golden = lambda rows, right=checks[0].golden: right(rows) + (call.suite > 1)
        return checks

    monkeypatch.setattr(movement, "random_routing", stricter)
    for name in ("conforming", "failing"):
        shutil.unpack_archive(ROOT / f"tests/frozen/certificates/0.1.0-{name}.zip", tmp_path / name)
    ran = command("verify", tmp_path / "conforming", "--html", tmp_path / "page.html")
    assert (ran.status, "is intact" in ran.out, "fails today's judge" in ran.out) == (3, True, True)
    assert ">Conforms<" not in (tmp_path / "page.html").read_text("utf-8")

    def promote(report):
        [case] = with_status(report, "failed")
        case["status"] = "passed"
        del case["cause"]

    forge(tmp_path / "failing", promote)
    ran = command("verify", tmp_path / "failing")
    assert (ran.status, "NOT VERIFIED Flaws" in ran.out) == (1, True)

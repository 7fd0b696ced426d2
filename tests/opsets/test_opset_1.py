"""What was written for opset 1 and suite 1 meets nothing of a later one."""

import numpy as np
import onnx
import pytest

import moespec
from moespec import MoespecError
from moespec.backends.reference import ReferenceBackend
from moespec.conformance import all_dtypes
from moespec.conformance.cases import suite
from moespec.conformance.claims import Claims
from moespec.conformance.judge.operators import movement
from moespec.spec.constraints import violations
from moespec.spec.counterexamples import example
from moespec.spec.onnx.check import check_model
from moespec.spec.registry import operator, operators, versions
from support.frozen import unpacked
from support.in_process import check_backend
from support.runner import forge, with_status
from support.runner import moespec as command

OP = "QuantizedExperts"
CHANGED = [op.name for op in operators(1) if len(versions(op.name)) > 1]
OLD_INPUTS, OLD_ATTRS = example(OP, opset=1)
LATER_CALLS = {
    "input": example(OP, present=["expert_map"]),
    "attribute": example(OP, attrs={"weight_type": "e4m3"}),
    "dtype": example(OP, types={"S": "float16"}),
    "enum value": example("TopKRouter", attrs={"score": "sqrt_softplus"}),
}


class OldAdapter(ReferenceBackend):
    opset, supports = 1, all_dtypes(CHANGED)

    def run_ranks(self, op, inputs, attrs):
        assert attrs.keys() == operator(op, 1).attributes.keys()
        assert not violations(op, inputs, attrs, opset=1)
        return super().run_ranks(op, inputs, attrs)


def test_an_old_adapter_meets_nothing_later():
    cases = [case for case in suite("quick", ops=[*CHANGED, "QuantizedRaggedMatMul"]) if not case.breaks]
    assert {case.op for case in cases} == set(CHANGED)
    assert {result.status for result in check_backend(OldAdapter(), cases)} == {"passed"}


@pytest.mark.parametrize("op", CHANGED)
def test_a_later_version_only_appends(op):
    for old, new in zip(versions(op), versions(op)[1:], strict=False):
        for part in ("inputs", "outputs", "attributes"):
            assert list(getattr(new, part))[: len(getattr(old, part))] == list(getattr(old, part))
        assert all(each.optional for name, each in new.inputs.items() if name not in old.inputs)
        assert all(not each.required for name, each in new.attributes.items() if name not in old.attributes)
        assert old.with_defaults({}).items() <= new.with_defaults({}).items()
        kept = [[(each.id, each.check, each.of) for each in version.constraints] for version in (old, new)]
        assert kept[1][: len(kept[0])] == kept[0]


def test_a_call_that_opset_1_refused_breaks_the_same_constraint_today():
    for case in suite(ops=CHANGED):
        if case.breaks:
            assert violations(case.op, case.inputs(), case.attrs)[0].constraint == case.breaks


@pytest.mark.parametrize(
    "claims",
    [
        {"supports": {"QuantizedRaggedMatMul": ["float32"]}},
        {"supports": {}, "limits": {OP: ["weight_type == 'int'"]}},
    ],
)
def test_old_claims_cannot_name_anything_later(claims):
    with pytest.raises(MoespecError, match=r"opset 1|weight_type is not"):
        Claims.from_json({"name": "old", **claims}, "claims")
    assert Claims.from_json({"name": "new", "opset": 2, **claims}, "claims").opset == 2


def test_an_old_call_makes_an_old_model_that_runs_on_the_kernel():
    moespec.register()
    model = moespec.make_model(OP, OLD_INPUTS, OLD_ATTRS | {"weight_type": "int"})
    assert model.opset_import[1].version == 1
    assert [each.name for each in model.graph.node[0].attribute] == ["bits"]
    assert [len(function.input) for function in moespec.attach_functions(model).functions] == [9]
    onnx.checker.check_model(model, full_check=True)
    outputs = moespec.run(moespec.session(model), OLD_INPUTS)
    assert np.allclose(outputs["out"], moespec.reference(OP, OLD_INPUTS, OLD_ATTRS)["out"])


@pytest.mark.parametrize("feature", LATER_CALLS)
def test_a_later_feature_needs_the_later_import(feature):
    moespec.register()
    model = moespec.make_model("TopKRouter" if feature == "enum value" else OP, *LATER_CALLS[feature])
    assert model.opset_import[1].version == 2
    onnx.checker.check_model(model, full_check=True)
    assert [node.errors for node in check_model(model)] == [()]
    model.opset_import[1].version = 1
    assert "needs ai.moespec 2" in str(check_model(model)[0].errors[0])


def test_verify_tells_a_stricter_judge_from_a_forgery(tmp_path, monkeypatch):
    def stricter(call, lenient=movement.random_routing):
        checks = lenient(call)
        checks[0].golden = lambda rows, right=checks[0].golden: right(rows) + (call.suite > 1)
        return checks

    monkeypatch.setattr(movement, "random_routing", stricter)
    conforming, failing = (
        unpacked("certificates", f"0.1.0-{name}", tmp_path) for name in ("conforming", "failing")
    )
    ran = command("verify", conforming, "--html", tmp_path / "page.html")
    assert (ran.status, "is intact" in ran.out, "fails today's judge" in ran.out) == (3, True, True)
    assert ">Conforms<" not in (tmp_path / "page.html").read_text("utf-8")

    def promote(report):
        [case] = with_status(report, "failed")
        case["status"] = "passed"
        del case["cause"]

    forge(failing, promote)
    ran = command("verify", failing)
    assert (ran.status, "NOT VERIFIED Flaws" in ran.out) == (1, True)

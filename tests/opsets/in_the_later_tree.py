"""Run by test_a_later_opset.py, in the copy that has the throwaway opset."""

import numpy as np
import pytest

import moespec
from moespec import OPSET_VERSION
from moespec.backends.cpu import CpuBackend
from moespec.backends.cuda import CudaBackend
from moespec.backends.onnx_functions import OnnxFunctionsBackend
from moespec.backends.reference import ReferenceBackend
from moespec.conformance.cases import SUITE_VERSION, suite
from moespec.spec.counterexamples import example
from support.runner import moespec as command
from support.runner import report_of, with_status

OP = "RandomRouting"
OLD_INPUTS, OLD_ATTRS = example(OP, opset=1)


def test_only_the_later_opset_gets_the_later_cases():
    def later(opset):
        return {case.group for case in suite("quick", ops=[OP, "GatherRows"], opset=opset)} & {
            "later",
            "uneven",
        }

    assert (later(OPSET_VERSION - 1), later(OPSET_VERSION)) == (set(), {"later", "uneven"})


def test_what_became_valid_need_no_longer_be_refused():
    first, latest = (
        {case.breaks for case in suite(ops=["QuantizedExperts"], version=each)}
        for each in (SUITE_VERSION - 1, SUITE_VERSION)
    )
    assert first - latest == {"QuantizedExperts.C17"}


def test_an_adapter_that_opts_in_is_certified_in_the_new_attribute_and_operator(tmp_path):
    selection = ["--op", OP, "--op", "GatherRows", "--case", "*/later*", "--case", "GatherRows/exact/*"]
    ran = command("certify", "--backend", "reference", *selection, "--out", tmp_path)
    passed = {case["id"].rpartition("/")[2] for case in with_status(report_of(tmp_path), "passed")}
    assert (ran.status, passed) == (0, {"later", "uneven"})
    assert "is intact" in command("verify", tmp_path).out


def test_claims_follow_what_is_implemented():
    assert {*ReferenceBackend.supports} - {*CpuBackend.supports} == {"GatherRows"}
    assert "GatherRows" not in OnnxFunctionsBackend.supports | CudaBackend.supports


@pytest.mark.parametrize(
    ("inputs", "attrs", "opset"),
    [
        ({}, {"novel": 0}, 1),
        ({}, {"novel": 1}, OPSET_VERSION),
        ({"gain": np.ones(1, np.float32)}, {}, OPSET_VERSION),
    ],
)
def test_a_model_imports_the_lowest_opset(inputs, attrs, opset):
    assert moespec.make_model(OP, OLD_INPUTS | inputs, OLD_ATTRS | attrs).opset_import[1].version == opset

"""Shrinking finds small valid calls, within its attempts, for every operator."""

import numpy as np
import pytest

from moespec.conformance.cases import digest, suite
from moespec.conformance.judge import judge
from moespec.conformance.runner.shrink import shrink
from moespec.spec.constraints import sizes, validate, violations
from moespec.spec.counterexamples import example
from moespec.spec.reference import reference
from moespec.spec.registry import operators, versions
from support.calls import make_call


def elements(ranks):
    return sum(array.size for rank in ranks for array in rank.values())


@pytest.mark.parametrize("op", [op.name for op in operators()])
def test_a_kernel_that_always_fails_gets_a_tiny_valid_call(op):
    case = max(
        (each for each in suite("quick", 0, [op], opset=versions(op)[0].since_version) if not each.breaks),
        key=lambda each: elements(each.inputs()),
    )
    inputs = case.inputs()
    before = digest(inputs)

    def fails(ranks, attrs):
        validate(op, ranks, attrs)
        return True

    small, attrs = shrink(op, inputs, case.attrs, fails)
    validate(op, small, attrs)
    assert len(small) == len(inputs)
    assert elements(small) <= 16 * len(small)
    assert digest(inputs) == before


def test_it_stops_at_the_size_and_the_feature_that_cause_the_fault():
    ranks, attrs = make_call(
        "Experts", "float32", T=50, H=70, I=40, E=8, k=3, bias=True, limit=2.0, up_offset=1.0
    )

    def fails(ranks, attrs):
        """The kernel forgets b2 past column 32."""
        (inputs,) = ranks
        if "b2" in inputs:
            inputs = inputs | {"b2": inputs["b2"] * (np.arange(inputs["x"].shape[1]) < 32)}
        return not judge("Experts", ranks, attrs, [reference("Experts", inputs, attrs)]).passed

    (small,), attrs = shrink("Experts", ranks, attrs, fails)
    assert [sizes("Experts", small, attrs)[name] for name in "THIkL"] == [1, 33, 1, 1, 1]
    assert ("b1" in small, "b2" in small, attrs["limit"], attrs["up_offset"]) == (False, True, 0, 0)


def test_inputs_go_together_with_their_twins_and_their_attributes():
    attrs = {"norm_epsilon": 0.5, "activation_scheme": "fp8_static"}
    inputs, attrs = example("QuantizedExperts", attrs=attrs, present=["gamma", "z1", "z2", "a1", "a2"])
    (small,), attrs = shrink("QuantizedExperts", [inputs], attrs, lambda *call: True)
    assert list(small) == ["x", "ids", "weights", "w1", "s1", "w2", "s2"]
    assert (attrs["norm_epsilon"], attrs["activation_scheme"]) == (0, "none")


def test_a_candidate_is_validated_once(monkeypatch):
    ranks, attrs = make_call("Experts", "float32", bias=True, limit=2.0, up_offset=1.0)
    seen = []

    def noted(op, ranks, attrs):
        if not (broken := violations(op, ranks, attrs)):
            seen.append((digest(ranks), *attrs.values()))
        return broken

    monkeypatch.setattr("moespec.conformance.runner.shrink.violations", noted)
    shrink("Experts", ranks, attrs, lambda *call: True)
    assert len(seen) == len(set(seen)) > 0


def test_it_finds_the_one_token_that_matters():
    (inputs,), attrs = make_call("Experts", "float32", T=1000, H=4, I=4)
    inputs["x"][637] = np.inf
    (small,), _ = shrink("Experts", [inputs], attrs, lambda ranks, attrs: np.isinf(ranks[0]["x"]).any())
    assert small["x"].tolist() == [[np.inf]]


@pytest.mark.parametrize("attempts", [0, 5])
def test_attempts_are_bounded_and_a_call_that_cannot_shrink_comes_back(attempts):
    ranks, attrs = make_call("Combine", "float16")
    calls = []
    small, _ = shrink("Combine", ranks, attrs, lambda *call: bool(calls.append(call)), attempts=attempts)
    assert len(calls) == attempts
    assert digest(small) == digest(ranks)

"""The judge passes what the specification permits, and fails the smallest steps beyond it."""

from dataclasses import dataclass

import numpy as np
import pytest

from moespec.conformance.calibration import calibrate, correct_backends
from moespec.conformance.cases import suite
from moespec.conformance.judge import Expectation, comparisons, expect, judge
from moespec.conformance.judge.float_types import float_type
from moespec.conformance.stepwise import KERNELS, CorrectBackend
from moespec.conformance.stepwise.styles import ALL_ROUNDINGS, Style
from moespec.spec.reference import reference
from moespec.spec.registry import operator, operators
from moespec.spec.tensors import FLOAT_TYPES, round_to
from support.calls import ARITHMETIC_OPERATORS, make_call, random_call

PLAIN = Style("plain")
EVERY_ROUNDING = Style("every rounding", ALL_ROUNDINGS)
EVERY_TYPE = [(op, dtype) for op in ARITHMETIC_OPERATORS for dtype in operator(op).dtypes]


def run(op, call, style=PLAIN):
    return CorrectBackend(style).run_ranks(op, *call)


def broken_rules(op, call, outputs, **keywords):
    return {failure.rule for failure in judge(op, *call, outputs, **keywords).failures}


def changed(outputs, change):
    """With ``change`` applied in place to a float64 copy of the last rank's first output."""
    name, array = next(iter(outputs[-1].items()))
    values = array.astype(np.float64)
    change(values)
    return [*outputs[:-1], outputs[-1] | {name: round_to(values, array.dtype)}]


def times(factor, index=...):
    def change(values):
        values[index] *= factor

    return change


@pytest.mark.parametrize("op", [op.name for op in operators()])
def test_correct_backends_and_the_reference_pass_the_quick_tier(op):
    cases = [case for case in suite("quick", 0, [op], opset=2) if case.kind != "negative"]
    assert cases
    assert [alarm for score in calibrate(cases) for alarm in score.false_alarms] == []
    for case in cases:
        golden = reference(op, case.inputs(), case.attrs)
        assert judge(op, case.inputs(), case.attrs, golden, exact=case.exact).passed, case.id


def test_the_correct_backends_really_differ():
    call = make_call("QuantizedExperts", "float32", H=96, I=96, activation_bits=8, bias=True)
    halves = make_call("QuantizedExperts", "float16", H=96, I=96, activation_bits=8, bias=True)
    backends = [backend for backend in correct_backends() if "QuantizedExperts" in backend.supports]
    results = {
        tuple(backend.run_ranks("QuantizedExperts", *each)[0]["out"].tobytes() for each in (call, halves))
        for backend in backends
    }
    assert len(results) == len(backends) >= 8


@pytest.mark.parametrize("seed", [*range(100), 768, 944])
def test_no_false_alarm_on_awkward_data(seed):
    op, keywords = random_call(seed)
    call = make_call(op, **keywords)
    expectation = expect(op, *call)
    for backend in correct_backends():
        if not backend.options:
            assert expectation.judge(backend.run_ranks(op, *call)).failures == (), (backend.name, keywords)


@pytest.mark.parametrize("factor", [0.99, 1.01])
@pytest.mark.parametrize(("op", "dtype"), EVERY_TYPE)
def test_a_scale_error_of_one_percent_fails(op, dtype, factor):
    call = make_call(op, dtype, T=64, H=128, I=128)
    outputs = run(op, call, EVERY_ROUNDING)
    assert not broken_rules(op, call, outputs)
    assert broken_rules(op, call, changed(outputs, times(factor)))


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (times(1.01), "scale up"),
        (times(0.99), "scale down"),
        (times(1.02, np.s_[5]), "token variance"),
        (times(1.02, np.s_[:, -1]), "column variance"),
        (lambda values: np.add.at(values, (3, 7), 0.03), "outlier"),
    ],
)
def test_each_statistical_rule_sees_what_the_hard_bound_cannot(change, rule):
    call = make_call("Experts", "bfloat16", T=48, H=768, I=512, E=2)
    verdict = judge("Experts", *call, changed(run("Experts", call), change))
    assert verdict.error_over_bound <= 1
    assert rule in {failure.rule for failure in verdict.failures}


@dataclass(frozen=True)
class Truncating(Style):
    def store(self, values, dtype):
        return float_type(dtype).truncated(values.astype(np.float64)).astype(dtype)


@pytest.mark.parametrize(("op", "dtype"), [pair for pair in EVERY_TYPE if pair[1] != "float32"])
def test_truncating_only_the_result_fails(op, dtype):
    call = make_call(op, dtype, T=256, H=128, I=128)
    assert broken_rules(op, call, run(op, call, Truncating("truncating")))


@dataclass(frozen=True)
class NarrowAccumulator(Style):
    def dot(self, rows, weights, dtype):
        narrow = "float16" if dtype == np.float32 else dtype
        total = np.zeros((len(rows), len(weights)), np.float32)
        for start in range(0, rows.shape[1], 8):
            total += rows[:, start : start + 8] @ weights[:, start : start + 8].T
            total = total.astype(narrow).astype(np.float32)
        return total


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_a_narrow_accumulator_fails(dtype):
    call = make_call("Experts", dtype, H=256, I=256)
    assert broken_rules("Experts", call, run("Experts", call, NarrowAccumulator("narrow")))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("asked", "given"), [("gelu", "gelu_tanh"), ("gelu_tanh", "gelu")])
def test_the_other_gelu_fails_in_its_tail(dtype, asked, given):
    (inputs,), attrs = make_call("Experts", dtype, bias=True, activation=asked, gating="none")
    inputs |= {"x": inputs["x"] / 4, "b1": np.full_like(inputs["b1"], -3.2), "b2": inputs["b2"] * 0}
    inputs = {
        name: each.astype(inputs["w1"].dtype) if name in ("x", "b2") else each
        for name, each in inputs.items()
    }
    call = [inputs], attrs
    assert not broken_rules("Experts", call, run("Experts", call, EVERY_ROUNDING))
    assert broken_rules("Experts", call, run("Experts", ([inputs], attrs | {"activation": given})))


def test_tf32_conforms_only_when_declared():
    call = make_call("Experts", "float32", H=256)
    outputs = run("Experts", call, Style("tf32", tf32=True))
    assert broken_rules("Experts", call, outputs)
    assert not broken_rules("Experts", call, outputs, options=["tf32"])
    assert broken_rules("Experts", call, changed(outputs, times(0.99)), options=["tf32"])


def test_int8_activations_conform_only_when_allowed():
    allowed = make_call("QuantizedExperts", "bfloat16", activation_bits=8)
    outputs = run("QuantizedExperts", allowed, Style("int8", int8_block=0))
    assert not broken_rules("QuantizedExperts", allowed, outputs)
    assert broken_rules("QuantizedExperts", make_call("QuantizedExperts", "bfloat16"), outputs)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("skipped_width", [64, 48])
def test_both_quantisations_are_mandatory(dtype, skipped_width):
    class Unquantised(KERNELS["DispatchFFNCombine"]):
        def quantize(self, rows):
            codes, scales = super().quantize(rows)
            return (rows / scales if rows.shape[1] == skipped_width else codes), scales

    call = make_call("DispatchFFNCombine", dtype, H=64, I=48)
    assert broken_rules("DispatchFFNCombine", call, Unquantised(*call, PLAIN, {}).run_ranks())


@pytest.mark.parametrize("op", ["Experts", "QuantizedExperts", "DispatchFFNCombine"])
def test_a_poisoned_token_is_free_and_its_neighbour_is_not(op):
    call = make_call(op, "float16")
    outputs = run(op, call)
    call[0][0]["x"][4, 9] = np.inf
    assert not broken_rules(op, call, changed(outputs, times(np.nan, 4)))
    assert broken_rules(op, call, changed(outputs, times(np.nan, (5, 0)))) == {"hard bound"}


def test_overflow_of_an_intermediate_frees_only_its_token():
    call = make_call("Experts", "float16")
    call[0][0]["x"][4] *= 1000
    outputs = run("Experts", call, EVERY_ROUNDING)
    assert not np.isfinite(outputs[0]["out"][4]).all()
    assert not broken_rules("Experts", call, outputs)
    assert broken_rules("Experts", call, changed(outputs, times(2, 3)))


def test_a_token_without_experts_must_be_exactly_zero():
    call = make_call("Experts", "bfloat16")
    call[0][0]["ids"][2] = -1
    outputs = changed(run("Experts", call), lambda values: np.add.at(values, (2, 0), 1e-30))
    assert broken_rules("Experts", call, outputs) == {"hard bound"}


def test_moved_data_is_exact_and_rows_past_the_counts_are_free():
    x = np.array([[np.nan, 1e-40], [-0.0, 2]], np.float32)
    call = [{"x": x, "ids": np.array([[1, -1], [0, -1]], np.int32)}], {"num_experts": 2}
    outputs = run("Dispatch", call)
    assert np.isnan(outputs[0]["rows"][2:]).all()
    assert not broken_rules("Dispatch", call, changed(outputs, times(-1, (0, 0))))
    (failure,) = judge("Dispatch", *call, changed(outputs, times(0, (1, 1)))).failures
    assert (failure.output, failure.index, failure.rule, failure.got) == ("rows", (1, 1), "exact", 0)


def test_an_exact_case_permits_nothing():
    call = make_call("RaggedMatMul", "float32", x="integers", w="integers")
    outputs = changed(run("RaggedMatMul", call), times(1 + 2**-23, 0))
    assert not broken_rules("RaggedMatMul", call, run("RaggedMatMul", call), exact=True)
    assert not broken_rules("RaggedMatMul", call, outputs)
    assert broken_rules("RaggedMatMul", call, outputs, exact=True) == {"exact"}


@pytest.mark.parametrize("op", ARITHMETIC_OPERATORS)
def test_blocks_change_no_verdict(op, monkeypatch):
    call = make_call(op, "bfloat16", T=12, bias=True)
    good = run(op, call, EVERY_ROUNDING)
    bad = changed(good, times(-3, np.s_[..., -1, :]))
    whole = [judge(op, *call, outputs) for outputs in (good, bad)]
    monkeypatch.setattr(comparisons, "BLOCK_ELEMENTS", (1, 1))
    expectation = Expectation(op, *call, False, (), kept_elements=0)
    passed, failed = (expectation.judge(outputs) for outputs in (good, bad))
    assert passed.variance_ratio == pytest.approx(whole[0].variance_ratio, rel=0.1)
    assert (failed.failures[0].rank, failed.failures[0].index) == (len(good) - 1, whole[1].failures[0].index)


def test_a_bias_that_the_roundings_happen_to_cancel_is_still_permitted():
    """On this seed, rounding x hides most of the effect of flushing the subnormal weights."""
    wanted = "Experts/precision/float32/fine-small_terms-float16_weights"
    scores = calibrate(case for case in suite("full", 5, ["Experts"]) if case.id == wanted)
    assert {(score.cases, score.false_alarms) for score in scores if score.cases} == {(1, ())}

"""What the cases of the quantised formats promise: every code, every scale, and room inside real claims."""

from functools import cache

import numpy as np
import pytest

from moespec.conformance.cases import suite
from moespec.conformance.cases.conditions import implied
from moespec.conformance.coverage import coverage
from moespec.conformance.faults.realistic import realistic_claims
from moespec.spec.activation_schemes import SCHEMES
from moespec.spec.constraints import violations
from moespec.spec.reference import reference
from moespec.spec.registry import SUITE_VERSION, operator, operators
from moespec.spec.weight_formats import QuantizedMatrices
from support.claims import claims_on, inside, values

LAYER, PRODUCT = "QuantizedExperts", "QuantizedRaggedMatMul"


@cache
def group(op, name):
    return [case for case in suite(ops=[op], opset=2) if case.group == f"opset2_{name}"]


def matrices(case):
    attrs = operator(case.op).with_defaults(case.attrs)
    return QuantizedMatrices.of(case.inputs()[0], attrs, 2 if case.op == LAYER else None)


@pytest.mark.parametrize("op", [LAYER, PRODUCT])
def test_every_level_of_each_type_stands_alone_in_a_row(op):
    found = {}
    for each in map(matrices, group(op, "lone_codes")):
        if each.zeros is None:
            found.setdefault(each.form.element, set()).update(np.unique(each.form.decode(each.codes)))
    assert {name: len(levels) for name, levels in found.items()} == {
        "float8_e4m3fn": 253,
        "float4_e2m1fn": 15,
        "uint8": 256,
    }


def test_every_finite_scale_of_one_byte_is_used():
    found = {}
    for each in map(matrices, [*group(LAYER, "every_scale"), *group(PRODUCT, "every_scale")]):
        found.setdefault(each.scales.dtype.name, set()).update(each.scales.view(np.uint8).ravel().tolist())
    assert found == {"uint8": set(range(255)), "float8_e4m3fn": set(range(127))}


@pytest.mark.parametrize("op", [LAYER, PRODUCT])
def test_one_case_alone_has_zero_points_that_four_bits_cannot_hold(op):
    cases = [
        case for case in suite(ops=[op], opset=2) if case.recipe.get("zeros") and case.attrs["bits"] == 4
    ]
    assert [case.group for case in cases if matrices(case).zeros.max() > 15] == ["opset2_high_zeros"]


def test_poisoned_weights_leave_some_tokens_with_a_result():
    cases = [case for case in group(LAYER, "codes") if "poisoned" in case.id]
    for case in cases:
        with np.errstate(all="ignore"):
            has_result = reference(LAYER, case.inputs(), case.attrs)[0]["out"].any(axis=1)
        assert has_result.any(), case.id
        assert not np.isfinite(matrices(case).weights(1)).all()
    assert len(cases) == 8


def test_the_exact_rows_of_each_scheme_lie_off_its_levels():
    changed = {}
    for case in group(LAYER, "schemes"):
        scheme, (inputs,) = SCHEMES[case.attrs["activation_scheme"]], case.inputs()
        x = inputs["x"].astype(np.float64)
        changed[scheme.name] = np.mean(scheme.coarsened(x, inputs.get("a1", [1.0])[0]) != x)
    assert set(changed) == set(SCHEMES) - {"int8_token"}
    assert min(changed.values()) > 0.4


def test_only_opset_2_has_inputs_that_follow_from_others():
    assert not any(map(implied, operators(1)))
    assert implied(operator(LAYER)) == {
        f"present({name})" for name in ("gamma", "z2", "t1", "t2", "a1", "a2")
    }


@pytest.mark.parametrize(
    ("op", "limit"),
    [
        (LAYER, "present(z2) and dtype(s2) == 'bfloat16' and present(gamma) and present(expert_map)"),
        (LAYER, "present(t1) and present(a2) and A == L and L == 8"),
        (LAYER, "activation_scheme == 'fp8_static' and A == 1 and block_rows == 0 and gate_softcap == 30"),
        (PRODUCT, "K % 256 == 0 and bits == 4 and padded and R % 8 == 0 and present(bias)"),
        (PRODUCT, "all(counts % 16 == 0) and rank(rows) == 3 and activation_scheme == 'mxfp8'"),
        ("RaggedMatMul", "padded and all(counts >= 8)"),
        ("TopKRouter", "present(given_ids) and all(given_ids >= 0) and epsilon == 1e-6"),
    ],
)
def test_a_claim_on_any_variable_of_opset_2_gets_valid_cases_in_every_dtype(op, limit):
    cases = inside(op, limit, tier="quick", opset=2)
    assert {case.dtype for case in cases if "moved_from" in case.recipe} == set(operator(op).dtypes)
    assert [case.id for case in cases if violations(op, case.inputs(), case.attrs)] == []


def test_a_product_stays_as_deep_when_its_codes_grow():
    before = {case.id: case for case in suite("quick", ops=[PRODUCT], opset=2)}
    cases = [case for case in inside(PRODUCT, "bits == 8", tier="quick") if "moved_from" in case.recipe]
    assert cases
    assert all(values(case, "K") >= values(before[case.recipe["moved_from"]], "K") for case in cases)


def test_a_limit_on_an_absent_input_draws_no_data(monkeypatch):
    case = next(case for case in group(PRODUCT, "mix") if case.dtype == "float32")
    monkeypatch.setitem(vars(case), "inputs", None)
    assert case.keeps_to("dtype(row_scales) == 'uint8'", "all(row_scales > 0)")


@pytest.mark.parametrize(
    ("name", "model"), [("fp8-block-128", "deepseek_v3"), ("grouped-fp8-128", "qwen3_30b")]
)
def test_a_kernel_for_one_format_gets_150_cases_and_can_reach_the_floor(name, model):
    claims = realistic_claims()[name]
    ((op, (dtype,)),) = claims.supports.items()
    cases = [case for case in claims.suite("full", 0, [op], SUITE_VERSION) if not claims.excludes(case)]
    assert len(cases) >= 150
    assert {case.kind for case in cases} == {"dense", "exact", "edge", "precision", "model"}
    found = coverage(claims, cases, {case.id for case in cases}, set())
    assert found.gaps == []
    assert found.models[model] == [f"{op} in {dtype}, with its own fp8_block weights"]
    assert found.models["mixtral_8x7b"] == [f"{op} in {dtype}"]


def test_the_floor_asks_for_a_calibrated_scale_of_each_expert():
    cases = suite(ops=[PRODUCT], opset=2)
    shown = {case.id for case in cases if not case.recipe.get("per_expert")}
    gaps = coverage(claims_on(PRODUCT), cases, shown, set()).gaps
    assert ["present(input_scale) and A > 1" in gap for gap in gaps] == [True] * 4

"""The coverage floor, given which cases passed."""

from dataclasses import replace

import numpy as np
import pytest

from moespec.conformance.backend import all_dtypes
from moespec.conformance.cases import suite
from moespec.conformance.claims import Claims
from moespec.conformance.coverage import coverage, is_trivial
from support.claims import claims_on, inside

ONES = np.ones((2, 3), np.float32)
GRIDS = ("AlltoAllAllGatherBatchMatMul", "BatchMatMulReduceScatterAlltoAll")


def covered(op, *limits, dtypes=None, passed=lambda case: True):
    cases = inside(op, *limits, dtypes=dtypes)
    shown = {case.id for case in cases if passed(case)}
    return coverage(claims_on(op, *limits, dtypes=dtypes), cases, shown, {case.id for case in cases} - shown)


def test_a_claim_of_everything_can_reach_the_floor_on_one_rank_or_on_all():
    cases, claims = suite(opset=2), Claims(name="all", supports=all_dtypes(opset=2), opset=2)
    found = coverage(claims, cases, {case.id for case in cases}, set())
    assert (found.gaps, len(found.models)) == ([], 5)
    alone = {case.id for case in cases if case.ranks == 1}
    assert coverage(claims.up_to(1), cases, alone, set()).gaps == []
    assert {op for op in claims.supports if op not in claims.up_to(1).supports} == {*GRIDS}
    assert claims.up_to(4).supports == claims.supports
    gaps = coverage(replace(claims, supports=all_dtypes([GRIDS[0]]), max_ranks=1), cases, alone, set()).gaps
    assert ["the claims admit none" in gap for gap in gaps] == [True, True]
    gaps = coverage(replace(claims, supports=all_dtypes(["DispatchFFNCombine"])), cases, alone, set()).gaps
    assert ["world_size != 1" in gap for gap in gaps] == [True] * 3


def test_cases_whose_results_are_the_same_either_way_do_not_cover_a_value():
    def passed(case):
        """As a router does that takes softmax for sigmoid."""
        return case.attrs.get("score") != "sigmoid" or (case.attrs["k"], case.attrs.get("normalize")) == (
            1,
            1,
        )

    limits = ("not present(bias) and num_groups == 1 and k in (1, 2)",)
    cases = inside("TopKRouter", *limits, dtypes=("float32",))
    assert any(case.is_ordinary and case.attrs.get("score") == "sigmoid" and passed(case) for case in cases)
    (gap,) = covered("TopKRouter", *limits, dtypes=("float32",), passed=passed).gaps
    assert "score == 'sigmoid'" in gap
    gaps = covered("Combine", passed=lambda case: not case.is_ordinary).gaps
    assert [gap.partition(": ")[2] for gap in gaps] == ["too few dense cases passed."] * 3


def test_claims_too_large_for_the_suite_are_sent_to_a_models_sweep():
    (gap,) = covered("RaggedMatMul", "K == 7168 and N == 4096 and E == 256", dtypes=("bfloat16",)).gaps
    assert "--model" in gap


@pytest.mark.parametrize(
    ("lost", "gap"),
    [
        (
            lambda case: case.dtype == "float16",
            "RaggedMatMul in float16: no case with a result to show passed.",
        ),
        (lambda case: case.dtype == "float16" and case.attrs.get("transB"), "transB == 1"),
        (lambda case: case.dtype == "float32" and case.recipe["bias"], "dense cases passed"),
    ],
)
def test_each_dtype_needs_each_value_and_optional_input(lost, gap):
    (found,) = covered("RaggedMatMul", "K % 8 == 0", passed=lambda case: not lost(case)).gaps
    assert gap in found


def test_what_the_limits_exclude_is_not_asked_for_and_not_reported():
    found = covered(
        "TopKRouter",
        "score == 'softmax' and not present(bias) and E <= 128",
        "k in (2, 8)",
        dtypes=("float16",),
    )
    assert found.gaps == []
    assert "bias (absent), score (softmax), normalize (0, 1)" in found.sentences[-1]
    assert found.sentences[-1].endswith("k (2, 8).")
    assert found.models == {name: ["TopKRouter in float16"] for name in ("mixtral_8x7b", "qwen3_30b")}


@pytest.mark.parametrize("limit", ["T < 1", "H < 0", "dtype(rows) != 'float16'"])
def test_a_claim_that_admits_no_real_call_is_below_the_floor(limit):
    claims = claims_on("Combine", limit, dtypes=["float16"])
    (gap,) = coverage(claims, suite(ops=["Combine"]), set(), set()).gaps
    assert "the claims admit none" in gap


def test_a_claim_of_nothing_is_below_the_floor():
    assert coverage(Claims(name="none", supports={}), [], set(), set()).gaps
    assert coverage(Claims(name="none", supports={"Combine": []}), [], set(), set()).gaps


@pytest.mark.parametrize(
    ("inputs", "outputs", "trivial"),
    [
        ({"x": ONES}, {"out": 2 * ONES}, False),
        ({"x": ONES}, {"out": 0 * ONES}, True),
        ({"x": ONES}, {"out": np.nan * ONES}, True),
        ({"x": ONES}, {"out": ONES[:0]}, True),
        ({"x": ONES}, {"out": ONES.copy()}, True),
        ({"x": ONES}, {"out": 0 * ONES, "index": np.full(2, -1)}, True),
        ({"counts": np.array([0, 0])}, {"out": ONES}, True),
        ({"counts": np.array([0, 1])}, {"out": ONES}, False),
        ({"counts": np.array([1, 0])}, {"out": np.array([[[0.0], [5]], [[5], [5]]])}, True),
        ({"counts": np.array([0, 1])}, {"out": np.array([[[0.0], [0]], [[5], [0]]])}, False),
    ],
)
def test_a_result_is_trivial_if_it_needs_no_computing(inputs, outputs, trivial):
    assert is_trivial([inputs], [outputs]) == trivial

"""The coverage floor, given which cases passed."""

import numpy as np
import pytest

from moespec.conformance.backend import all_dtypes
from moespec.conformance.cases import suite
from moespec.conformance.claims import Claims
from moespec.conformance.coverage import coverage, is_trivial
from support.claims import claims_on, inside

ONES = np.ones((2, 3), np.float32)


def covered(op, *limits, dtypes=None, passed=lambda case: True):
    cases = inside(op, *limits, dtypes=dtypes)
    return coverage(claims_on(op, *limits, dtypes=dtypes), cases, {case.id for case in cases if passed(case)})


def test_a_claim_of_everything_can_reach_the_floor_on_one_rank_or_on_all():
    cases = suite()
    found = coverage(Claims(name="all", supports=all_dtypes()), cases, {case.id for case in cases})
    assert (found.gaps, len(found.models)) == ([], 5)
    alone = {case.id for case in cases if case.ranks == 1}
    found = coverage(Claims(name="all", supports=all_dtypes(), max_ranks=1), cases, alone)
    assert found.gaps == []
    assert sum("is not covered" in sentence for sentence in found.sentences) == 2
    gaps = coverage(Claims(name="all", supports=all_dtypes(["DispatchFFNCombine"])), cases, alone).gaps
    assert len(gaps) == 3
    assert all("world_size != 1" in gap for gap in gaps)


@pytest.mark.parametrize(
    ("lost", "gap"),
    [
        (
            lambda case: case.dtype == "float16",
            "RaggedMatMul in float16: no case with a result to show passed.",
        ),
        (lambda case: case.dtype == "float16" and case.attrs.get("transB"), "passed with transB == 1."),
        (lambda case: case.dtype == "float32" and case.recipe["bias"], "passed with present(bias)."),
    ],
)
def test_each_dtype_needs_each_value_and_optional_input(lost, gap):
    (found,) = covered("RaggedMatMul", "K % 8 == 0", passed=lambda case: not lost(case)).gaps
    assert found.endswith(gap)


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
    (gap,) = coverage(claims, suite(ops=["Combine"]), set()).gaps
    assert "the limits admit none" in gap


def test_a_claim_of_nothing_is_below_the_floor():
    assert coverage(Claims(name="none", supports={}), [], set()).gaps
    assert coverage(Claims(name="none", supports={"Combine": []}), [], set()).gaps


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
    ],
)
def test_a_result_is_trivial_if_it_needs_no_computing(inputs, outputs, trivial):
    assert is_trivial("Any", [inputs], {}, [outputs]) == trivial

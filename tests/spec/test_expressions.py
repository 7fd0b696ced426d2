import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moespec.errors import ExpressionError
from moespec.spec.call import Call, TensorInfo, call_with_arrays
from moespec.spec.constraints import check_expression, holds
from moespec.spec.counterexamples import example
from moespec.spec.registry import operator

INPUTS, ATTRS = example("Experts", last={"ids": 3})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("H % 5 == 0 and I == 6", True),
        ("2**40 * 2**40 > 2**63", True),
        ("-7 // 2 == -4 and min(T, k) == 2 and max(T, k) == 3", True),
        ("activation in ('gelu', 'relu')", False),
        ("activation not in ['gelu', 'relu']", True),
        ("not weight_on_input", True),
        ("1 < k < 2", False),
        ("dtype(w1) == 'float32' and rank(w1) == 3 and present(b2)", True),
        ("len('é') == 2", True),
        ("sum(ids) == 3", True),
        ("all(ids < 3)", False),
        ("all(ids < 3 or weights == 1)", True),
        ("all((ids if weights == 1 else 9) <= max(ids, sum(ids)))", True),
        ("  limit == 0.0\n", True),
        ("all(ids * 2**30 >= 0)", True),
        ("all(ids + 2**63 < 2**63)", False),
        ("all((ids >= 0) + (ids >= 0) == 2)", True),
        ("all(weights < 1.00000001)", True),
        ("all(len('ab' if ids else 'a') == 2)", False),
        ("all((2**63 if ids else -2**63) != 0)", True),
    ],
)
def test_value(text, expected):
    assert holds(text, "Experts", INPUTS, ATTRS) is expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("T > 0", None),
        ("T > 0 or H == 4", True),
        ("T > 0 or H == 5", None),
        ("T > 0 and H == 5", False),
        ("5 < H < T", False),
        ("T in (1, 2)", None),
        ("H // 0 == 1", None),
        ("(H if T else 1) == 4", None),
        ("all(x > 0)", None),
    ],
)
def test_unknown_spreads_no_further_than_it_must(text, expected):
    call = Call(operator("Experts"), {"x": TensorInfo("float32", (None, 4))}, {})
    assert call.evaluate(check_expression(text, "Experts")) is expected


@pytest.mark.parametrize("text", ["all(1 // ids > 0)", "all(x + weights < 0)", "all(x if ids else 0)"])
def test_elements_that_divide_by_zero_or_do_not_pair_up_are_unknown(text):
    inputs = INPUTS | {"x": np.ones((3, 1), np.float32)}
    assert (
        call_with_arrays(operator("Experts"), inputs, ATTRS).evaluate(check_expression(text, "Experts"))
        is None
    )


@pytest.mark.parametrize(("opening", "closing"), [("(0<", "<2)"), ("(", "in(0,2,1))")])
def test_work_does_not_multiply_with_nesting(opening, closing):
    assert holds(opening * 35 + "(1)" + closing * 35, "Experts", INPUTS, ATTRS)


def test_a_sum_does_not_wrap_round():
    inputs, attrs = example("RaggedMatMul")
    inputs["counts"] = np.array([2**63 - 1, 2**63 - 1, 2])
    assert not holds("sum(counts) <= R", "RaggedMatMul", inputs, attrs)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("__import__('os').getcwd()", "not part of the constraint language"),
        ("x.shape", "not part of the constraint language"),
        ("[H for H in ids]", "not part of the constraint language"),
        ("9**9**9", "not part of the constraint language"),
        ("1e999 > H", "not part of the constraint language"),
        ("H / 2 > 1", "division is written //"),
        ("hidden > 1", "hidden is not one of T, H"),
        ("activation * 2**40", "is a string where a number is needed"),
        ("activation == 1", "is a number where a string is needed"),
        ("ids == 0", "ids is a tensor"),
        ("H is 1", "the comparisons are"),
        ("H in (1, 2) == 1", "not part of the constraint language"),
        ("min(H)", "takes 2"),
        ("all(all(ids))", "does not nest"),
        ("H >", "invalid syntax"),
        ("H\0", "null bytes"),
        ("-" * 400 + "1", "nested too deeply"),
        ("H+" * 300 + "H", "at most 500 characters"),
        (7, "is a string, not int"),
    ],
)
def test_refusal_names_the_cause(text, reason):
    with pytest.raises(ExpressionError) as caught:
        check_expression(text, "Experts")
    assert reason in str(caught.value)


ATOMS = st.sampled_from(
    ["T", "H", "0", "-1", "2**63", "0.5", "'silu'", "activation", "ids", "x", "b1", "(1, 2)"]
)
FORMS = ["({} + {})", "({} * {})", "({} // {})", "({} % {})", "({} < {})", "({} == {})", "({} in {})"]
FORMS += [
    "({} or {})",
    "(not {})",
    "(-{})",
    "({} if {} else 1)",
    "all({})",
    "sum({})",
    "len({})",
    "max({}, {})",
]


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.recursive(ATOMS, lambda parts: st.builds(str.format, st.sampled_from(FORMS), parts, parts)))
def test_what_parses_can_be_evaluated(text):
    with contextlib.suppress(ExpressionError):
        assert holds(text, "Experts", INPUTS, ATTRS) in (True, False)

"""ExpertParallelExperts is Experts or QuantizedExperts, wherever its tokens and experts lie."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from moespec.conformance.judge import judge
from moespec.conformance.stepwise import KERNELS
from moespec.conformance.stepwise.styles import LOW_PRECISION
from moespec.spec.constraints import violations
from moespec.spec.placement import holders
from moespec.spec.reference import reference
from moespec.spec.registry import operator
from support.calls import make_call

OP = "ExpertParallelExperts"


def spread(op, dtype, holder, loads, *, mapped=True, **keywords):
    """A call on one device, and the same call on as many ranks as there are loads."""
    (whole,), attrs = make_call(op, dtype, T=sum(loads), E=len(holder), **keywords)
    holder, starts = np.array(holder, np.int32), np.cumsum([0, *loads])
    ranks = [
        {
            name: each[start:end] if name in ("x", "ids", "weights") else each[holder == rank]
            for name, each in whole.items()
        }
        | ({"placement": holder} if mapped else {})
        for rank, (start, end) in enumerate(pairwise(starts))
    ]
    own = {name: each for name, each in attrs.items() if name != "expert_start"}
    own |= {"world_size": len(loads), "group": "ep", "num_experts": len(holder)}
    return (whole, attrs), (ranks, operator(OP).with_defaults(own))


def test_the_first_ranges_are_the_longer_ones():
    assert holders(7, 3).tolist() == [0, 0, 0, 1, 1, 2, 2]
    assert holders(2, 4).tolist() == [0, 1]


@pytest.mark.parametrize("op", ["Experts", "QuantizedExperts"])
def test_the_schema_keeps_the_attributes_and_rules_of_one_device(op):
    ours, theirs = operator(OP), operator(op)
    differing = {name for name, each in theirs.attributes.items() if ours.attributes.get(name) != each}
    assert differing <= {"expert_start", "num_experts", "bits"}
    assert set(theirs.inputs) - set(ours.inputs) == {"expert_map"}
    rules = {str(each.expression) for each in ours.constraints}
    lacking = [str(each.expression) for each in theirs.constraints if str(each.expression) not in rules]
    # These are about a shard or its sizes, or have gained the case of float weights.
    reworded = ("expert_", "L >= 1", "T * k", "dtype(w1) == dtype(x)", "bits == 8 or", "not present(z1) or")
    assert [each for each in lacking if not any(words in each for words in reworded)] == []


@pytest.mark.parametrize("op", ["Experts", "QuantizedExperts"])
@pytest.mark.parametrize(
    ("holder", "loads", "mapped"),
    [([0, 0, 1, 1, 2], (3, 0, 5), False), ([0, 1], (2, 2, 2), False), ([2, 0, 2, 2, 0], (0, 4, 1), True)],
)
def test_the_result_is_that_of_one_device(op, holder, loads, mapped):
    alone, together = spread(op, "bfloat16", holder, loads, mapped=mapped, bias=True, H=16, I=8)
    outputs = reference(OP, *together)
    assert [len(each["out"]) for each in outputs] == list(loads)
    assert np.array_equal(np.concatenate([each["out"] for each in outputs]), reference(op, *alone)["out"])


def test_a_wrong_placement_is_refused_with_its_rank():
    _, (ranks, attrs) = spread("Experts", "float32", [1, 0, 1], (1, 1), H=2, I=2)
    (error,) = violations(OP, [ranks[0], ranks[1] | {"placement": np.array([1, 1, 0], np.int32)}], attrs)
    assert "placement[1] is 0 on rank 0 and 1 on rank 1" in str(error)
    (error,) = violations(OP, ranks[::-1], attrs)
    assert "rank 0 is given 1 experts, and has L = 2" in str(error)


def test_a_failure_names_the_rank_and_its_own_token():
    _, call = spread("Experts", "bfloat16", [0, 1, 2, 2], (5, 0, 6))
    outputs = reference(OP, *call)
    assert judge(OP, *call, outputs).passed
    outputs[2]["out"][0, 7] += 8
    failure = judge(OP, *call, outputs).failures[0]
    assert (failure.rank, failure.index, failure.rule) == (2, (0, 7), "hard bound")


@pytest.mark.parametrize("dtype", operator(OP).dtypes)
def test_each_transport_fails_as_any_other(dtype):
    _, (ranks, attrs) = spread("Experts", dtype, [0, 0, 1, 1], (2, 2), H=256)
    calls = [
        attrs | {"transport_scheme": each}
        for each in operator(OP).attributes["transport_scheme"].schema["enum"]
    ]
    results = [KERNELS[OP](ranks, each, LOW_PRECISION, {}).run_ranks() for each in calls]
    passed = [[judge(OP, ranks, asked, got).passed for got in results] for asked in calls]
    assert np.array_equal(passed, np.eye(len(calls), dtype=bool))


def test_the_weight_may_multiply_h_although_one_device_must_not_do_so():
    (whole, attrs), (ranks, own) = spread("Experts", "float16", [0, 1], (4, 4))
    # h times such a weight flushes, where y times it does not.
    for inputs in (whole, *ranks):
        inputs |= {"weights": inputs["weights"] / 2**11, "w2": inputs["w2"] * 2**11}
    style = replace(LOW_PRECISION, weighs_hidden=True, flushes=True)
    outputs = KERNELS[OP](ranks, own, style, {}).run_ranks()
    assert judge(OP, ranks, own, outputs).passed
    joined = {"out": np.concatenate([each["out"] for each in outputs])}
    assert not judge("Experts", [whole], attrs, [joined]).passed

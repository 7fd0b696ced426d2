"""Legal sets: every choice that rounding explains passes, and no other."""

from itertools import combinations, product

import numpy as np
import pytest

from moespec.conformance.judge import judge
from moespec.conformance.judge.choice import Ranking, exact_ties
from moespec.spec.reference import reference
from moespec.spec.tensors import round_to
from support.calls import make_call


@pytest.mark.parametrize("seed", range(25))
def test_ranking_agrees_with_enumeration(seed):
    rng, size = np.random.default_rng(seed), 5
    centre, count = rng.integers(0, 5, (1, size)), int(rng.integers(0, size + 1))
    radius = rng.uniform(0, 1.2, 5)[centre]
    ranking = Ranking(centre - radius, centre + radius, exact_ties(centre))

    def precedes(a, b):
        return ranking.low[0, a] > ranking.high[0, b] or (centre[0, a] == centre[0, b] and a < b)

    legal = [
        np.isin(range(size), best)
        for best in combinations(range(size), count)
        if not any(precedes(other, one) for one in best for other in set(range(size)) - set(best))
    ]
    always, never = ranking.certainties(count)
    assert (always[0] == np.all(legal, axis=0)).all()
    assert (never[0] == ~np.any(legal, axis=0)).all()
    for marks in np.array(list(product((-1, 0, 1), repeat=size))):
        possible = any(best[marks == 1].all() and not best[marks == -1].any() for best in legal)
        assert ranking.allows(marks[None] == 1, marks[None] == -1, count)[0] == possible


def route(logits, ids, weights=None, bias=None, **attrs):
    """The failures of one token's routing. By default the weights are the true sigmoids of ``ids``."""
    inputs = {"logits": np.array([logits], np.float32)}
    if bias is not None:
        inputs["bias"] = np.array(bias, np.float32)
    if weights is None:
        weights = 0.5 + np.tanh(np.take(logits, ids, mode="clip") / 2) / 2
    outputs = {"ids": np.array([ids], np.int32), "weights": np.array([weights], np.float32)}
    attrs = {"k": len(ids), "score": "sigmoid"} | attrs
    return [str(failure) for failure in judge("TopKRouter", [inputs], attrs, [outputs]).failures]


GROUPS = {"num_groups": 3, "top_groups": 1}
PAIRS = GROUPS | {"group_score": "top2_sum"}


@pytest.mark.parametrize(
    ("logits", "attrs", "legal"),
    [
        ([0, 2, 1], {}, [[1, 2]]),
        ([1, 1, 1], {}, [[0, 1]]),
        ([18, 20, 0], {}, [[0, 1], [1, 0]]),
        ([20, 18, 20], {}, [[0, 1], [1, 0], [0, 2]]),
        ([0, 0, 0], {"bias": [0, 0.5, 0.25]}, [[1, 2]]),
        ([-np.inf, 0, -np.inf], {}, [[1, 0]]),
        ([3, -3, 2, 2, 1, 1], GROUPS, [[0, 1]]),
        ([3, -3, 2, 2, 1, 1], PAIRS, [[2, 3]]),
        ([0, 0, 2, 1, 1.5, 2], GROUPS, [[2, 3]]),
        ([0, 0, 1, 2, 2, 1], PAIRS, [[3, 2]]),
        ([18, 0, 20, 1, 2, 2], GROUPS, [[0, 1], [2, 3]]),
        ([5, 4, 3, 0, 1, 2], GROUPS | {"top_groups": 2}, [[0, 1]]),
        ([5, -1, 3, 0, 1, 2], GROUPS | {"top_groups": 2}, [[0, 2]]),
        ([0, 0, 0, 0, 0, 0], GROUPS | {"bias": [-3, -2, -4, -4, -1, -5]}, [[4, 5]]),
    ],
)
def test_exactly_the_legal_routings_pass(logits, attrs, legal):
    every = [list(ids) for ids in product(range(-1, len(logits) + 1), repeat=2)]
    assert [ids for ids in every if not route(logits, ids, **attrs)] == sorted(legal)


def test_a_wrong_tie_is_explained():
    assert route([0, 1, 1], [2]) == [
        "ids[0, 0]: got 2. Rule 'legal choice': expert 1 must come before expert 2: "
        "they tie exactly, and ties go to the lower index. Declaring the options ['any_tie'] permits this"
    ]


def test_weights_belong_to_the_chosen_expert_and_leave_out_the_bias():
    assert "expert 1" in route([0, 0], [1], weights=[0.75], bias=[0, 0.25])[0]
    assert not route([0, 0], [1], weights=[0.5], bias=[0, 0.25])


def test_a_poisoned_row_needs_only_distinct_ids_in_range():
    assert not route([np.nan, 0, 1], [0, 1], weights=[np.nan, 7])
    assert "distinct" in route([np.nan, 0, 1], [0, 0])[0]


def test_scores_too_small_to_normalise_still_need_weights_in_range():
    call = {"logits": [-200, -200], "ids": [0, 1], "normalize": 1, "scale": 2.0}
    assert not route(**call, weights=[0, 2])
    assert route(**call, weights=[np.nan, 0])
    assert route(**call, weights=[2.1, 0])


def expert_choice(gaps, taken):
    """Whether expert 0, with room for one, may take these tokens. Expert 1 takes the last token."""
    (inputs,), attrs = make_call("ExpertChoiceMoE", "bfloat16", T=len(gaps) + 1, E=2, capacity=1)
    inputs["gate"] = round_to(np.array([[[gap, 0.0] for gap in [*gaps, -9]]]), "bfloat16")
    out = inputs["x"].copy()
    for token in taken:
        alone = inputs | {name: inputs[name][:, [token, -1]] for name in ("x", "gate")}
        out[:, [token, -1]] = reference("ExpertChoiceMoE", alone, attrs)["out"]
    if not taken:
        out[:, -1] = reference("ExpertChoiceMoE", inputs, attrs)["out"][:, -1]
    return judge("ExpertChoiceMoE", [inputs], attrs, [{"out": out}]).passed


@pytest.mark.parametrize(
    ("gaps", "legal"),
    [([1, 2, 0], [[1]]), ([1, 1, 0], [[0]]), ([8, 9, 0], [[0], [1]]), ([9, 9, 8], [[0], [2]])],
)
def test_exactly_the_legal_expert_choices_pass(gaps, legal):
    every = [list(taken) for size in range(4) for taken in combinations(range(3), size)]
    assert [taken for taken in every if expert_choice(gaps, taken)] == legal


def test_either_code_is_legal_at_a_half_way_point_and_no_other():
    (inputs,), attrs = make_call("DispatchFFNCombine", "float32", T=1, H=4, I=8, k=1)

    def passes(second):
        given, computed = (
            inputs | {"x": np.array([[127, each, 3, 0]], np.float32)} for each in (2.5, second)
        )
        return judge(
            "DispatchFFNCombine", [given], attrs, reference("DispatchFFNCombine", [computed], attrs)
        ).passed

    assert [passes(code) for code in (2, 3, 30)] == [True, True, False]

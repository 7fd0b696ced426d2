"""The suite's inventory: its ids, its coverage of attributes and sizes, and its reproducibility."""

import json
import re
from collections import defaultdict
from functools import cache, partial
from itertools import combinations, product

import numpy as np
import pytest

from moespec.conformance import cases
from moespec.conformance.cases import KINDS, digest
from moespec.conformance.cases.conditions import may_hold, point_of
from moespec.conformance.cases.covering import covering
from moespec.conformance.cases.facts import facts
from moespec.conformance.cases.random import Random
from moespec.conformance.cases.search import Space
from moespec.errors import MoespecError
from moespec.spec.call import TensorInfo
from moespec.spec.constraints import sizes, violations
from moespec.spec.registry import OPSET_VERSION, operator, operators
from support.suite_digests import frozen_path, suite_digests

OPERATORS = [op.name for op in operators()]
suite = partial(cases.suite, opset=OPSET_VERSION)


@cache
def valid_cases(op, tier="full"):
    return [case for case in suite(tier, ops=[op]) if not case.breaks]


def described(case, rank=0):
    return {name: TensorInfo(*spec) for name, spec in case.signatures()[rank].items()}


@pytest.mark.parametrize("version", sorted(int(path.stem) for path in frozen_path(1).parent.iterdir()))
def test_a_released_suite_never_changes(version):
    # New cases belong to a new version: see "Changing the suite" in docs/cases.md.
    assert suite_digests(version) == json.loads(frozen_path(version).read_text())


def test_the_random_source_gives_known_values():
    random = Random("known")
    assert random.integers(0, 99, (4,)).tolist() == [40, 91, 2, 41]
    assert random.normal((2,)).tobytes().hex() == "c2db853f38458dbd"
    values = random.normal((200_000,), 3.0)
    assert abs(values.mean()) < 0.03
    assert abs(values.std() - 3) < 0.03


def test_ids_are_unique_and_safe_as_paths_and_shell_words():
    ids = [case.id for case in suite("large")]
    assert len({each.lower() for each in ids}) == len(ids)
    # That ending is kept for the cases that are moved inside claims.
    assert not [each for each in ids if re.search(r"-moved\d*(-ranks\d+)?$", each)]
    assert [each for each in ids if not re.fullmatch(r"(\w[\w-]*/){3}\w[\w-]*", each, re.ASCII)] == []
    assert max(map(len, ids)) <= 160


def test_a_case_is_the_same_in_every_tier_and_selection():
    quick, full, large = ({case.id: case for case in suite(tier)} for tier in ("quick", "full", "large"))
    assert all(full[name] == case for name, case in quick.items())
    assert all(large[name] == case for name, case in full.items())
    assert suite("full", ops=["Combine"]) == [case for case in full.values() if case.op == "Combine"]


def test_another_seed_keeps_the_ids_and_changes_data_and_sizes():
    pairs = [pair for pair in zip(suite("quick", 0), suite("quick", 7), strict=True) if not pair[0].breaks]
    assert all(old.id == new.id for old, new in pairs)
    assert all(digest(old.inputs()) != digest(new.inputs()) for old, new in pairs if old.kind == "dense")
    assert sum(old.signatures() != new.signatures() for old, new in pairs) > 0.8 * len(pairs)


def test_unknown_tiers_and_operators_are_named():
    with pytest.raises(MoespecError, match="no tier is called 'huge'"):
        suite("huge")
    with pytest.raises(MoespecError, match="did you mean Experts"):
        suite("quick", ops=["Expert"])


@pytest.mark.parametrize("op", OPERATORS)
def test_inputs_match_their_signatures_and_break_only_what_they_say(op):
    for case in suite("full", seed=20261225, ops=[op]):
        inputs = case.inputs()
        found = [{name: (each.dtype.name, each.shape) for name, each in rank.items()} for rank in inputs]
        assert found == case.signatures(), case.id
        assert all(
            each.flags.c_contiguous and each.flags.writeable for rank in inputs for each in rank.values()
        )
        broken = violations(op, inputs if case.ranks > 1 else inputs[0], case.attrs)
        assert [error.constraint for error in broken] == ([case.breaks] if case.breaks else []), case.id
        json.dumps(case.recipe, allow_nan=False)


@pytest.mark.parametrize("op", OPERATORS)
def test_sizes_and_attributes_are_valid_under_many_seeds(op):
    for seed in (-1, 1, 2):
        for case in suite("large", seed, [op])[seed::3]:
            assert case.breaks or violations(op, described(case), case.attrs) == [], case.id


@pytest.mark.parametrize("op", OPERATORS)
def test_every_kind_is_there_and_every_dtype_in_each_tier(op):
    # No score of the router is exact.
    assert {case.kind for case in suite("full", ops=[op])} == set(KINDS) - {"exact" * (op == "TopKRouter")}
    assert {case.dtype for case in valid_cases(op, "quick")} == set(operator(op).dtypes)


@pytest.mark.parametrize("op", OPERATORS)
def test_every_constraint_has_a_negative_case(op):
    missing = {each.id for each in operator(op).constraints} - {
        case.breaks for case in suite("full", ops=[op])
    }
    # A backend need not refuse the range limits of the two operators on a grid.
    unchecked = {
        "AlltoAllAllGatherBatchMatMul": (4, 5, *range(21, 26)),
        "BatchMatMulReduceScatterAlltoAll": (4, 5, 16, 17, 18, 21),
    }
    assert missing == {f"{op}.C{number}" for number in unchecked.get(op, ())}


def features(case):
    """What a kernel might branch on: dtypes, optional inputs, listed values, and default or not."""
    op, signature = operator(case.op, 1), case.signatures()[0]
    attrs = op.with_defaults(case.attrs)
    found = {"dtypes": tuple(dict.fromkeys(dtype for dtype, _ in signature.values() if "float" in dtype))[:1]}
    if "w1" in signature:
        found["dtypes"] += (signature["w1"][0],)
    found |= {name: name in signature for name, tensor in op.inputs.items() if tensor.optional}
    for name, attribute in op.attributes.items():
        if "enum" in attribute.schema:
            found[name] = attrs[name]
        elif not attribute.required:
            found[name] = attrs[name] != attribute.default
    return found


# The pairs that constraints forbid, and the grids of more than eight ranks.
IMPOSSIBLE = [
    *({("alpha", True), ("activation", name)} for name in ("gelu", "gelu_tanh", "relu", "relu2")),
    *({("gating", "none"), (name, True)} for name in ("up_offset", "limit", "limit_after_activation")),
    {("limit", False), ("limit_after_activation", 1)},
    {("num_groups", False), ("top_groups", True)},
    {("num_groups", False), ("group_score", "top2_sum")},
    {("use_pad", 1), ("reverse_token_drop", 1)},
    {("act_type", 0), ("output_y3_flag", 1)},
    {("world_size", True), ("group", False)},
    {("world_size", False), ("group", True)},
    {("ep_world_size", 4), ("tp_world_size", 4)},
]


@pytest.mark.parametrize("op", [op.name for op in operators(1)])
def test_attributes_optional_inputs_and_dtypes_are_covered_pairwise(op):
    rows = [features(case) for case in suite(ops=[op], opset=1) if case.kind in ("dense", "exact")]
    levels = defaultdict(set)
    for row in rows:
        for name, value in row.items():
            levels[name].add(value)
    for name, attribute in operator(op, 1).attributes.items():
        if name in levels and not name.endswith("p_world_size"):
            assert levels[name] == set(attribute.schema.get("enum", (False, True))), name
    seen = {frozenset(pair) for row in rows for pair in combinations(row.items(), 2)}
    wanted = [
        {(first, a), (second, b)}
        for first, second in combinations(levels, 2)
        for a, b in product(levels[first], levels[second])
    ]
    assert [pair for pair in wanted if frozenset(pair) not in seen and pair not in IMPOSSIBLE] == []


@pytest.mark.parametrize("op", [op for op in operators() if op.since_version > 1], ids=lambda op: op.name)
def test_every_valid_pair_of_what_opset_2_lets_a_kernel_branch_on_has_a_case(op):
    subjects, space = list(facts(op, ()).values()), Space(op, ())
    points = [point_of(case.calls()[0]) for case in valid_cases(op.name) if case.kind in ("dense", "exact")]
    holding = {
        fact: {number for number, point in enumerate(points) if may_hold(op, fact, point)}
        for each in subjects
        for fact in each
    }
    pairs = [pair for two in combinations(subjects, 2) for pair in product(*two)]
    missing = [(a, b) for a, b in pairs if not holding[a] & holding[b] and space.admits(a, b)]
    assert not missing, str(missing)


def test_a_covering_array_holds_every_triple_and_no_conflict():
    shape = (5, 3, 2, 2, 4, 3)
    rows = covering(shape, tuple(range(6)), 3, frozenset({((1, 2), (2, 1))}))
    for factors in combinations(range(6), 3):
        possible = [
            dict(zip(factors, each, strict=True)) for each in product(*(range(shape[f]) for f in factors))
        ]
        allowed = {tuple(each.values()) for each in possible if (each.get(1), each.get(2)) != (2, 1)}
        assert {tuple(row[f] for f in factors) for row in rows} == allowed
    assert len(rows) < 100


@pytest.mark.parametrize(
    ("op", "thresholds"),
    [
        ("TopKRouter", {"T": 65536, "E": 4096}),
        ("RandomRouting", {"T": 65536}),
        ("GateDispatchPartial", {"T": 65536, "H": 65536}),
        ("Dispatch", {"T": 65536, "H": 65536, "k": 64}),
        ("RaggedMatMul", {"R": 65536, "K": 16384, "N": 8192, "E": 1024}),
        ("QuantizedRaggedMatMul", {"R": 65536, "K": 16384, "N": 8192, "E": 1024}),
        ("Combine", {"T": 65536, "H": 65536, "k": 64}),
        ("Experts", {"T": 65536, "H": 16384, "I": 16384, "L": 1024, "k": 32}),
        ("QuantizedExperts", {"T": 65536, "H": 16384, "I": 16384, "L": 1024, "k": 32}),
        ("ExpertChoiceMoE", {"S": 65536, "H": 4096, "I": 4096, "E": 256}),
        ("DispatchFFNCombine", {"T": 65536, "H": 8192, "I": 4096, "L": 256, "k": 32}),
    ],
)
def test_each_size_passes_its_thresholds_in_every_dtype(op, thresholds):
    found = [(case.dtype, sizes(op, described(case), case.attrs)) for case in valid_cases(op)]
    for size, threshold in thresholds.items():
        assert {dtype for dtype, each in found if each[size] > threshold} == set(operator(op).dtypes), size


def test_the_large_tier_passes_two_to_the_31_elements():
    def most_elements(case):
        return max(np.prod(shape, dtype=np.int64) for _, shape in case.signatures()[0].values())

    for op in ("RaggedMatMul", "Combine", "Experts", "QuantizedExperts", "QuantizedRaggedMatMul"):
        assert max(map(most_elements, valid_cases(op, "large"))) > 2**31


def test_ranks_and_grids():
    assert {case.ranks for case in suite("quick")} == {1, 2, 4}
    assert {case.ranks for case in valid_cases("DispatchFFNCombine")} == {1, 2, 4, 8}
    assert {case.ranks for case in valid_cases("ExpertParallelExperts")} == {1, 2, 3, 4, 8}
    assert {case.ranks for case in valid_cases("ExpertParallelExperts", "large")} >= {16, 18}
    for op in ("AlltoAllAllGatherBatchMatMul", "BatchMatMulReduceScatterAlltoAll"):
        grids = {(case.attrs["ep_world_size"], case.attrs["tp_world_size"]) for case in valid_cases(op)}
        assert grids == {(2, 2), (4, 2), (2, 4)}

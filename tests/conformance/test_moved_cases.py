"""Cases inside a backend's claims: how many there are, and that each is still what its recipe was for."""

import json
import random
from collections import Counter
from itertools import combinations

import numpy as np
import pytest

from moespec.conformance.cases import SUITE_VERSION, digest, suite
from moespec.conformance.cases.models import MODELS
from moespec.errors import FormatError
from moespec.spec.constraints import holds, violations
from moespec.spec.registry import operator, operators
from support.claims import SWIGLU, claims_on, inside, values

ALIGNED = (*SWIGLU, "dtype(w1) == dtype(x)", "H % 128 == 0 and I % 128 == 0")


def moved(cases):
    return [case for case in cases if "moved_from" in case.recipe]


def assert_valid(cases, limits):
    for case in cases:
        inputs = case.inputs()
        assert violations(case.op, inputs, case.attrs) == [], case.id
        assert all(holds(limit, case.op, rank, case.attrs) for limit in limits for rank in inputs), case.id
        assert case.id.split("/")[2] == case.dtype == next(iter(inputs[0].values())).dtype.name
        json.dumps(case.recipe, allow_nan=False)


def test_a_plain_swiglu_kernel_in_multiples_of_128_gets_150_cases_a_dtype():
    cases = inside("Experts", *ALIGNED)
    counts = Counter(case.dtype for case in cases)
    assert set(counts) == set(operator("Experts").dtypes)
    assert min(counts.values()) >= 150
    assert len({case.id for case in cases}) == len(cases)


@pytest.mark.parametrize("dtype", operator("Experts").dtypes)
def test_sizes_still_pass_their_thresholds_and_every_model_has_its_experts(dtype):
    found = [values(case, *"THILkE") for case in inside("Experts", *ALIGNED) if case.dtype == dtype]
    assert np.all(np.max(found, axis=0)[:5] > (65536, 16384, 16384, 1024, 32))
    assert {(model.k, model.E) for model in MODELS.values()} <= {each[4:] for each in found}
    assert {0, 1, 2, 3, 4, 129, 257} <= {each[0] for each in found}
    assert {np.sign(H - I) for _, H, I, *_ in found} == {-1, 0, 1}


def test_a_moved_case_keeps_the_property_that_it_is_for():
    (runs,) = [case for case in inside("Experts", *ALIGNED) if "/bfloat16/usual-runs-moved" in case.id]
    counts = np.bincount(runs.inputs()[0]["ids"].ravel() + 1, minlength=13)[1:]
    assert {0, 17, 33, 65} <= set(counts)
    full = moved(inside("GateDispatchPartial", "T % 64 == 0 and num_experts == 8"))
    full = [case for case in full if case.recipe["room"] == "exactly_full"]
    assert full
    assert all(
        T * k == 8 * capacity for T, k, capacity in (values(each, "T", "k", "capacity") for each in full)
    )
    assert not [case for case in inside("Combine", "T >= 1") if "no_tokens" in case.id]


def test_the_cases_are_a_function_of_seed_and_claims_and_tiers_nest():
    limits = ("K % 16 == 0 and N <= 48",)
    quick, again = (inside.__wrapped__("RaggedMatMul", *limits, tier="quick") for _ in range(2))
    assert moved(quick) == moved(again) != []
    assert [digest(case.inputs()) for case in quick] == [digest(case.inputs()) for case in again]
    assert all(case in inside("RaggedMatMul", *limits) for case in quick)
    assert quick != inside("RaggedMatMul", *limits, tier="quick", seed=1)


def test_no_case_is_lost_to_a_move_and_suite_1_has_none():
    claims = claims_on("Combine", "H % 64 == 0")
    cases = claims.suite("full", 0, ["Combine"], SUITE_VERSION)
    assert [case for case in cases if "moved_from" not in case.recipe] == suite(ops=["Combine"])
    assert claims.suite("full", 0, ["Combine"], 1) == suite(ops=["Combine"], version=1)
    assert claims_on("Combine").suite("full", 0, ["Combine"], SUITE_VERSION) == suite(ops=["Combine"])


@pytest.mark.parametrize(
    ("op", "limit"),
    [
        ("Experts", "H == 2 * I and I % 48 == 5"),
        ("Experts", "H == 1234 and I == 77 and k in (6, 8) and k <= L"),
        ("Experts", "not (H < 100 or T * k > 12) and limit == 7 and alpha == 1.702"),
        ("Experts", "(T % 16 == 0 if dtype(x) == 'float16' else T == 3) and 2 < up_offset < 3"),
        ("Experts", "all(ids >= 0) and all(weights >= 1) and all(-1 < x < 1)"),
        ("Experts", "all(expert_start <= ids < expert_start + L) and expert_start >= 64"),
        (
            "QuantizedExperts",
            "block_size == 128 and bits == 4 and gating == 'none' and activation == 'relu2'",
        ),
        ("TopKRouter", "E == 256 and num_groups == 8 and top_groups == 4 and scale == 2.5 and present(bias)"),
        ("RaggedMatMul", "all(counts % 128 == 0) and K % 128 == 0"),
        ("RaggedMatMul", "all(counts > 20) and sum(counts) == R"),
        ("Dispatch", "all(ids != -1) and num_experts % 32 == 0"),
        ("GateDispatchPartial", "capacity % 128 == 0 and capacity > 0 and L == num_experts"),
        ("Combine", "R == T * k and H % 512 == 0"),
        ("RandomRouting", "k == 7 and T % 10 == 0"),
        ("ExpertChoiceMoE", "S % 128 == 0 and C == 8"),
        ("DispatchFFNCombine", "world_size == 4 and T % 8 == 0 and max_output_size >= world_size * T * k"),
        ("ExpertParallelExperts", "world_size == 4 and E == 64 and not present(placement) and all(ids >= 0)"),
        ("ExpertParallelExperts", "block_size == 16 and present(placement) and L == 3 and T % 2 == 0"),
        ("AlltoAllAllGatherBatchMatMul", "H % 32 == 0 and c == 5 and present(bias) and rank(bias) == 3"),
        ("BatchMatMulReduceScatterAlltoAll", "h % 32 == 0 and c == 5 and tp_world_size == 4"),
    ],
)
def test_any_claim_gets_valid_cases_in_every_dtype(op, limit):
    cases = inside(op, limit, tier="quick")
    assert moved(cases)
    assert {case.dtype for case in cases} == set(operator(op).dtypes)
    assert_valid(cases, claims_on(op, limit).limits[op])


@pytest.mark.parametrize("op", operators(), ids=lambda op: op.name)
def test_random_claims_on_sizes_get_valid_cases(op):
    draw = random.Random(op.name)
    for _ in range(2):
        forms = ("{} % 8 == 0", "{} % 6 == 4", "{} <= 8", "{} >= 20", "{} in (4, 16)")
        sizes = draw.sample([name for name in op.sizes if name in "THIKNSm"], 1)
        limits = [draw.choice(forms).format(size) for size in sizes]
        cases = inside(op.name, *limits, tier="quick", seed=draw.randrange(99))
        assert cases, limits
        assert_valid(cases, limits)


def test_every_admitted_pair_of_options_meets_each_batch_size():
    limits = ("gating == 'none' or activation == 'silu'", "not present(b1) or weight_on_input", "H % 8 == 0")
    cases = inside("Experts", *limits, dtypes=("float16",))

    def options(case):
        call = case.calls()[0]
        names = ("activation", "gating", "weight_on_input", "limit_after_activation")
        return [
            *((name, call.value(name)) for name in names),
            *((name, call.present(name)) for name in ("b1", "b2")),
        ]

    admitted = {pair for case in cases for pair in combinations(options(case), 2)}
    assert (("activation", "gelu"), ("b1", True)) in admitted
    for batch in ("one", "few", "some", "many"):
        own = [case for case in cases if case.group == f"batch_{batch}"]
        assert {pair for case in own for pair in combinations(options(case), 2)} == admitted, batch


def test_each_value_that_a_limit_lists_gets_a_case():
    cases = inside("Combine", "H in (64, 2880, 7168) and k in (1, 6)", dtypes=("bfloat16",))
    assert {values(case, "H", "k") for case in cases} == {(H, k) for H in (64, 2880, 7168) for k in (1, 6)}


def test_real_widths_still_meet_many_tokens_many_experts_and_real_routing():
    found = [
        values(case, "R", "E")
        for case in inside("RaggedMatMul", "K == 7168 and N == 4096", dtypes=("float16",))
    ]
    assert np.all(np.max(found, axis=0) > (4096, 16))
    cases = inside("Experts", SWIGLU[0], "H == 7168 and I == 2048 and not present(b1)", dtypes=("float16",))
    assert np.all(np.max([values(case, "T", "L") for case in cases], axis=0) > (1024, 16))
    assert {values(case, "E", "k") for case in cases if "whole-deepseek" in case.id} == {(256, 8)}


def test_claims_of_only_huge_layers_get_few_cases():
    cases = inside("Experts", *SWIGLU, "H == 4096 and I == 14336 and L == 8 and k == 2", dtypes=("bfloat16",))
    assert 5 < len(cases) < 25
    assert {1, 4} <= {values(case, "T")[0].bit_length() for case in cases}


def test_counts_grow_to_whole_tiles_and_an_empty_expert_stays_empty():
    cases = moved(
        inside("RaggedMatMul", "all(counts % 128 == 0) and E <= 12 and K * N < 9999", dtypes=("float16",))
    )
    counts = [case.inputs()[0]["counts"] for case in cases]
    assert sum(each.any() for each in counts) > 50
    assert any(each.any() and not each.all() for each in counts)
    assert any(each.sum() < values(case, "R")[0] for each, case in zip(counts, cases, strict=True))


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("activation == 'gleu'", """names 'gleu', but activation is "silu", "gelu","""),
        ("activation not in ('silu', 'Relu')", "names 'Relu'"),
        ("'bf16' != dtype(x)", "but dtype(x) is 'float32', 'float16' or 'bfloat16'"),
        ("block_size in (16, 32)", "names 16, but block_size is 0, 32, 64, 128 or 256"),
        ("limit == -7", "but limit is a finite float >= 0"),
        ("H != 1.5", "but H is an integer"),
        ("H % 64", "is no condition: compare `H % 64`"),
        ("T > 0 and I % 64", "compare `I % 64`"),
        ("bits", "compare `bits`"),
        ("all(ids)", "compare `ids`"),
    ],
)
def test_a_limit_that_cannot_be_meant_is_an_error(limit, message):
    with pytest.raises(FormatError) as refusal:
        claims_on("QuantizedExperts", limit)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "limit", ["not H % 64", "weight_on_input", "present(b1)", "bits == 4.0", "limit <= 7.5"]
)
def test_a_condition_is_kept_as_written(limit):
    assert claims_on("QuantizedExperts", limit).limits == {"QuantizedExperts": [limit]}


def test_a_float_in_a_limit_means_the_float32_that_the_attribute_holds():
    cases = inside("Experts", "alpha == 1.702", tier="quick")
    assert {case.attrs["alpha"] for case in cases} == {float(np.float32(1.702))}


def test_a_wanted_moved_case_is_the_one_that_the_whole_tier_has():
    within = {"Combine": ["dtype(rows) in ['float32', 'float16']", "H % 64 == 0"]}
    whole = suite("full", ops=["Combine"], within=within)
    one_of_each_group = {case.group: case for case in whole if "moved" in case.id}
    assert len(one_of_each_group) > 3
    for case in one_of_each_group.values():
        assert case in suite("full", ops=["Combine"], within=within, wanted_ids=[case.id])
    assert len(
        suite("full", ops=["Combine"], within=within, wanted_ids=["Combine/dense/float32/small"])
    ) < len(whole)

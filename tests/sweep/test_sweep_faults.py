"""What a sweep catches, on tiny models and without a worker."""

import numpy as np
import pytest

from moespec.backends.cpu import CpuBackend
from moespec.conformance.attempts import in_process
from moespec.conformance.checks import check, judged
from moespec.conformance.problem import Problem
from moespec.conformance.sweep.cases import sweep
from moespec.conformance.sweep.config import read_layer
from support.sweeps import FP8, GPT_OSS, GPTQ, NVFP4, tiny_model

VLLM_KEYS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
SCHEMES = [{"quantization_config": FP8, "hidden_size": 192}, {"quantization_config": NVFP4}]
TABLES = (VLLM_KEYS, (*VLLM_KEYS, 8192), tuple(2**bit for bit in range(14)))
CHOICES = (
    lambda keys, T: min(keys, key=lambda key: abs(key - T)),
    lambda keys, T: min((key for key in keys if key >= T), default=keys[-1]),
    lambda keys, T: max(key for key in keys if key <= T),
)


@pytest.fixture
def cases(tmp_path):
    def cases(*labels, seed=0, shard=(1, 1), **config):
        layer = read_layer(tiny_model(tmp_path, **config), expert_shard=shard)
        found = sweep(layer, "large", seed, [layer.op])
        return [case for case in found if not labels or case.id.endswith(labels)]

    return cases


def checked(case, spoil=lambda out, inputs: None, **attrs):
    class Spoilt(CpuBackend):
        def run(self, op, inputs, given):
            outputs = super().run(op, inputs, given | attrs)
            spoil(outputs["out"], inputs)
            return outputs

    return check(Problem.of(case), in_process(Spoilt()))


@pytest.mark.parametrize("seed", range(3))
def test_every_range_of_a_tuning_table_gets_both_routings(cases, seed):
    points = {(case.recipe["T"], case.recipe["routing"]) for case in cases(seed=seed)}
    assert {T for T, _ in points} >= {*range(1, 17), 8192}
    for keys in TABLES:
        for choose in CHOICES:
            hit = {(choose(keys, T), routing) for T, routing in points}
            assert hit == {(key, routing) for key in keys for routing in ("even", "skewed")}


def test_the_seed_changes_the_counts_and_the_sample_but_no_id(cases):
    first, second = cases(), cases(seed=1)
    assert [case.id for case in first] == [case.id for case in second]
    assert [case.recipe["T"] for case in first] != [case.recipe["T"] for case in second]
    samples = [cases("even-T8192", seed=seed)[0].pooled.sample for seed in (0, 1)]
    assert samples[0] != samples[1]
    for sample in samples:
        assert (len(sample), sample[0], sample[-1]) == (8, 0, 8191)
        assert any(row % 16 == 0 and row - 1 in sample for row in sample)


def test_the_routings_are_even_and_skewed(cases):
    even, skewed = (np.bincount(case.inputs()[0]["ids"].ravel(), minlength=16) for case in cases("T8192"))
    assert even.max() < 2 * even.min()
    assert skewed.max() > 7500
    assert skewed.min() == 0


def test_the_inputs_never_change(cases):
    """Certificates are verified by drawing them again."""
    found = [*cases("past96", **GPT_OSS), *cases("T3", shard=(2, 2), quantization_config=GPTQ)]
    assert [Problem.of(case).digest[:12] for case in found] == [
        "48ac841a5e28",
        "c5e233f89eaa",
        "e4b3b85cd19c",
        "aafadfd2b518",
    ]


@pytest.mark.parametrize(
    "config",
    [{}, GPT_OSS, {"quantization_config": GPTQ}, {"torch_dtype": "float32"}, {"shard": (3, 8)}, *SCHEMES],
    ids=["plain", "gpt_oss", "int4", "float32", "shard", "fp8", "nvfp4"],
)
def test_a_right_kernel_passes(cases, config):
    for case in cases("T1", "T3", "past1024", **config):
        assert checked(case).result.status == "passed"


def test_a_kernel_that_does_not_quantise_its_activations_fails(cases):
    for case in cases("T1", "T3", "past96", **SCHEMES[0]):
        assert checked(case, activation_scheme="none").result.cause == "wrong"


@pytest.mark.parametrize("shard", [(1, 1), (8, 8)])
def test_a_lost_last_row_is_caught_at_every_count(cases, shard):
    for case in cases(shard=shard):
        if case.recipe["T"] < 300:
            result = checked(case, lambda out, _: out[-1].fill(0)).result
            assert f"out[{case.recipe['T'] - 1}, " in result.message


@pytest.mark.parametrize("error", [np.nan, 0, 1.1])
def test_one_wrong_row_outside_the_sample_is_caught_and_kept(cases, error):
    (case,) = cases("even-T8192")
    assert 5001 not in case.pooled.sample

    def spoil(out, _):
        out[5001] *= out.dtype.type(error)

    found = checked(case, spoil)
    assert "out[5001" in found.result.message
    assert len(found.outputs[0]["out"]) <= 11
    assert judged(Problem.of(case), found.outputs, ()).message == found.result.message


def test_a_fault_of_any_one_expert_is_caught(cases):
    (case,) = cases("even-T512", num_experts=64, num_experts_per_tok=1)
    for expert in range(64):

        def spoil(out, inputs, expert=expert):
            out[inputs["ids"][:, 0] == expert] *= out.dtype.type(1.1)

        assert f"experts are [{expert}]" in checked(case, spoil).result.message


def test_rows_that_no_local_slot_reaches_must_be_zero(cases):
    (case,) = cases("even-T512", shard=(1, 8))

    def spoil(out, inputs):
        out[np.flatnonzero((inputs["ids"] >= 2).all(axis=1))[7], 5] = 1e-6

    assert checked(case, spoil).result.cause == "wrong"


@pytest.mark.parametrize("ignored", [{"alpha": 1.0}, {"limit": 0.0}])
def test_a_one_token_path_must_keep_to_alpha_and_the_clamp(cases, ignored):
    found = cases("T1", **GPT_OSS | {"intermediate_size": 128})
    assert "failed" in [checked(case, **ignored).result.status for case in found]


def test_an_output_of_the_wrong_shape_is_named_and_not_kept(cases):
    class Short(CpuBackend):
        def run(self, op, inputs, attrs):
            return {"out": super().run(op, inputs, attrs)["out"][:-1]}

    found = check(Problem.of(cases("even-T64")[0]), in_process(Short()))
    assert (found.result.cause, found.outputs) == ("malformed", [])
    assert "expected bfloat16[64, 64], got bfloat16[63, 64]" in found.result.message


def test_evidence_must_hold_the_seeded_sample(cases):
    (case,) = cases("even-T512")
    (kept,) = checked(case).outputs
    rows, out = kept["rows"], kept["out"]
    for forged in (
        {"rows": rows[:-1], "out": out[:-1]},
        {"rows": np.append(rows, np.int32(512))[-11:], "out": out},
        {"rows": rows, "out": out[:-1]},
        {"rows": rows.astype(np.float32), "out": out},
        {"out": out},
    ):
        assert "Rule 'signature'" in judged(Problem.of(case), [forged], ()).message

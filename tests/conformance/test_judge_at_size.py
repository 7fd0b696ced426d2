"""Wrong results that hide in the permitted error of wide layers. Suite 1's rules accept each of them."""

import warnings
from dataclasses import dataclass

import numpy as np
import pytest

from moespec.conformance import InconclusiveError, assert_conforms
from moespec.conformance.checks import judged
from moespec.conformance.judge import Expectation, judge
from moespec.conformance.judge.witnesses import Witness
from moespec.conformance.problem import Problem
from moespec.conformance.stepwise import KERNELS, CorrectBackend
from moespec.conformance.stepwise.styles import ALL_ROUNDINGS, Style
from support.calls import make_call

PLAIN = Style("plain")
INT8 = Style("int8", ALL_ROUNDINGS, int8_block=0)


def run(op, call, style=PLAIN, **changes):
    """``changes`` spoil the inputs of every rank before the kernel sees them."""
    ranks = [rank | {name: change(rank[name]) for name, change in changes.items()} for rank in call[0]]
    return CorrectBackend(style).run_ranks(op, ranks, call[1])


def rules(op, call, outputs, *, hidden=True, options=()):
    if hidden:
        assert Expectation(op, *call, False, options, suite=1).judge(outputs).passed
    return {failure.rule for failure in judge(op, *call, outputs, options=options).failures}


def through(dtype):
    return lambda array: array.astype(dtype).astype(array.dtype)


def scaled(outputs, factor):
    return [{"out": (rank["out"].astype(np.float32) * factor).astype(rank["out"].dtype)} for rank in outputs]


@pytest.mark.parametrize("depth", [5120, 32768])
def test_undeclared_tf32_fails_at_any_depth_and_is_named(depth):
    call = make_call("RaggedMatMul", "float32", T=32, H=depth, I=32, E=1)
    assert not rules("RaggedMatMul", call, run("RaggedMatMul", call), hidden=False)
    rounded = run("RaggedMatMul", call, rows=through("float16"), weights=through("float16"))
    assert rules("RaggedMatMul", call, rounded) == {"narrowing"}
    for outputs in (rounded, run("RaggedMatMul", call, Style("cut", tf32=True))):
        with pytest.raises(AssertionError, match=r"Declaring the options \['tf32'\]"):
            assert_conforms("RaggedMatMul", *call, outputs)
        assert judge("RaggedMatMul", *call, outputs, options=["tf32"]).passed


def test_a_large_call_names_tf32_only_for_errors_of_its_size():
    call = make_call("Experts", "float32", T=8, H=7168, I=64, E=1, k=1)
    outputs = run("Experts", call, Style("cut", tf32=True))
    for factor, cure in ((1, ("tf32",)), (1.02, ())):
        assert judge("Experts", *call, scaled(outputs, factor)).failures[0].cure == cure
        assert judge("Experts", *call, scaled(outputs, factor), options=["tf32"]).passed == bool(cure)


@dataclass(frozen=True)
class InFloat16(Style):
    def cast(self, values, dtype, site):
        return through("float16")(values) if site in self.roundings else values


@pytest.mark.parametrize(
    ("op", "site"),
    [
        *(("Experts", site) for site in ("x", "z", "h", "y")),
        ("QuantizedExperts", "dequantised"),
    ],
)
def test_one_float16_intermediate_of_a_float32_layer_fails(op, site):
    call = make_call(op, "float32", T=12, H=7168, I=64, E=1, k=1)
    assert rules(op, call, run(op, call, InFloat16("narrow", frozenset({site})))) & {
        "narrowing",
        "cannot tell",
    }


def test_rounded_weights_of_an_expert_choice_layer_fail():
    call = make_call("ExpertChoiceMoE", "float32", T=24, H=7168, I=64, E=2)
    outputs = run("ExpertChoiceMoE", call, bmm0=through("float16"), bmm1=through("float16"))
    assert rules("ExpertChoiceMoE", call, outputs) == {"narrowing"}


@pytest.mark.parametrize(("dtype", "options"), [("float16", ()), ("float32", ["tf32"])])
def test_bfloat16_operands_fail_where_eleven_bits_are_due(dtype, options):
    call = make_call("RaggedMatMul", dtype, T=32, H=32768, I=64, E=1)
    outputs = run("RaggedMatMul", call, rows=through("bfloat16"))
    assert rules("RaggedMatMul", call, outputs, options=options) == {"narrowing"}


@pytest.mark.parametrize(("tokens", "width", "seed"), [(64, 16, 25), (64, 64, 13), (256, 8, 29)])
def test_tokens_that_share_a_flushed_weight_are_not_taken_for_narrowing(tokens, width, seed):
    random, depth = np.random.default_rng(seed), 2048
    rows = np.abs(random.normal(size=(tokens, depth)))
    rows[:, 0] = depth / 2
    weights, bias = np.abs(random.normal(size=(1, width, depth)) / depth), random.normal(size=(1, width))
    floats = {"rows": rows, "weights": weights, "bias": bias}
    inputs = {name: each.astype(np.float16) for name, each in floats.items()} | {"counts": np.array([tokens])}
    call = [inputs], {"transB": 1, "padded": 0}
    outputs = run("RaggedMatMul", call, Style("flushing", ALL_ROUNDINGS, flushes=True))
    assert judge("RaggedMatMul", *call, outputs).failures == ()


@pytest.mark.parametrize(("tokens", "width", "rule"), [(32, 64, "narrowing"), (256, 16, "cannot tell")])
def test_tokens_that_point_one_way_do_not_hide_rounded_weights(tokens, width, rule):
    call = make_call("RaggedMatMul", "float32", T=tokens, H=4096, I=width, E=1, k=1, x="positive")
    outputs = run("RaggedMatMul", call, weights=through("float16"))
    assert rules("RaggedMatMul", call, outputs, hidden=False) == {rule}


def test_too_few_results_to_tell_tf32_are_no_pass():
    call = make_call("RaggedMatMul", "float32", T=1, H=8192, I=32, E=1)
    assert judge("RaggedMatMul", *call, run("RaggedMatMul", call)).passed
    outputs = run("RaggedMatMul", call, rows=through("float16"), weights=through("float16"))
    assert rules("RaggedMatMul", call, outputs) == {"cannot tell"}


@dataclass(frozen=True)
class TensorCore(Style):
    """Adds four exact products at a time, each first cut to the last place of the largest term."""

    def dot(self, rows, weights, dtype):
        def cut(values, peak):
            place = np.ldexp(1.0, np.frexp(peak)[1] - 24)
            return np.trunc(values / place) * place

        total = np.zeros((1, len(rows), len(weights)))
        rows, weights = (each.T.astype(np.float64) for each in (rows, weights))
        for start in range(0, len(rows), 4):
            products = rows[start : start + 4, :, None] * weights[start : start + 4, None]
            terms = np.concatenate([total, products])
            total = cut(terms, np.abs(terms).max(axis=0)).sum(axis=0, keepdims=True)
            total = cut(total, total)
        return total[0].astype(np.float32)


@pytest.mark.parametrize(
    ("op", "dtype", "data"),
    [
        ("RaggedMatMul", "float32", {}),
        ("RaggedMatMul", "float32", {"x": "positive", "w": "positive"}),
        ("RaggedMatMul", "float16", {"x": "heavy_tailed"}),
        ("Experts", "float32", {"x": "constant"}),
    ],
)
def test_a_tensor_core_that_truncates_as_it_aligns_conforms(op, dtype, data):
    call = make_call(op, dtype, T=8, H=8192, I=32, E=1, k=1, **data)
    assert judge(op, *call, run(op, call, TensorCore("aligning"))).failures == ()


def int8_call(x, dtype="bfloat16", **keywords):
    sizes = {"T": 8, "H": 2048, "I": 64, "E": 2} | keywords
    call = make_call("QuantizedExperts", dtype, x="normal" if x == "ones" else x, activation_bits=8, **sizes)
    if x == "ones":
        call[0][0]["x"][:] = 1
    return call


@pytest.mark.parametrize(
    ("x", "dtype", "factor"),
    [("ones", "bfloat16", 0), ("ones", "float16", 1.5), ("integers", "float32", 0.5)],
)
def test_degenerate_tokens_far_from_their_result_are_no_pass(x, dtype, factor):
    call = int8_call(x, dtype)
    good = run("QuantizedExperts", call, INT8)
    assert not rules("QuantizedExperts", call, good, hidden=False)
    assert rules("QuantizedExperts", call, scaled(good, factor)) == {"cannot tell"}


def test_one_degenerate_token_among_others_is_found_and_fails_its_case():
    call = int8_call("normal")
    call[0][0]["x"][5] = 1
    outputs = run("QuantizedExperts", call)
    outputs[0]["out"][5] = 0
    with pytest.raises(InconclusiveError, match=r"out\[5\]: Rule 'cannot tell'"):
        assert_conforms("QuantizedExperts", *call, outputs)
    assert judged(Problem("QuantizedExperts", *call), outputs, ()).status == "failed"


def test_a_constant_token_that_may_round_is_no_pass_when_a_fifth_too_large():
    (inputs,), attrs = make_call("Experts", "bfloat16", T=2, H=4096, I=256, E=1, k=1)
    call = [inputs | {"x": np.full(inputs["x"].shape, 0.7, np.float32)}], attrs
    assert rules("Experts", call, scaled(run("Experts", call), 1.2)) == {"cannot tell"}


def test_a_bound_that_overflows_float16_does_not_free_the_result():
    call = int8_call("normal", "float16", I=256)
    call[0][0]["x"][:, 0] = 30
    call[0][0]["s2"] *= 1024
    good = run("QuantizedExperts", call, INT8)
    assert "unspecified" in judge("QuantizedExperts", *call, good).notes[0]
    assert not rules("QuantizedExperts", call, good)
    for factor in (0, np.nan):
        assert rules("QuantizedExperts", call, scaled(good, factor)) == {"cannot tell"}


@pytest.mark.parametrize(
    ("dtype", "keywords"), [("float16", {"x": "faint"}), ("float32", {"bias": True, "gating": "none"})]
)
def test_zeros_that_the_permitted_error_swallows_raise(dtype, keywords):
    (inputs,), attrs = make_call("Experts", dtype, **keywords)
    if "b1" in inputs:  # silu(-20) is smaller than its allowance.
        inputs["b1"][:], inputs["b2"][:] = -20, 0
    good = run("Experts", ([inputs], attrs))
    with warnings.catch_warnings(action="ignore"):
        assert_conforms("Experts", inputs, attrs, good)
    with pytest.raises(InconclusiveError, match="lost its result"):
        assert_conforms("Experts", inputs, attrs, scaled(good, 0))


def losing(width, column):
    class Losing(KERNELS["QuantizedExperts"]):
        def dot(self, rows, matrix):
            return super().dot(
                rows * ((np.arange(rows.shape[1]) != column) | (rows.shape[1] != width)), matrix
            )

    return Losing


@pytest.mark.parametrize(
    ("x", "keywords", "name", "column"),
    [
        ("normal", {}, "x", 7167),
        ("ones", {"gating": "interleaved", "E": 2, "k": 2, "I": 256, "T": 2}, "x", 7167),
        ("integers", {"gating": "none", "weight_on_input": 1}, "x", 1234),
        ("normal", {"H": 256, "I": 4096, "gating": "none"}, "h", 4095),
    ],
)
def test_a_lost_column_fails_under_int8_activations(x, keywords, name, column):
    call = int8_call(x, **{"H": 7168, "I": 128, "E": 1, "k": 1, "T": 16} | keywords)
    kernel = losing(7168 if name == "x" else 4096, column)(
        *call, Style("int8", int8_block=0 if name == "x" else 32), {}
    )
    outputs = kernel.run_ranks()
    assert rules("QuantizedExperts", call, outputs) == {"lost column"}
    assert f"column {column} of {name}" in judge("QuantizedExperts", *call, outputs).failures[0].detail
    assert judge("QuantizedExperts", *call, run("QuantizedExperts", call, INT8)).passed


def test_a_lost_column_that_is_all_of_the_error_fails_on_one_token():
    call = int8_call("ones", H=7168, I=128, E=1, k=1, T=1)
    outputs = run("QuantizedExperts", call, x=lambda x: x * (np.arange(7168) < 7167))
    assert rules("QuantizedExperts", call, outputs) == {"lost column"}


def test_a_wide_layer_must_apply_the_experts_that_near_ties_leave_open():
    op = "ExpertChoiceMoE"
    call = make_call(op, "bfloat16", T=8, H=1024, I=256, E=1, k=1, capacity=4)
    call[0][0]["gate"][0, :, 0] = np.arange(8)  # Every probability is 1.
    # Two terms that cancel loosen the hard bound as much as real widths do.
    call[0][0]["x"][..., :2], call[0][0]["bmm0"][:, 1] = 2**18, -call[0][0]["bmm0"][:, 0]
    assert not rules(op, call, run(op, call), hidden=False)
    assert rules(op, call, [{"out": call[0][0]["x"]}]) == {"legal choice"}


def test_a_large_call_fails_on_three_witnesses_of_a_few_tokens(monkeypatch):
    call = make_call("Experts", "bfloat16", T=48, H=4096, I=64, E=2)
    outputs, rows, accumulate = scaled(run("Experts", call), 1.02), [], Witness.accumulate

    def counting(self, operand, *arguments, **keywords):
        rows.append(len(operand.value))
        return accumulate(self, operand, *arguments, **keywords)

    monkeypatch.setattr(Witness, "accumulate", counting)
    assert "scale up" in rules("Experts", call, outputs, hidden=False)
    assert rows == [32] * 2 * 3 * 2  # the sample, for each expert, witness and product


def test_int8_activations_of_a_shard_that_no_token_reaches_give_zeros():
    call = int8_call("normal", H=256)
    call[0][0]["ids"][:] = -1
    assert not rules("QuantizedExperts", call, run("QuantizedExperts", call))

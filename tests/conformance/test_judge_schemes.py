"""The judge of opset 2: every legal way of quantising passes, and no step beyond them does."""

from dataclasses import replace

import numpy as np
import pytest

from moespec.conformance import assert_conforms
from moespec.conformance.calibration import correct_backends
from moespec.conformance.judge import bounded, expect, judge
from moespec.conformance.judge.arithmetic import Arithmetic
from moespec.conformance.judge.codes import Codes
from moespec.conformance.judge.estimate import Estimate
from moespec.conformance.judge.verdict import Failure
from moespec.conformance.judge.ways import Way
from moespec.conformance.stepwise import KERNELS, CorrectBackend
from moespec.conformance.stepwise.styles import FLOAT32, LOW_PRECISION, STYLES, Style
from moespec.spec.activation_schemes import SCHEMES
from moespec.spec.reference import reference
from moespec.spec.registry import operator
from moespec.spec.tensors import FLOAT_TYPES
from support.awkward import USUAL_FORMATS, awkward_call, scheme_layer, scheme_product
from support.calls import make_call

LAYER, PRODUCT = "QuantizedExperts", "QuantizedRaggedMatMul"
SIZE = {"T": 32, "H": 256, "I": 128, "E": 3}


def run(op, call, style=LOW_PRECISION, fault=None):
    kernel = type("Faulty", (fault, KERNELS[op]), {}) if fault else KERNELS[op]
    with np.errstate(all="ignore"):
        return kernel(*call, style, {}).run_ranks()


def unquantized(spared):
    class Unquantized:
        def operand(self, rows, layer, expert):
            return rows if layer in spared else super().operand(rows, layer, expert)

    return Unquantized


def truncating(struck):
    class Truncating:
        def operand(self, rows, layer, expert):
            self.layer = layer
            return super().operand(rows, layer, expert)

        def nearest_levels(self, quotients):
            if self.layer != struck:
                return super().nearest_levels(quotients)
            ladder = np.sort(self.scheme.codes.levels[self.scheme.codes.levels >= 0])
            return np.sign(quotients) * ladder[np.searchsorted(ladder, np.abs(quotients), "right") - 1]

    return Truncating


class DroppedExpert:
    def term(self, x, weight, expert):
        return super().term(x, weight, expert) * (expert != 1)


class NextBlocksScale:
    def scales(self, layer, expert):
        return np.roll(super().scales(layer, expert), 1)


FAULTS = {
    "x is not quantised": unquantized("1"),
    "h is not quantised": unquantized("2"),
    "x is truncated": truncating("1"),
    "h is truncated": truncating("2"),
    "an expert is dropped": DroppedExpert,
    "scales come from the wrong block": NextBlocksScale,
}


def survivors(call, faults=FAULTS):
    expectation = expect(LAYER, *call)
    assert expectation.judge(run(LAYER, call)).passed
    return [name for name, fault in faults.items() if expectation.judge(run(LAYER, call, fault=fault)).passed]


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("scheme", USUAL_FORMATS)
def test_every_scheme_shows_its_faults_on_dense_data(scheme, dtype):
    call = scheme_layer(scheme, dtype, **SIZE)
    if scheme.startswith("fp8"):  # Blocks of normal weights have nearly one peak, and so one scale.
        scales = call[0][0]["s1"]
        scales *= np.resize(np.float32([1.25, 0.8]), scales.shape)
    assert survivors(call) == []


@pytest.mark.parametrize("attrs", [{"weight_on_input": 1}, {"norm_epsilon": 1e-6}, {"gate_softcap": 4.0}])
def test_quantisation_is_seen_through_every_form_of_expert(attrs):
    assert (
        survivors(scheme_layer("fp8_block", "bfloat16", **SIZE, **attrs), dict([*FAULTS.items()][:4])) == []
    )


@pytest.mark.parametrize(("spared", "sizes"), [("12", {"H": 192, "I": 32}), ("2", {"H": 512, "I": 256})])
def test_one_token_shows_that_it_is_not_quantised(spared, sizes):
    call = scheme_layer("fp8_block", "bfloat16", T=1, k=4, **sizes)
    assert survivors(call, {"unquantised": unquantized(spared)}) == []


def test_where_size_cannot_tell_direction_does():
    call = scheme_layer("fp8_block", "bfloat16", **SIZE)
    verdict = judge(LAYER, *call, run(LAYER, call, fault=unquantized("2")))
    (failure,) = verdict.failures
    assert verdict.variance_ratio < 1
    assert (failure.rule, failure.got) == ("quantisation", pytest.approx(1, abs=0.15))
    assert "take from h" in failure.detail


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("scheme", USUAL_FORMATS)
def test_the_ragged_product_must_quantise(scheme, dtype):
    call = scheme_product(scheme, dtype, T=16, E=2)
    expectation = expect(PRODUCT, *call)
    passes = [
        expectation.judge(run(PRODUCT, call, fault=f)).passed for f in (None, unquantized(""), truncating(""))
    ]
    assert passes == [True, False, False]


@pytest.mark.parametrize("seed", range(5, 17))
def test_no_false_alarm_on_awkward_data(seed):
    op, call, keywords = awkward_call(seed)
    expectation = expect(op, *call)
    for backend in correct_backends():
        if not backend.options:
            assert expectation.judge(backend.run_ranks(op, *call)).failures == (), (backend.name, keywords)


def test_a_flip_that_no_witness_takes_is_no_cause_for_doubt():
    op, call, _ = awkward_call(411)
    assert judge(op, *call, run(op, call, Style("tf32", tf32=True)), options=["tf32"]).passed


@pytest.mark.parametrize(
    ("scheme", "rule"), [(name, rule) for name in USUAL_FORMATS for rule in range(len(SCHEMES[name].rules))]
)
def test_the_bound_holds_whatever_the_rows_can_become(scheme, rule):
    random, coding = np.random.default_rng(0), SCHEMES[scheme]
    value = random.normal(size=(64, 160)) * 2.0 ** random.integers(-14, 6, (64, 1))
    bound = np.abs(value).max(axis=1, keepdims=True) * 2.0 ** random.integers(-14, 1, (64, 1)) + 0 * value
    calibrated = 0.03 if coding.calibrated else 1.0
    codes = Codes(Estimate(value, bound, bound**2), coding, np.full(64, calibrated), Way(rule=rule))
    golden = codes.golden()
    np.testing.assert_allclose(golden.value, coding.coarsened(value, calibrated, coding.rules[rule]), 1e-15)
    assert (golden.bound < np.abs(golden.value) / 100).mean() > 0.2
    for moves in (np.sign(value), -np.sign(value), *random.uniform(-1, 1, (8, *value.shape))):
        got = coding.coarsened(value + moves * bound, calibrated, coding.rules[rule])
        assert (np.abs(got - golden.value) <= golden.bound).all()


def test_one_rule_holds_for_a_whole_call():
    call = scheme_product("mxfp4", "bfloat16")
    up, floor = (run(PRODUCT, call, Style(rule, mx_rule=rule))[0]["out"] for rule in ("up", "floor"))
    mixed = np.concatenate([up[:16], floor[16:]])
    assert [judge(PRODUCT, *call, [{"out": out}]).passed for out in (up, floor, mixed)] == [True, True, False]


@pytest.mark.parametrize(("style", "passes"), [(FLOAT32, 1), (Style("floor", mx_rule="floor"), 2)])
def test_a_pass_bounds_no_other_way_than_the_golden_one_and_its_own(monkeypatch, style, passes):
    ways, quantize = set(), Arithmetic.quantize
    monkeypatch.setattr(
        Arithmetic, "quantize", lambda self, *rest: ways.add(self.way) or quantize(self, *rest)
    )
    call = scheme_layer("mxfp4", "bfloat16")
    assert judge(LAYER, *call, run(LAYER, call, style)).passed
    assert len(ways) == passes


@pytest.mark.parametrize(
    ("seed", "name"), [(1076, "every-rounding-ties-away"), (1290, "tensor-core"), (1434, "tensor-core")]
)
def test_a_large_call_finds_a_way_that_its_sample_does_not_single_out(monkeypatch, seed, name):
    monkeypatch.setattr(bounded, "LARGE_ELEMENTS", 0)
    op, call, _ = awkward_call(seed)
    assert judge(op, *call, run(op, call, next(style for style in STYLES if style.name == name))).passed


def few_tokens(scheme, dtype, style, seed, T, k, activation):
    """A call in which one flip of h carries this style's result nearer to another way than to its own."""
    sizes = {"T": T, "k": k, "E": 2, "H": 256, "I": 64}
    call = scheme_layer(scheme, dtype, seed=seed, weight_on_input=1, activation=activation, **sizes)
    return *call, run(LAYER, call, next(each for each in STYLES if each.name == style))


@pytest.mark.parametrize(
    "call",
    [
        ("mxfp4", "bfloat16", "every-rounding", 21, 2, 2, "silu"),
        ("mxfp4", "bfloat16", "tensor-core", 1709, 1, 1, "relu2"),
        ("mxfp8", "bfloat16", "every-rounding-ties-away", 135, 1, 2, "relu2"),
        ("nvfp4", "float16", "every-rounding-ties-away", 56, 1, 2, "silu"),
    ],
)
def test_a_flip_does_not_end_the_search_before_the_kernels_way(monkeypatch, call):
    monkeypatch.setattr(bounded, "LARGE_ELEMENTS", 0)
    assert judge(LAYER, *few_tokens(*call)).failures == ()
    monkeypatch.setattr(bounded, "FLIPPED_STEPS", 0)
    assert not judge(LAYER, *few_tokens(*call)).passed, "this call no longer has such a flip"


def test_a_way_that_needs_witnesses_gets_them_though_a_flip_has_made_another_the_nearest(monkeypatch):
    call = few_tokens("nvfp4", "float16", "every-rounding-ties-away", 56, 1, 2, "silu")
    verdict = bounded.Bounded._verdict

    def past_the_plain_limits(self, output, *, hasty=False):
        found = verdict(self, output, hasty=hasty)
        return replace(found, failures=(Failure(0, "out", "variance", ""),)) if hasty else found

    monkeypatch.setattr(bounded.Bounded, "_verdict", past_the_plain_limits)
    assert judge(LAYER, *call).passed


def test_zero_points_may_be_a_term_of_their_own_under_int8_activations():
    call = scheme_product("none", "float32", form="int8", x="sparse", w="sparse", activation_bits=8)
    outputs = run(PRODUCT, call, Style("split", int8_block=0, splits_zeros=True))
    assert outputs[0]["out"][reference(PRODUCT, *call)[0]["out"] == 0].any()
    assert judge(PRODUCT, *call, outputs).passed
    assert not judge(PRODUCT, *call, [{"out": outputs[0]["out"] + np.float32(1e-3)}]).passed


@pytest.mark.parametrize(
    ("option", "op", "call"),
    [
        ("fp8_accumulator", PRODUCT, scheme_product("fp8_block", "float32", H=256, codes=True)),
        (
            "fp8_accumulator",
            PRODUCT,
            scheme_product("fp8_token", "bfloat16", H=1024, x="positive", w="positive"),
        ),
        ("early_weight", LAYER, scheme_layer("mxfp8", "bfloat16", bias=True)),
    ],
)
def test_an_option_is_needed_and_named(option, op, call):
    outputs = run(op, call, Style(option, scales_after=True, **{option: True}))
    assert judge(op, *call, outputs).failures[0].cure == (option,)
    assert judge(op, *call, outputs, options=[option]).passed
    too_large = [{"out": (outputs[0]["out"] * 1.1).astype(outputs[0]["out"].dtype)}]
    assert not judge(op, *call, too_large, options=[option]).passed


def test_a_tensor_scale_that_is_subnormal_in_float16_still_counts():
    call = scheme_product("none", "float16", form="nvfp4", H=1024)
    assert call[0][0]["tensor_scale"].max() < 2**-14
    (right,) = reference(PRODUCT, *call)
    assert judge(PRODUCT, *call, [right]).passed
    assert not judge(PRODUCT, *call, [{"out": right["out"] * np.float16(0.99)}]).passed


def test_a_padded_layout_is_judged_on_the_rows_that_experts_own():
    (inputs,), attrs = make_call("RaggedMatMul", "float32", T=12, E=3, padded=1)
    inputs |= {"rows": inputs["rows"].reshape(3, 4, -1), "counts": np.array([2, 0, 3])}
    inputs["rows"][0, 2:] = np.nan
    (outputs,) = CorrectBackend(Style("garbage")).run_ranks("RaggedMatMul", [inputs], attrs)
    assert np.isnan(outputs["out"][1]).all()
    assert_conforms("RaggedMatMul", inputs, attrs, outputs)
    outputs["out"][2, 1, 5] += 0.01
    assert judge("RaggedMatMul", [inputs], attrs, [outputs]).failures[0].index == (2, 1, 5)


def test_torchs_float8_tensors_are_taken():
    torch = pytest.importorskip("torch")
    (inputs,), attrs = scheme_product("nvfp4", "float32", H=128, codes=True)
    scales = torch.from_numpy(inputs["scales"].view(np.uint8)).view(torch.float8_e4m3fn)
    assert_conforms(PRODUCT, inputs | {"scales": scales}, attrs, reference(PRODUCT, inputs, attrs))


class PlainLogarithm:
    def softplus(self, logits):
        return np.log(1 + np.exp(logits))


class NoEpsilon:
    def divisor(self, total):
        return total


class SortedIds:
    def given_ids(self):
        return np.sort(super().given_ids())


class BiasOnScores:
    def add_bias(self, scores):
        return super().add_bias(self.scores)


@pytest.mark.parametrize(
    ("attrs", "more", "fault"),
    [
        ({"score": "sqrt_softplus"}, {}, PlainLogarithm),
        ({"score": "sigmoid", "normalize": 1, "epsilon": 1e-6}, {}, NoEpsilon),
        ({"normalize": 1}, {"given_ids": np.tile(np.int32([5, -1, 5]), (8, 1))}, SortedIds),
        ({"score": "sigmoid", "bias_on_logits": 1}, {"bias": np.linspace(0, 1, 16, dtype="f")}, BiasOnScores),
    ],
)
def test_each_addition_to_the_router_is_judged(attrs, more, fault):
    logits = np.random.default_rng(0).normal(-12, 1, (8, 16)).astype(np.float32)
    logits[:, 0] = -np.inf
    call = [{"logits": logits} | more], operator("TopKRouter").with_defaults({"k": 3} | attrs)
    passes = [
        judge("TopKRouter", *call, run("TopKRouter", call, fault=each)).passed for each in (None, fault)
    ]
    assert passes == [True, False]

"""An option permits what it names and nothing else, and a failure names the options that would cure it."""

import numpy as np
import pytest

from moespec.conformance import InconclusiveError, assert_conforms
from moespec.conformance.calibration import calibrate
from moespec.conformance.cases import suite
from moespec.conformance.judge import OPTIONS, Expectation, judge
from moespec.conformance.judge.float_types import float_type
from moespec.conformance.stepwise import CorrectBackend
from moespec.conformance.stepwise.styles import STYLES, Style
from moespec.spec.registry import operator
from moespec.spec.tensors import dtype_of
from support.calls import make_call

LOOSE = ["any_tie", "any_order"]
STEPWISE = next(style for style in STYLES if style.stepwise_silu)
FLOAT16_SCALES = next(style for style in STYLES if style.float16_scales)
GROUPED = {"score": "sigmoid", "normalize": 1, "num_groups": 8, "top_groups": 4, "group_score": "top2_sum"}


def routed(logits, bias=None, style=None, **attrs):
    inputs = {"logits": np.asarray(logits, np.float32)} | ({} if bias is None else {"bias": np.float32(bias)})
    attrs = operator("TopKRouter").with_defaults(attrs)
    return [inputs], attrs, CorrectBackend(style or Style("plain")).run_ranks("TopKRouter", [inputs], attrs)


def cures(op, *call, **keywords):
    return [failure.cure for failure in judge(op, *call, **keywords).failures[:1]]


def low_logits(centre):
    return np.random.default_rng(0).normal(centre, 0.3, (16, 64))


def test_every_option_has_a_correct_backend_that_declares_it():
    assert {name for style in STYLES for name in style.options} == set(OPTIONS)


@pytest.mark.parametrize("options", [["any_tie"], ["any_order"], ["any_order", "any_tie"]])
@pytest.mark.parametrize("attrs", [{}, GROUPED])
def test_a_router_needs_exactly_its_options(options, attrs):
    logits = np.random.default_rng(0).integers(0, 3, (16, 64)) * (np.arange(64) % 8 < 3)
    call = routed(logits, style=Style("loose", **dict.fromkeys(options, True)), k=8, **attrs)
    assert cures("TopKRouter", *call) == [tuple(options)]
    assert judge("TopKRouter", *call, options=options).passed


def test_a_tie_among_groups_may_go_either_way_when_declared():
    inputs, attrs, _ = routed([[1, 0, 1, 0, 0, 0]], k=2, score="sigmoid", num_groups=3)
    weights = 1 / (1 + np.exp(-np.float32([[1, 0]])))
    second, mixed = ([{"ids": np.int32([ids]), "weights": weights}] for ids in ([2, 3], [2, 1]))
    assert cures("TopKRouter", inputs, attrs, second) == [("any_tie",)]
    assert not judge("TopKRouter", inputs, attrs, mixed, options=LOOSE).passed


@pytest.mark.parametrize(
    ("ids", "scores"),
    [([0, 3], [2, 0]), ([1, 2], [1, 1]), ([0, 0], [2, 2]), ([0, 1], [1, 2])],
    ids=["not among the best", "without the best", "twice", "another's weight"],
)
def test_a_wrong_router_fails_with_every_option(ids, scores):
    inputs, attrs, _ = routed([[2, 1, 1, 0]], k=2)

    def outputs(ids, scores):
        return [
            {"ids": np.int32([ids]), "weights": np.float32(np.exp([scores]) / np.exp([2, 1, 1, 0]).sum())}
        ]

    assert judge("TopKRouter", inputs, attrs, outputs([2, 0], [1, 2]), options=LOOSE).passed
    assert not judge("TopKRouter", inputs, attrs, outputs(ids, scores), options=OPTIONS).passed
    assert cures("TopKRouter", inputs, attrs, outputs(ids, scores)) == [()]


@pytest.mark.parametrize("any_order", [False, True])
def test_torch_topk_passes_the_cases_with_ties(any_order):
    style = pytest.importorskip("moespec.conformance.stepwise.torch_style").TorchRouterStyle(
        any_order=any_order
    )
    cases = [case for case in suite("full", 0, ["TopKRouter"]) if case.group == "assorted"][::4]
    backend = CorrectBackend(style)
    assert calibrate(cases, [backend])[0].false_alarms == ()
    backend.options = ()
    assert "any_tie" in "".join(calibrate(cases[:4], [backend])[0].false_alarms)


def test_expert_choice_may_break_ties_its_own_way_but_not_skip_them():
    op = "ExpertChoiceMoE"
    call = make_call(op, "bfloat16", T=12)
    call[0][0]["gate"][:] = call[0][0]["gate"][:, :1]
    outputs = CorrectBackend(Style("loose", any_tie=True)).run_ranks(op, *call)
    assert cures(op, *call, outputs) == [("any_tie",)]
    assert judge(op, *call, outputs, options=LOOSE).passed
    assert not judge(op, *call, [{"out": call[0][0]["x"]}], options=LOOSE).passed


@pytest.mark.parametrize("op", ["RaggedMatMul", "Experts", "QuantizedExperts", "ExpertChoiceMoE"])
def test_tf32_is_named_where_it_would_cure_and_nowhere_else(op):
    call = make_call(op, "float32")
    outputs = CorrectBackend(Style("tf32", tf32=True)).run_ranks(op, *call)
    assert cures(op, *call, outputs) == [("tf32",)]
    assert cures(op, *call, [{"out": outputs[0]["out"] * np.float32(1.02)}]) == [()]


@pytest.mark.filterwarnings("ignore::moespec.conformance.ConformanceWarning")
@pytest.mark.parametrize("options", [(), ("coarse_sigmoid",)])
@pytest.mark.parametrize("bias", [None, np.full(64, 12)])
@pytest.mark.parametrize("factor", [0, 0.5])
def test_normalised_weights_of_small_scores_must_be_there(options, bias, factor):
    inputs, attrs, (outputs,) = routed(low_logits(-15.5), bias, k=8, score="sigmoid", normalize=1)
    assert_conforms("TopKRouter", inputs, attrs, outputs, options)
    wrong = [outputs | {"weights": outputs["weights"] * factor}]
    assert Expectation("TopKRouter", inputs, attrs, False, (), suite=1).judge(wrong).passed
    with pytest.raises(AssertionError):
        assert_conforms("TopKRouter", inputs, attrs, wrong, options)


def test_small_scores_keep_their_order_and_their_size():
    inputs, attrs, (outputs,) = routed(low_logits(-20), k=8, score="sigmoid")
    for wrong in ({"ids": outputs["ids"][:, ::-1]}, {"weights": outputs["weights"] * 0}):
        assert Expectation("TopKRouter", inputs, attrs, False, (), suite=1).judge([outputs | wrong]).passed
        assert cures("TopKRouter", inputs, attrs, [outputs | wrong]) == [("coarse_sigmoid",)]


def test_a_coarse_sigmoid_conforms_only_when_declared():
    call = routed(
        low_logits(-12), style=Style("tanh", coarse_sigmoid=True), k=8, score="sigmoid", normalize=1
    )
    assert cures("TopKRouter", *call) == [("coarse_sigmoid",)]
    assert_conforms("TopKRouter", *call, ["coarse_sigmoid"])


def test_weights_that_no_row_fixes_show_nothing():
    inputs, attrs, (outputs,) = routed(low_logits(-40), k=8, score="sigmoid", normalize=1)
    with pytest.raises(InconclusiveError):
        assert_conforms("TopKRouter", inputs, attrs, outputs | {"weights": outputs["weights"] * 0})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("attrs", [{"normalize": 1}, GROUPED | {"scale": 2.7}])
def test_a_router_may_round_its_weights_once_when_it_says_so(dtype, attrs):
    inputs, attrs, (outputs,) = routed(low_logits(0), k=8, **attrs)
    weights, kind = outputs["weights"], float_type(dtype)

    def verdict(values, options=("rounded_weights",)):
        return judge(
            "TopKRouter", inputs, attrs, [outputs | {"weights": np.float32(values)}], options=options
        )

    rounded = weights.astype(dtype_of(dtype))
    assert verdict(rounded, ()).failures[0].cure == ("rounded_weights",)
    assert verdict(rounded).passed
    assert_conforms("TopKRouter", inputs, attrs, outputs | {"weights": rounded})
    assert not verdict(kind.truncated(np.float64(weights))).passed
    assert not verdict(((weights / 3).astype(dtype).astype(np.float32) * 3).astype(dtype)).passed
    # An error that is smaller than a rounding is excused only by a rounding.
    assert not verdict((weights + np.float32(rounded)) / 2).passed


def test_rounded_weights_do_not_excuse_a_choice_on_rounded_scores():
    inputs, attrs, _ = routed([[2.01, 2.011]], k=1, score="sigmoid")
    scores = (1 / (1 + np.exp(-inputs[0]["logits"]))).astype(dtype_of("bfloat16"))
    assert scores[0, 0] == scores[0, 1]
    with pytest.raises(AssertionError, match="legal choice"):
        assert_conforms(
            "TopKRouter", inputs, attrs, {"ids": np.int32([[0]]), "weights": scores[:, :1]}, LOOSE
        )


def test_a_stepwise_silu_conforms_only_when_declared():
    cases = [case for case in suite("full", 0, ["Experts"]) if case.id.split("/")[3].startswith("activation")]
    cases = [each for each in cases if each.dtype != "float32" and each.attrs.get("alpha", 1) != 1]
    backend = CorrectBackend(STEPWISE)
    assert calibrate(cases, [backend])[0].false_alarms == ()
    backend.options = ()
    alarms = calibrate(cases, [backend])[0].false_alarms
    assert alarms
    assert all("['stepwise_silu']" in alarm for alarm in alarms)


@pytest.mark.parametrize("factor", [0.99, 1.01])
def test_a_stepwise_silu_still_shows_a_scale_error_of_one_percent(factor):
    call = make_call("Experts", "bfloat16", T=64, H=128, I=128, alpha=1.702)
    (outputs,) = CorrectBackend(STEPWISE).run_ranks("Experts", *call)
    assert judge("Experts", *call, [outputs], options=["stepwise_silu"]).passed
    scaled = (np.float32(outputs["out"]) * factor).astype(dtype_of("bfloat16"))
    assert not judge("Experts", *call, [{"out": scaled}], options=["stepwise_silu"]).passed


def with_int8_activations(dtype, factor=1.0):
    inputs, attrs = make_call("QuantizedExperts", dtype, activation_bits=8, gating="none", activation="relu")
    inputs[0]["x"] = (np.float32(inputs[0]["x"]) * factor).astype(dtype)
    call = "QuantizedExperts", inputs, attrs
    return *call, CorrectBackend(FLOAT16_SCALES).run_ranks(*call)


@pytest.mark.parametrize("factor", [1e-7, 1e-6, 1e8], ids=["vanishes", "is subnormal", "overflows"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_scale_in_float16_conforms_only_when_declared(dtype, factor):
    assert cures(*with_int8_activations(dtype, factor)) == [("float16_scales",)]


def test_float16_scales_are_as_good_as_any_for_ordinary_rows():
    *call, outputs = with_int8_activations("float32")
    assert judge(*call, outputs).passed
    assert not judge(*call, [{"out": outputs[0]["out"] * 1.02}], options=["float16_scales"]).passed


def test_a_float16_operator_may_have_subnormal_scales_undeclared():
    """A row of one value has no error but its scale's."""
    inputs = {
        "rows": np.float16([[7e-5] * 32]),
        "weights": np.full((1, 1, 32), 255, np.uint8),
        "scales": np.ones((1, 1, 1), np.float16),
        "counts": np.int64([1]),
    }
    attrs = operator("QuantizedRaggedMatMul").with_defaults({"bits": 8, "activation_bits": 8})
    call = "QuantizedRaggedMatMul", [inputs], attrs
    assert judge(*call, CorrectBackend(FLOAT16_SCALES).run_ranks(*call)).failures == ()

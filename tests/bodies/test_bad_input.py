"""A body refuses data that breaks a constraint, and lets a NaN show."""

import numpy as np
import pytest
from onnx import TensorProto

import moespec
from moespec.backends.onnx_functions import OnnxFunctionsBackend
from moespec.spec.counterexamples import counterexamples, example
from moespec.spec.onnx.bodies import BODIES
from moespec.spec.registry import operator
from support.bodies import quantized_call, random_call, run_stock

run = OnnxFunctionsBackend().run
DATA_CONSTRAINTS = {op: {c.id for c in operator(op).constraints if c.check == "data"} for op in BODIES}


@pytest.mark.parametrize("op", [op for op in BODIES if DATA_CONSTRAINTS[op]])
def test_every_data_constraint_fails_the_run_by_name(op):
    cases = [case for case in counterexamples(op) if case.constraint in DATA_CONSTRAINTS[op]]
    assert {case.constraint for case in cases} == DATA_CONSTRAINTS[op]
    for case in cases:
        with pytest.raises(Exception, match=f"{case.constraint}: "):
            run(op, case.inputs, case.attrs)


@pytest.mark.parametrize("rewrite", [moespec.attach_functions, moespec.lower], ids=lambda f: f.__name__)
def test_the_optimiser_keeps_the_check_of_a_constant(rewrite):
    inputs, attrs = random_call("Experts")
    inputs["ids"][0, 0] = -2
    model = rewrite(moespec.make_model("Experts", inputs, attrs, set(inputs) - {"x"}))
    with pytest.raises(Exception, match=r"Experts\.C30"):
        run_stock(model, {"x": inputs["x"]})


def test_counts_whose_sum_wraps_round():
    inputs, attrs = example("RaggedMatMul", sizes={"E": 4})
    inputs["counts"][:] = 2**62
    with pytest.raises(Exception, match=r"RaggedMatMul\.C13"):
        run("RaggedMatMul", inputs, attrs)


def test_a_body_for_floats_refuses_codes():
    inputs, attrs = quantized_call("QuantizedRaggedMatMul", "fp8_row", "fp8_static")
    model = moespec.attach_functions(moespec.make_model("QuantizedRaggedMatMul", inputs, attrs))
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.elem_type = TensorProto.UINT8
    with pytest.raises(Exception, match="this body is for rows of floats"):
        run_stock(model, inputs | {"rows": inputs["rows"].astype(np.uint8)})


def spoiled_rows(op, inputs, attrs, output="out"):
    result = run(op, inputs, attrs)[output].astype(np.float32)
    return (~np.isfinite(result.reshape(len(result), -1))).all(axis=1).tolist()


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("given", [False, True])
def test_a_router_shows_a_bad_logit_that_it_did_not_choose(score, given):
    logits = np.float32([[np.nan, 1, 2], [np.inf, 1, 2], [-np.inf] * 3, [-np.inf, 1, 2]])
    inputs = {"logits": logits} | ({"given_ids": np.full((4, 1), 2, np.int32)} if given else {})
    attrs = {"k": 1, "score": score, "normalize": 1}
    assert spoiled_rows("TopKRouter", inputs, attrs, "weights") == [True, True, True, False]
    biased = {"logits": logits[3:], "bias": np.float32([-np.inf, 0, 0])}
    assert spoiled_rows("TopKRouter", biased, attrs, "weights") == [True]


@pytest.mark.parametrize(
    "attrs",
    [
        {"activation": "relu"},
        {"activation": "relu2", "gating": "none"},
        {"limit": 1.0},
        {"limit": 1.0, "limit_after_activation": 1},
        {"gate_softcap": 1.0, "up_softcap": 1.0},
    ],
    ids=str,
)
def test_no_clamp_hides_a_bad_value(attrs):
    """Each expert has one, in its bias of gate or of up."""
    bad = [np.nan, np.inf, -np.inf]
    rows = 1 if attrs.get("gating") == "none" else 2
    b1 = np.float32(
        [[1] * rows, *(np.where(np.arange(rows) == at, value, 1) for at in range(rows) for value in bad)]
    )
    experts = len(b1)
    inputs = {
        "x": np.ones((experts, 1), np.float32),
        "ids": np.arange(experts, dtype=np.int32)[:, None],
        "weights": np.ones((experts, 1), np.float32),
        "w1": np.ones((experts, rows, 1), np.float32),
        "w2": np.ones((experts, 1, 1), np.float32),
        "b1": b1,
    }
    assert spoiled_rows("Experts", inputs, attrs) == [False] + [True] * (experts - 1)


@pytest.mark.parametrize("scheme", ["fp8_static", "fp8_token", "fp8_block_pow2", "mxfp4", "nvfp4"])
def test_no_scheme_saturates_a_bad_value(scheme):
    inputs, attrs = quantized_call("QuantizedRaggedMatMul", "int8", scheme)
    inputs["rows"][:3, 5] = np.nan, np.inf, -np.inf
    inputs["rows"][3] = 0
    assert spoiled_rows("QuantizedRaggedMatMul", inputs, attrs) == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    ("form", "name", "byte"),
    [("mxfp8", "weights", 0xFF), ("mxfp4", "scales", 0xFF), ("nvfp4", "scales", 0x7F)],
)
def test_a_nan_code_or_scale_shows_in_the_rows_of_its_expert(form, name, byte):
    inputs, attrs = quantized_call("QuantizedRaggedMatMul", form)
    inputs[name].view(np.uint8)[0, :, 0] = byte
    assert spoiled_rows("QuantizedRaggedMatMul", inputs, attrs) == [True] * 2 + [False] * 4


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("op", "name"), [("DispatchFFNCombine", "x"), ("ExpertChoiceMoE", "gate")])
def test_a_bad_token_shows_through_int8_codes_and_through_a_choice_of_tokens(op, name, value):
    inputs, attrs = random_call(op, omit=["x_active_mask"], sizes={"T": 2, "B": 2})
    if op == "DispatchFFNCombine":
        inputs["expert_idx"][:] = 0
    inputs[name].flat[1] = value
    assert spoiled_rows(op, inputs, attrs) == [True, False]

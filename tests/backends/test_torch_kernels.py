"""What the plain kernels and the Triton kernels must both do, beyond what the quick tier asks."""

from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest

from moespec import ConstraintError, reference
from moespec.backends.torch import TorchBackend
from moespec.conformance.judge import judge
from moespec.spec.activation_schemes import SCHEMES
from moespec.spec.counterexamples import example
from support import devices
from support.bodies import random_call
from support.devices import layer
from support.pages import assert_matches_example, worked_examples
from support.quantized import FP8_TILE_EDGES, quantized_layer, quantized_product

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs the extra torch")

NON_FINITE = [np.nan, np.inf, -np.inf]


@pytest.fixture(scope="module")
def process():
    if not find_spec("triton"):
        pytest.skip("needs the extra cuda")
    with devices.own_process() as executor:
        yield executor


def plain(op, inputs, attrs):
    return TorchBackend("cpu").run(op, inputs, attrs)


def interpreter(process, hopper):
    return lambda *call: process.submit(devices.interpret, *call, hopper=hopper).result()


@pytest.fixture
def hopper(process):
    return interpreter(process, hopper=True)


@pytest.fixture
def ampere(process):
    return interpreter(process, hopper=False)


def kernels(request):
    return plain if request.param == "plain" else request.getfixturevalue(request.param)


run = pytest.fixture(kernels, name="run", params=["plain", "hopper"])
run_fp8 = pytest.fixture(kernels, name="run_fp8", params=["plain", "hopper", "ampere"])


def assert_passes(run, op, inputs, attrs, options=()):
    verdict = judge(op, [inputs], attrs, [run(op, inputs, attrs)], options=options)
    assert verdict.passed, verdict.failures[0]


def assert_only_nan_in(tokens, out, clean):
    """These tokens are NaN throughout, and the others are what they were."""
    expected = clean.astype(np.float32)
    assert np.isfinite(expected).all()
    expected[tokens] = np.nan
    np.testing.assert_allclose(out.astype(np.float32), expected, atol=1e-5, equal_nan=True)


def routed_layer(tokens=4):
    """Token t goes to expert t."""
    inputs = layer("float32", tokens, 32, 32, 4)
    inputs["ids"][:] = np.arange(tokens)[:, None] % 4
    return inputs


@pytest.mark.parametrize(
    "op", ["TopKRouter", "RaggedMatMul", "Experts", "QuantizedExperts", "QuantizedRaggedMatMul"]
)
def test_the_worked_examples(run, op):
    for (inputs,), attrs, (outputs,) in worked_examples(op):
        assert_matches_example(run(op, inputs, attrs), outputs)


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("fp8_block", "fp8_block"), ("fp8_row", "fp8_token"), ("fp8_tensor", "fp8_static"), ("mxfp8", "mxfp8")],
)
def test_without_fp8_tensor_cores_no_option_is_needed(ampere, name, scheme):
    call = quantized_layer(name, scheme, "bfloat16", 4, 160, 160, 2, gating="interleaved")
    assert_passes(ampere, "QuantizedExperts", *call)
    call = quantized_product(name, scheme, "float32", [3, 0, 2], 160, 130, codes=True)
    assert_passes(ampere, "QuantizedRaggedMatMul", *call)


@pytest.mark.parametrize("sizes", FP8_TILE_EDGES.values(), ids=FP8_TILE_EDGES)
def test_every_fp8_tile_is_right_at_its_ragged_edges(hopper, sizes):
    call = quantized_layer("fp8_block", "fp8_block", "bfloat16", *sizes)
    assert_passes(hopper, "QuantizedExperts", *call, options=["fp8_accumulator"])


def identity_product(rows, scheme):
    """The call whose result is the rows as the scheme leaves them."""
    ones = np.eye(rows.shape[1]).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    inputs = {"rows": rows, "weights": ones[None], "scales": np.ones((1, 1, 1), np.float32)}
    inputs["counts"] = np.array([len(rows)])
    if SCHEMES[scheme].calibrated:
        inputs["input_scale"] = np.ones(1, np.float32)
    return inputs, {"bits": 8, "weight_type": "e4m3", "block_rows": 0, "activation_scheme": scheme}


@pytest.mark.parametrize(("scheme", "element"), [("fp8_static", "float8_e4m3fn"), ("mxfp4", "float4_e2m1fn")])
def test_every_level_and_tie_and_their_neighbours_round_as_ml_dtypes_does(run_fp8, scheme, element):
    top = float(ml_dtypes.finfo(element).max)
    levels = np.unique(np.arange(256, dtype=np.uint8).view(element).astype(np.float32))
    levels = levels[np.isfinite(levels)]
    points = np.concatenate([levels, (levels[1:] + levels[:-1]) / 2])
    points = np.concatenate([points, points * (1 - 2**-20), points * (1 + 2**-20), [500, -3e38]])
    # Every row peaks at the largest level or, where it is static, may pass it. So every scale is 1.
    points = points if scheme == "fp8_static" else points.clip(-top, top)
    rows = np.resize(points, (len(points) // 31 + 1, 31))
    rows = np.pad(rows, [(0, 0), (1, 0)], constant_values=top).astype(np.float32)
    out = run_fp8("QuantizedRaggedMatMul", *identity_product(rows, scheme))["out"]
    np.testing.assert_array_equal(out, rows.clip(-top, top).astype(element).astype(np.float32))


@pytest.mark.parametrize(
    ("name", "varied", "dtype"),
    [
        ("fp8_row", "weights", "float8_e4m3fn"),
        ("nvfp4", "scales", "float8_e4m3fn"),
        ("mxfp8", "scales", "float8_e8m0fnu"),
    ],
)
def test_every_byte_of_a_code_or_scale_has_its_value(run_fp8, name, varied, dtype):
    inputs, attrs = quantized_product(name, "none", "float32", [1], 32, 256)
    inputs["rows"][:] = np.eye(1, 32)
    inputs["weights"][:], inputs["scales"][:] = (0x22, 1) if name == "nvfp4" else (0x38, 1)
    inputs.get("tensor_scale", np.ones(1))[:] = 1
    every_byte = np.arange(256, dtype=np.uint8)
    inputs[varied].view(np.uint8)[0, :, 0] = every_byte
    out = run_fp8("QuantizedRaggedMatMul", inputs, attrs)["out"]
    np.testing.assert_array_equal(out[0], every_byte.view(dtype).astype(np.float32))


def test_a_zero_point_does_not_overflow_past_the_end_of_a_row(run):
    inputs, attrs = quantized_product("int8", "none", "float16", [1], 5, 3)
    inputs["rows"][:], inputs["weights"][:], inputs["zeros"][:], inputs["scales"][:] = 1, 1, 0, 1024
    assert run("QuantizedRaggedMatMul", inputs, attrs)["out"][0].tolist() == [5120] * 3


def test_the_root_of_a_softplus_outlives_the_softplus(run):
    call = {"logits": np.array([[-160, -90, -20.5, -19.5, -3, 0, 19, 3e38]], np.float32)}
    attrs = {"k": 8, "score": "sqrt_softplus"}
    expected = reference("TopKRouter", call, attrs)["weights"]
    np.testing.assert_allclose(run("TopKRouter", call, attrs)["weights"], expected, rtol=1e-5)


def test_a_soft_cap_far_above_the_values_leaves_them_as_they_are(run):
    inputs = routed_layer()
    capped = run("Experts", inputs, {"gate_softcap": 1e9, "up_softcap": 1e9})["out"]
    np.testing.assert_allclose(capped, reference("Experts", inputs)["out"], atol=1e-5)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("given", [False, True])
def test_a_non_finite_logit_shows_in_its_token_s_weights(run, score, given):
    inputs = {"logits": np.tile(np.arange(6, dtype=np.float32), (5, 1))}
    if given:
        inputs["given_ids"] = np.tile(np.array([5, 4], np.int32), (5, 1))
    attrs = {"k": 2, "score": score, "normalize": 1}
    inputs["logits"][:, 0] = -np.inf
    clean = run("TopKRouter", inputs, attrs)["weights"]
    inputs["logits"][0, 1], inputs["logits"][1, 1], inputs["logits"][2] = NON_FINITE
    out = run("TopKRouter", inputs, attrs)
    assert_only_nan_in([0, 1, 2], out["weights"], clean)
    assert all(len({*ids} & {*range(6)}) == 2 for ids in out["ids"].tolist())


@pytest.mark.parametrize("value", NON_FINITE)
def test_a_non_finite_bias_shows_in_every_weight(run, value):
    inputs = {"logits": np.ones((2, 4), np.float32), "bias": np.array([0, 0, 0, value], np.float32)}
    assert np.isnan(run("TopKRouter", inputs, {"k": 1})["weights"]).all()


@pytest.mark.parametrize(
    "attrs",
    [
        {"activation": "relu", "limit": 1.0},
        {"activation": "relu2", "limit": 1.0, "limit_after_activation": 1},
        {"gate_softcap": 1.0, "up_softcap": 1.0},
    ],
)
@pytest.mark.parametrize("row", [0, 32], ids=["gate", "up"])
def test_no_clamp_or_cap_hides_a_non_finite_value(run, attrs, row):
    inputs = routed_layer() | {"b1": np.zeros((4, 64), np.float32), "b2": np.zeros((4, 32), np.float32)}
    inputs["weights"][0] = 0
    clean = run("Experts", inputs, attrs)["out"]
    inputs["b1"][:3, row] = NON_FINITE
    assert_only_nan_in([0, 1, 2], run("Experts", inputs, attrs)["out"], clean)


def test_a_nan_in_the_gate_of_expert_choice_shows(run):
    inputs, attrs = example("ExpertChoiceMoE", attrs={"capacity": 1})
    inputs["gate"][0, -1, 0] = np.nan
    out = run("ExpertChoiceMoE", inputs, attrs)["out"]
    assert np.isnan(out[0, -1]).all()
    assert np.isfinite(out[1:]).all()


def test_a_norm_whose_squares_overflow_gives_nan_and_not_zeros(run):
    inputs = routed_layer() | {"gamma": np.ones((4, 32), np.float32)}
    clean = run("Experts", inputs, {"norm_epsilon": 1e-6})["out"]
    inputs["w2"][1] *= 1e25
    assert_only_nan_in([1], run("Experts", inputs, {"norm_epsilon": 1e-6})["out"], clean)


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name != "int8_token"])
def test_no_scheme_makes_a_non_finite_value_finite_or_a_row_of_zeros_nan(run_fp8, scheme):
    rows = np.zeros((5, 32), np.float32)
    rows[:3, 7], rows[3] = NON_FINITE, 1.5
    out = run_fp8("QuantizedRaggedMatMul", *identity_product(rows, scheme))["out"]
    assert np.isnan(out[:3]).all()
    np.testing.assert_allclose(out[3:], rows[3:], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "scheme", "spoilt", "value"),
    [
        ("fp8_block", "fp8_block", "w1", 0xFF),
        ("fp8_block", "fp8_static", "s1", np.inf),
        ("mxfp8", "mxfp8", "s1", 255),
        ("nvfp4", "nvfp4", "t1", -np.inf),
    ],
)
def test_a_nan_code_or_scale_shows_in_its_expert_s_tokens_alone(run_fp8, name, scheme, spoilt, value):
    inputs, attrs = quantized_layer(name, scheme, "float32", 2, 32, 32, 2, activation="relu", limit=1.0)
    inputs["ids"][:] = [[0], [1]]
    clean = run_fp8("QuantizedExperts", inputs, attrs)["out"]
    inputs[spoilt].flat[0] = value
    assert_only_nan_in([0], run_fp8("QuantizedExperts", inputs, attrs)["out"], clean)


def assert_refused(op, inputs, attrs):
    with pytest.raises(ConstraintError, match=rf"{op}\.C\d"):
        plain(op, inputs, attrs)


WILD = np.array([-(2**31), -2, 4, 2**31 - 1], np.int32)


def test_an_id_out_of_range_makes_its_token_nan_in_dispatch_ffn_combine(run):
    sizes = {"T": 6, "L": 4}
    inputs, attrs = random_call("DispatchFFNCombine", "bfloat16", omit=["x_active_mask"], sizes=sizes)
    attrs |= {"max_output_size": inputs["expert_idx"].size}
    inputs["expert_idx"][:4, 0] = -1
    clean = run("DispatchFFNCombine", inputs, attrs)
    inputs["expert_idx"][:4, 0] = WILD
    outputs = run("DispatchFFNCombine", inputs, attrs)
    assert_only_nan_in(slice(4), outputs["out"], clean["out"])
    np.testing.assert_array_equal(outputs["expert_token_nums"], clean["expert_token_nums"])


@pytest.mark.parametrize(("tokens", "mapped"), [(1, False), (6, False), (6, True)])
def test_an_id_out_of_range_is_refused_or_makes_its_token_nan(hopper, tokens, mapped):
    inputs = routed_layer(tokens) | ({"expert_map": np.array([3, -1, 0, 1], np.int32)} if mapped else {})
    clean = hopper("Experts", inputs, {})["out"]
    inputs["ids"][:4, 0] = WILD[-tokens:]
    assert_only_nan_in(slice(4), hopper("Experts", inputs, {})["out"], clean)
    assert_refused("Experts", inputs, {})


def test_so_does_an_entry_of_the_map_out_of_range(hopper):
    inputs, attrs = routed_layer(5) | {"expert_map": np.zeros(5, np.int32)}, {"num_experts": 5}
    inputs["ids"][4] = 4
    clean = hopper("Experts", inputs, attrs)["out"]
    inputs["expert_map"][:4] = WILD
    assert_only_nan_in(slice(4), hopper("Experts", inputs, attrs)["out"], clean)
    assert_refused("Experts", inputs, attrs)


def test_so_does_a_given_id_out_of_range(hopper):
    inputs = {"logits": np.ones((5, 4), np.float32), "given_ids": np.zeros((5, 2), np.int32)}
    inputs["given_ids"][:4, 1] = WILD
    out = hopper("TopKRouter", inputs, {"k": 2})
    assert_only_nan_in(slice(4), out["weights"], np.full((5, 2), 0.25))
    np.testing.assert_array_equal(out["ids"], inputs["given_ids"])
    assert_refused("TopKRouter", inputs, {"k": 2})


def test_so_does_an_id_that_is_dispatched(hopper):
    x, weights = np.ones((5, 3), np.float32), np.ones((5, 1), np.float32)
    ids = np.array([*WILD, 3], np.int32)[:, None]
    sent = hopper("Dispatch", {"x": x, "ids": ids}, {"num_experts": 4})
    out = hopper("Combine", {"rows": sent["rows"], "weights": weights, "index": sent["index"]}, {})["out"]
    assert_only_nan_in(slice(4), out, x)
    assert_refused("Dispatch", {"x": x, "ids": ids}, {"num_experts": 4})

    attrs = {"k": 1, "capacity": 5, "num_experts": 4, "expert_start_index": 0, "expert_end_index": 4}
    attrs |= {"use_pad": 0, "reverse_token_drop": 0}
    out = hopper("GateDispatchPartial", {"x": x, "combine_weights": weights, "expert_id": ids}, attrs)
    assert_only_nan_in(slice(4), out["combine_weights_out"], weights)


@pytest.mark.parametrize(
    ("padded", "counts"),
    [(0, [1, -1, 1]), (0, [2, 2, 1]), (0, [2**63 - 1, 2**63 - 1, 3]), (1, [1, -1, 1]), (1, [0, 5, 0])],
)
def test_counts_that_do_not_fit_are_refused_or_make_every_row_nan(process, padded, counts):
    rows = np.ones((3, 4, 2) if padded else (4, 2), np.float32)
    inputs = {"rows": rows, "weights": np.ones((3, 2, 1), np.float32), "counts": np.array(counts)}
    # The strict interpreter's own poison for unwritten memory is NaN too, so it is turned off.
    out = process.submit(devices.interpret_on_zeros, "RaggedMatMul", inputs, {"padded": padded}).result()
    assert np.isnan(out["out"]).all()
    assert_refused("RaggedMatMul", inputs, {"padded": padded})


@pytest.mark.parametrize("codes", [False, True])
@pytest.mark.parametrize("name", ["fp8_row", "int8"])
def test_a_calibrated_scale_out_of_range_is_refused_or_makes_its_rows_nan(hopper, name, codes):
    inputs, attrs = quantized_product(name, "fp8_static", "float32", [1] * 5, 32, 8, codes=codes)
    clean = hopper("QuantizedRaggedMatMul", inputs, attrs)["out"][:5]
    inputs["input_scale"][:4] = 0, -1, 2.0**64, np.inf
    assert_only_nan_in(slice(4), hopper("QuantizedRaggedMatMul", inputs, attrs)["out"][:5], clean)
    assert_refused("QuantizedRaggedMatMul", inputs, attrs)

"""A NaN or an infinity shows in the result that depends on it, and changes no bit of any other."""

import numpy as np
import pytest

from moespec.spec.activation_schemes import SCHEMES as ACTIVATION_SCHEMES
from support.binding import run_kernel
from support.layers import SCHEMES, experts_call, ragged_call, width_for
from support.random_calls import sized_call

POISONS = [np.nan, np.inf, -np.inf]


def assert_shows(call, name, place, poison, victims, output="out"):
    """`victims` indexes the output. A poison that is an integer is a byte."""
    op, inputs, attrs = call
    clean = run_kernel(op, inputs, attrs)[output]
    spoiled = inputs[name].copy()
    (spoiled.view(np.uint8) if isinstance(poison, int) else spoiled)[place] = poison
    result = run_kernel(op, inputs | {name: spoiled}, attrs)[output].copy()
    assert np.isfinite(clean).all()
    assert not np.isfinite(result[victims]).any()
    result[victims] = clean[victims]
    assert result.tobytes() == clean.tobytes()


def tokens_of(call, *experts):
    return np.flatnonzero(np.isin(call[1]["ids"], experts).any(axis=1))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_token_shows_through_both_kernels_of_each_format(scheme):
    call = experts_call(scheme, [2, 30, 4], width_for(scheme, 64), width_for(scheme, 32))
    victims = [tokens_of(call, expert)[0] for expert in (0, 1)]
    for poison in POISONS[:2]:
        assert_shows(call, "x", (victims, 5), poison, victims)


@pytest.mark.parametrize(
    "attrs",
    [
        {"activation": "relu"},
        {"activation": "relu2", "gating": "none"},
        {"limit": 1.0},
        {"limit": 1.0, "limit_after_activation": 1},
        {"gate_softcap": 2.0, "up_softcap": 2.0},
        {"norm_epsilon": 0.1},
        {"activation": "gelu"},
    ],
    ids=str,
)
def test_no_clamp_cap_relu_or_norm_hides_a_bias(attrs):
    sizes = {"T": 6, "H": 9, "k": 1, "L": 2, "N": 10}
    call = "Experts", sized_call(np.random.default_rng(0), "Experts", sizes, attrs), attrs
    call[1]["ids"][:, 0] = [0, 1, 1, -1, 0, 1]
    for poison in POISONS:
        for gate_or_up in (0, 9):
            assert_shows(call, "b1", (1, gate_or_up), poison, tokens_of(call, 1))
        if "norm_epsilon" in attrs:
            assert_shows(call, "b2", (1, 3), poison, tokens_of(call, 1))


@pytest.mark.parametrize("name", [name for name in ACTIVATION_SCHEMES if name != "int8_token"])
def test_no_scheme_saturates_an_infinity_and_zeros_stay_zeros(name):
    call = op, inputs, attrs = ragged_call("mxfp8", [2, 7], 160, 5, activation_scheme=name)
    for poison in POISONS:
        assert_shows(call, "rows", ([1, 4], 150), poison, [1, 4])
    assert not run_kernel(op, inputs | {"rows": 0 * inputs["rows"]}, attrs)["out"].any()


@pytest.mark.parametrize(
    ("scheme", "name", "poisons"),
    [
        ("fp8-tiles", "weights", [0x7F, 0xFF]),
        ("mxfp8", "weights", [0x7F, 0xFF]),
        ("mxfp8", "scales", [255]),
        ("mxfp4", "scales", [255]),
        ("mxfp4-by-floats", "scales", [255]),
        ("nvfp4", "scales", [0x7F, 0x80, 0xB8, 0xFF]),
        ("nvfp4-by-floats", "scales", [0x7F, 0x80, 0xB8, 0xFF]),
        ("int4-zeros-block32", "scales", POISONS),
        ("int8-rows", "scales", POISONS),
    ],
)
def test_a_weights_code_or_scale_shows_in_its_experts_rows(scheme, name, poisons):
    call = ragged_call(scheme, [1, 13, 2], 96, 1)
    for poison in poisons:
        assert_shows(call, name, ([0, 1], 0, -1), poison, slice(14))


@pytest.mark.parametrize(
    ("scheme", "name", "poison"),
    [
        ("fp8_static", "rows", 0xFF),
        ("fp8_block", "rows", 0x7F),
        ("fp8_token", "row_scales", np.inf),
        ("int8_token", "row_scales", np.nan),
        ("mxfp4", "row_scales", 255),
        ("nvfp4", "row_scales", 0xB8),
    ],
)
def test_a_rows_own_code_or_scale_shows(scheme, name, poison):
    call = ragged_call("int8-block32", [2, 13], 160, 5, activation_scheme=scheme, as_codes=True)
    assert_shows(call, name, ([1, 4], -1), poison, [1, 4])


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("attrs", [{}, {"normalize": 1}, {"num_groups": 3, "top_groups": 1}, None], ids=str)
def test_a_logit_shows_in_its_rows_weights_even_if_its_expert_is_not_chosen(score, attrs):
    inputs = {"logits": np.random.default_rng(0).standard_normal((20, 21), np.float32)}
    if attrs is None:
        inputs["given_ids"] = np.tile(np.int32([1, -1]), (20, 1))
    call = "TopKRouter", inputs, {"k": 2, "score": score} | (attrs or {})
    for poison in POISONS[:2]:
        assert_shows(call, "logits", ([0, 17], [20, 3]), poison, [0, 17], "weights")
    assert_shows(call, "logits", 5, -np.inf, 5, "weights")
    if attrs is not None:
        inputs["bias"] = np.zeros(21, np.float32)
        for poison in POISONS:
            assert_shows(call, "bias", 20, poison, slice(None), "weights")


@pytest.mark.parametrize("poison", POISONS)
def test_expert_choice_shows_more_spoiled_gates_than_its_capacity(poison):
    attrs = {"capacity": 2}
    inputs = sized_call(
        np.random.default_rng(0), "ExpertChoiceMoE", {"B": 1, "S": 16, "H": 4, "E": 3, "I": 4}, attrs
    )
    inputs["gate"][0, :9, 1] = poison
    assert np.isnan(run_kernel("ExpertChoiceMoE", inputs, attrs)["out"][0, :9]).all()


def test_a_token_shows_through_dispatch_ffn_combines_quantisations_and_limit():
    op, attrs = "DispatchFFNCombine", {"max_output_size": 100, "swiglu_limit": 1.0}
    inputs = sized_call(np.random.default_rng(0), op, {"T": 5, "H": 8, "k": 1, "L": 2, "N": 8}, attrs)
    inputs["expert_idx"][:], inputs["x_active_mask"][:] = 1, True
    for poison in POISONS:
        assert_shows((op, inputs, attrs), "x", (2, 3), poison, 2)

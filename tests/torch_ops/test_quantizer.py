"""`moespec.quantize_experts`, and the search for 4-bit codes behind it."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import moespec
from moespec.spec.weight_formats import FORMAT_ATTRS, QuantizedMatrices, weight_format

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")

import moespec.torch  # noqa: E402
from moespec.quantizer.integers import expert_codes, fitted_nibbles, fitting_block  # noqa: E402


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def decoded(codes, scales, bits=4):
    """By the specification's own codec."""
    width = codes.shape[1] * 8 // bits
    form = weight_format({"bits": bits, "block_size": width // scales.shape[1]})
    matrices = QuantizedMatrices(form, codes.numpy()[None], scales.float().numpy()[None])
    return torch.from_numpy(matrices.weights(0))


def error(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize("gating", ["concat", "interleaved", "none"])
@pytest.mark.parametrize("name", FORMAT_ATTRS)
def test_every_format_stands_for_the_float_layer(name, gating):
    """128 divides neither width. Up is far smaller than gate, so it must have scales of its own."""
    hidden, inner = 160, 192
    gate, up, w2 = (
        noise(2, inner, hidden) / 12,
        noise(2, inner, hidden, seed=1) / 1e7,
        noise(2, hidden, inner),
    )
    w1 = gate if gating == "none" else torch.stack([gate, up], 1 if gating == "concat" else 2).flatten(1, 2)
    routed = noise(6, hidden, seed=2), torch.tensor([[0, 1]] * 6, dtype=torch.int32), torch.ones(6, 2)
    tensors, attrs = moespec.quantize_experts(w1, w2, name, gating=gating)
    got = torch.ops.moespec.quantized_experts(*routed, **tensors, **attrs)
    assert weight_format(attrs).name == name
    allowed = 0.25 if attrs["bits"] == 4 else 0.06 if "weight_type" in attrs else 0.025
    assert error(got, torch.ops.moespec.experts(*routed, w1, w2, gating=gating)) < allowed


@pytest.mark.parametrize("name", FORMAT_ATTRS)
def test_zeros_stay_zeros(name):
    w1, w2 = torch.zeros(1, 64, 32, dtype=torch.bfloat16), torch.nn.Parameter(torch.zeros(1, 32, 32))
    tensors, attrs = moespec.quantize_experts(w1, w2, name)
    routed = noise(1, 32), torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1)
    assert not torch.ops.moespec.quantized_experts(*routed, **tensors, **attrs).any()


def test_the_module_of_the_docs_exports(tmp_path):
    page = (Path(__file__).parents[2] / "docs/torch.md").read_text("utf-8")
    names = {"torch": torch, "moespec": moespec}
    exec(re.search(r"class QuantizedLayer.*?(?=```)", page, re.DOTALL)[0], names)
    floats = SimpleNamespace(router=torch.nn.Linear(64, 4), w1=noise(4, 128, 64) / 8, w2=noise(4, 64, 64) / 8)
    layer, x = names["QuantizedLayer"](floats).eval(), noise(7, 64)
    torch.onnx.export(layer, (x,), tmp_path / "layer.onnx", dynamo=True, verbose=False)
    (got,) = moespec.session(tmp_path / "layer.onnx").run(None, {"x": x.numpy()})
    np.testing.assert_allclose(got, layer(x).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "int3"}, "format must be one of int8, int4"),
        ({"gating": "both"}, "gating must be"),
        ({"gating": "none"}, r"w1 must be \[2, 48, 64\]"),
        ({"block_size": 48}, "block_size must be"),
        ({"block_size": 32}, "widths that 32 divides"),
        ({"format": "mxfp4"}, "widths that 32 divides"),
        ({"format": "fp8_row", "block_size": 32}, "takes no block_size"),
        ({"w1": np.ones((2, 96, 64))}, "w1 must be a float torch tensor"),
        ({"w2": torch.full((2, 64, 48), torch.nan)}, "w2 has values that are not finite"),
    ],
)
def test_a_bad_call_is_refused(change, message):
    with pytest.raises(moespec.MoespecError, match=message):
        moespec.quantize_experts(**{"w1": noise(2, 96, 64), "w2": noise(2, 64, 48)} | change)


def test_the_block_shrinks_to_fit():
    assert [fitting_block(128, 256, width) for width in (512, 192, 96, 48)] == [128, 64, 32, 0]


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
@pytest.mark.parametrize(
    ("bits", "block_size", "allowed"), [(8, 128, 0.007), (8, 0, 0.008), (4, 64, 0.093), (4, 0, 0.106)]
)
def test_integer_codes_are_close_at_any_size(bits, block_size, allowed, size):
    weights = noise(1100, 256) * size
    weights[3] = 0
    before = weights.clone()
    values = decoded(*next(expert_codes(lambda _: weights, 1, bits, block_size, "concat")), bits)
    assert error(values, weights) < allowed
    assert not values[3].any()
    assert weights.equal(before)


def test_feedback_does_not_run_away_on_columns_that_cannot_move():
    weights, inputs = noise(256, 256), 10 * noise(9, 256, seed=1)
    weights[:, ::64], inputs[0] = 8, 0
    inputs[0, ::64] = 20
    assert error(decoded(*fitted_nibbles(weights, 64, inputs)), weights) < 0.21


def test_four_bits_do_not_shrink_a_matrix():
    """Least squares alone would lose 0.8%."""
    weights = noise(256, 256).double()
    values = decoded(*fitted_nibbles(weights.float(), 64))
    assert float((values * weights).sum() / weights.square().sum()) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("gating", ["concat", "interleaved"])
def test_the_error_avoids_the_input_that_the_gates_lean_against(gating):
    """The lean is too slight to be among any one expert's singular directions."""
    mean, gate, up = noise(512, seed=1), noise(8, 128, 512), noise(8, 128, 512, seed=2)
    w1 = torch.stack([gate - 0.06 * mean, up], 1 if gating == "concat" else 2).flatten(1, 2)
    plain, steered = (decoded(*next(expert_codes(w1.__getitem__, 8, 4, 64, each))) for each in (None, gating))
    assert ((steered - w1[0]).float() @ mean).norm() < 0.75 * ((plain - w1[0]).float() @ mean).norm()


def test_the_error_avoids_a_known_input():
    weights, known = noise(128, 512), noise(1, 512, seed=1) ** 3
    plain, steered = (decoded(*fitted_nibbles(weights, 64, inputs)) for inputs in (None, 3 * known))
    products = [each.double() @ known.double().T for each in (weights, plain, steered)]
    assert error(products[2], products[0]) < error(products[1], products[0]) / 10
    assert error(steered, weights) < 1.2 * error(plain, weights)

"""The adapter translates faithfully. What it finds is in findings/onnxruntime."""

import numpy as np
import onnxruntime
import pytest

from moespec.backends.ort_contrib import MoERouterBackend, OrtContribBackend
from moespec.conformance.judge import judge
from moespec.spec.registry import operator
from support.bodies import quantized_call
from support.calls import make_call

pytestmark = pytest.mark.skipif(
    not onnxruntime.__version__.startswith("1.32."), reason="another release of onnxruntime has other faults"
)


def failures(op, inputs, attrs, backend=OrtContribBackend):
    attrs = operator(op).with_defaults(attrs)
    return judge(op, [inputs], attrs, [backend().run(op, inputs, attrs)]).failures


@pytest.mark.parametrize("op", ["Experts", "QuantizedExperts"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "attrs",
    [
        {"limit": 1.5, "up_offset": 1.0, "alpha": 1.702},
        {"gating": "interleaved", "expert_start": 1},
        {"gating": "none", "activation": "gelu_tanh", "T": 0},
        {"gating": "none", "activation": "gelu_tanh"},
    ],
)
def test_layouts_repeats_and_absent_slots_are_translated(op, dtype, attrs):
    (inputs,), attrs = make_call(op, dtype, E=2, k=5, bias=True, **attrs)
    inputs["ids"][::3, 1] = -1
    assert not failures(op, inputs, attrs)


@pytest.mark.parametrize(("backend", "normalize"), [(OrtContribBackend, 1), (MoERouterBackend, 0)])
def test_the_routing_is_read_from_the_output(backend, normalize):
    logits = np.array([[2, 1, 3, -1]], np.float32)
    assert not failures("TopKRouter", {"logits": logits}, {"k": 2, "normalize": normalize}, backend)


def test_blocks_of_eight_bits_conform_where_int8_activations_are_allowed():
    (inputs,), attrs = make_call("QuantizedExperts", "float32", block_size=64, activation_bits=8)
    assert not failures("QuantizedExperts", inputs, attrs)


def formatted(form, dtype="float32", **sizes):
    inputs, attrs = quantized_call("QuantizedExperts", form, **sizes)
    return inputs | {"x": inputs["x"].astype(dtype)}, attrs


@pytest.mark.parametrize(
    ("form", "dtype"), [("mxfp4", "float32"), ("mxfp4", "bfloat16"), ("nvfp4", "bfloat16")]
)
def test_fp4_is_translated(form, dtype):
    inputs, attrs = formatted(form, dtype)
    if form == "nvfp4":
        inputs["t1"][:] = 0.7, 3
    assert not failures("QuantizedExperts", inputs, attrs)


@pytest.mark.parametrize("form", ["int8", "int4"])
def test_zero_points_are_packed(form):
    inputs, attrs = formatted(form)
    random = np.random.default_rng(0)
    inputs |= {f"z{n}": random.integers(0, 16, inputs[f"s{n}"].shape, np.uint8) for n in (1, 2)}
    assert not failures("QuantizedExperts", inputs, attrs)


def test_a_zero_point_that_is_subtracted_apart_conforms():
    """On x86 the two terms do not cancel exactly, so weights of 0 give small results."""
    inputs, attrs = formatted("int4", T=32, H=32, N=64)
    inputs["w2"][:] = 0x88
    assert not failures("QuantizedExperts", inputs, attrs | {"block_size": 32, "activation_bits": 8})

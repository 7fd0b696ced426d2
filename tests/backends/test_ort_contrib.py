"""The adapter translates faithfully, and the findings of docs/ort-contrib.md are what the suite sees."""

import numpy as np
import onnxruntime
import pytest

from moespec.backends.ort_contrib import MoERouterBackend, OrtContribBackend
from moespec.conformance.cases import suite
from moespec.conformance.judge import judge
from moespec.spec.registry import operator
from support.bodies import quantized_call
from support.calls import make_call
from support.in_process import check_backend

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


def test_the_suite_finds_faults_without_being_told_of_them():
    results = list(check_backend(OrtContribBackend(), suite("quick", 0, ["TopKRouter", "Experts"], opset=2)))
    failed = {each.id.split("/")[0] for each in results if each.status == "failed"}
    passed = {each.id.split("/")[0] for each in results if each.status == "passed"}
    assert failed == {"TopKRouter"}
    assert "Experts" in passed


def logits(*row):
    return {"logits": np.array([row], np.float32)}


def test_only_qmoe_normalises_unasked():
    (failure,) = failures("TopKRouter", logits(2, 1), {"k": 1})
    assert (failure.expected, failure.got) == (pytest.approx(0.731058579), 1)
    assert not failures("TopKRouter", logits(2, 1), {"k": 1}, MoERouterBackend)
    assert not failures("TopKRouter", logits(2, 1), {"k": 1, "normalize": 1})


def test_qmoe_drops_a_negative_weight():
    (inputs,), attrs = make_call("QuantizedExperts", "float32", T=1, H=2, I=2, E=1, k=1)
    assert not failures("QuantizedExperts", inputs, attrs)
    (failure,) = failures("QuantizedExperts", inputs | {"weights": -inputs["weights"]}, attrs)
    assert failure.got == 0


@pytest.mark.parametrize("backend", [OrtContribBackend, MoERouterBackend])
@pytest.mark.parametrize(("row", "k", "got"), [((-1, -1), 1, 1), ((np.nan,), 1, -1), ((-2624, 4192), 2, -1)])
def test_the_routers_conventions(backend, row, k, got):
    (failure,) = failures("TopKRouter", logits(*row), {"k": k, "normalize": 1}, backend)
    assert (failure.rule, failure.got) == ("legal choice", got)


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


def test_qmoe_rounds_the_scales_of_nvfp4_to_bfloat16():
    inputs, attrs = formatted("nvfp4")
    assert not failures("QuantizedExperts", inputs, attrs)
    assert failures("QuantizedExperts", inputs | {"t2": inputs["t2"] * np.float32(1.003)}, attrs)


def test_a_zero_point_that_is_subtracted_apart_conforms():
    """On x86 the two terms do not cancel exactly, so weights of 0 give small results."""
    inputs, attrs = formatted("int4", T=32, H=32, N=64)
    inputs["w2"][:] = 0x88
    assert not failures("QuantizedExperts", inputs, attrs | {"block_size": 32, "activation_bits": 8})

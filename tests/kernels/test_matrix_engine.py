"""What the conformance suite's small cases do not reach: the engine's cuts, its threads and its paths."""

import os
import pickle
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import moespec
from moespec.conformance import assert_conforms
from moespec.runtime import instruction_set
from moespec.spec.tensors import dtype_of
from support.layers import SCHEMES, corner_calls, experts_call, ragged_call, wide_call, width_for


def run(op, inputs, attrs, threads=2):
    return moespec.run(moespec.session(moespec.make_model(op, inputs, attrs), threads=threads), inputs)


def python(script, isa, stdin=b""):
    environment = os.environ | {"MOESPEC_ISA": isa}
    return subprocess.run([sys.executable, "-c", script], input=stdin, env=environment, capture_output=True)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_wide_layer_conforms_with_the_same_bits_on_any_threads(scheme):
    call = wide_call(scheme)
    first = run(*call, threads=1)
    assert_conforms(*call, first)
    for threads in (3, 16):
        assert run(*call, threads=threads)["out"].tobytes() == first["out"].tobytes()


@pytest.mark.filterwarnings("ignore:.*the variance test")  # Some calls hold few distinct values.
@pytest.mark.parametrize("call", [pytest.param(call, id=name) for name, call in corner_calls()])
def test_each_kernel_conforms_at_each_height_and_limit(call):
    assert_conforms(*call, run(*call))


@pytest.mark.parametrize("scheme", ["float32", "int8", "int4-block64"])
def test_tall_experts_are_cut_into_groups_waves_and_shares(scheme):
    call = experts_call(scheme, [1900, 2, 257, 0, 26, 256], 128, 128, slots=3, dtype="float32")
    first = run(*call, threads=1)
    assert_conforms(*call, first)
    assert run(*call, threads=24)["out"].tobytes() == first["out"].tobytes()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tokens_beyond_one_chunk_give_what_they_give_alone(dtype):
    op, inputs, attrs = experts_call(dtype, [40, 40], 4096, 2, slots=1, dtype=dtype)
    copies = 40  # 3,200 tokens of 4,096 values: more than a chunk's working memory holds.
    repeated = {name: np.tile(inputs[name], (copies, 1)) for name in ("x", "ids", "weights")}
    alone = run(op, inputs, attrs)["out"]
    assert run(op, inputs | repeated, attrs)["out"].tobytes() == alone.tobytes() * copies


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("transposed", [0, 1])
def test_a_wide_ragged_product_conforms_in_either_layout(dtype, transposed):
    random = np.random.default_rng(0)
    counts, depth, width = np.array([1, 0, 270, 13]), 1061, 563
    shapes = {
        "rows": (counts.sum() + 2, depth),
        "weights": (4, width, depth) if transposed else (4, depth, width),
        "bias": (4, width),
    }
    inputs = {name: random.standard_normal(shape).astype(dtype_of(dtype)) for name, shape in shapes.items()}
    call = "RaggedMatMul", inputs | {"counts": counts}, {"transB": transposed}
    outputs = run(*call)
    assert_conforms(*call, outputs)
    assert not outputs["out"][-2:].any()


@pytest.mark.parametrize("scheme", ["nvfp4", "int4-zeros-block32", "fp8-tiles"])
def test_scales_too_many_to_decode_at_once_give_the_bits_of_each_column_alone(scheme):
    op, inputs, attrs = ragged_call(scheme, [1, 7], 20480, 140)
    last = {
        name: inputs[name][:, 1 if name == "scales" and "tiles" in scheme else 128 :]
        for name in ("weights", "scales", "zeros")
        if name in inputs
    }
    assert (
        run(op, inputs, attrs, 1)["out"][:, 128:].tobytes() == run(op, inputs | last, attrs)["out"].tobytes()
    )


@pytest.mark.parametrize("scheme", ["fp8-tiles", "mxfp8"])
@pytest.mark.parametrize("rows", [1, 3, 9])
def test_a_nan_code_reaches_its_own_column_alone(scheme, rows):
    op, inputs, attrs = ragged_call(scheme, [rows], 160, 203)
    inputs["weights"][0, 5, 0], inputs["weights"][0, 151, 159] = 0x7F, 0xFF
    is_nan = np.isnan(run(op, inputs, attrs)["out"][:rows])
    assert (is_nan == np.isin(np.arange(203), [5, 151])).all()


def uniform_layer(tokens, x, weight, w1, w2):
    return {
        "x": np.full((tokens, 32), x, np.float32),
        "ids": np.zeros((tokens, 1), np.int32),
        "weights": np.full((tokens, 1), weight, np.float32),
        "w1": np.full((1, 32, 32), w1),
        "w2": np.full((1, 32, 32), w2),
    }


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("block", [0, 32])
@pytest.mark.parametrize("activation_bits", [0, 8])
@pytest.mark.parametrize(("x", "scale"), [(1e36, 1e-8), (1e-30, 1e34)])
def test_a_huge_value_with_a_tiny_scale_does_not_overflow(tokens, block, activation_bits, x, scale):
    inputs = uniform_layer(tokens, x, 1, np.uint8(255), np.uint8(129))
    inputs |= {"s1": np.full((1, 32, 1), scale, np.float32), "s2": np.full((1, 32, 1), 1e-3, np.float32)}
    attrs = {"bits": 8, "block_size": block, "activation_bits": activation_bits}
    out = run("QuantizedExperts", inputs, attrs | {"gating": "none", "activation": "relu"})["out"]
    np.testing.assert_allclose(out, 32 * 127 * x * scale * 32e-3, rtol=1e-5)


@pytest.mark.parametrize("tokens", [1, 20])
def test_the_padding_of_a_row_does_not_overflow_under_a_huge_scale(tokens):
    inputs = uniform_layer(tokens, 1e-30, 1, np.uint8(129), np.uint8(129))
    inputs |= {"x": inputs["x"][:, :31], "w1": inputs["w1"][..., :31], "w2": inputs["w2"][:, :31]}
    inputs |= {"s1": np.full((1, 32, 1), 1e37, np.float32), "s2": np.ones((1, 31, 1), np.float32)}
    out = run("QuantizedExperts", inputs, {"bits": 8, "gating": "none", "activation": "relu"})["out"]
    np.testing.assert_allclose(out, 31 * 1e7 * 32, rtol=1e-5)


@pytest.mark.parametrize("tokens", [1, 600])
def test_a_weight_on_the_input_is_applied_before_the_product(tokens):
    inputs = uniform_layer(tokens, 1e37, 1e-10, np.float32(4), np.float32(1))
    inputs["weights"] *= np.arange(1, tokens + 1, dtype=np.float32)[:, np.newaxis]
    out = run("Experts", inputs, {"gating": "none", "activation": "relu", "weight_on_input": 1})["out"]
    np.testing.assert_allclose(
        out[:, :1], inputs["weights"].astype(np.float64) * 1e37 * 32 * 4 * 32, rtol=1e-5
    )


def test_one_session_serves_several_threads_at_once():
    op, inputs, attrs = experts_call("int8", [3, 50, 9], 256, 128)
    session = moespec.session(moespec.make_model(op, inputs, attrs), threads=2)
    feeds = [inputs | {"x": inputs["x"] * np.float32(scale)} for scale in range(1, 9)]
    expected = [moespec.run(session, feed)["out"].tobytes() for feed in feeds]
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda feed: moespec.run(session, feed)["out"].tobytes(), feeds * 4))
            == expected * 4
        )


RUN_CALLS = """
import pickle, sys, moespec
from moespec.runtime import instruction_set
calls = pickle.load(sys.stdin.buffer)
outputs = [moespec.run(moespec.session(moespec.make_model(*call)), call[1]) for call in calls]
pickle.dump((instruction_set(), outputs), sys.stdout.buffer)
"""

X86_PATHS = ["portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16"]


@pytest.mark.parametrize("isa", X86_PATHS[:-1])
def test_each_plainer_path_can_be_forced_and_conforms(isa):
    best = instruction_set()
    if isa not in (X86_PATHS[: X86_PATHS.index(best)] if best in X86_PATHS else ["portable"]):
        pytest.skip(f"{isa} is not below this processor's own path, {best}")
    calls = [
        experts_call(scheme, [1, 4, 23], width_for(scheme, 160), width_for(scheme, 32)) for scheme in SCHEMES
    ]
    result = python(RUN_CALLS, isa, pickle.dumps(calls))
    assert result.returncode == 0, result.stderr.decode()
    used, outputs = pickle.loads(result.stdout)
    assert used == isa
    for call, output in zip(calls, outputs, strict=True):
        assert_conforms(*call, output)


def test_a_path_that_does_not_exist_here_is_refused_by_name():
    foreign = "avx2" if platform.machine() in ("arm64", "aarch64") else "neon_dot"
    result = python(RUN_CALLS, foreign, pickle.dumps([experts_call("float32", [1], 4, 4)]))
    assert result.returncode == 1
    assert f"MOESPEC_ISA={foreign}" in result.stderr.decode()
    assert "can run: portable" in result.stderr.decode()

"""The bodies compute what the specification says, and touch only the experts that have tokens."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import onnxruntime
import pytest

import moespec
from moespec.backends.onnx_functions import OnnxFunctionsBackend
from moespec.conformance import assert_conforms
from moespec.conformance.cases import suite
from moespec.runtime import run
from moespec.spec.onnx.bodies import BODIES
from moespec.spec.registry import operator
from moespec.spec.tensors import dtype_of
from support.bodies import quantized_call, random_call, run_stock
from support.in_process import check_backend

# The calls here are small or empty on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::moespec.conformance.judge.ConformanceWarning")

EVERY_DTYPE = [(op, dtype) for op in BODIES for dtype in operator(op).dtypes if dtype != "uint8"]


def with_open_sizes(model):
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return model


@pytest.mark.parametrize("op", BODIES)
def test_the_quick_tier_passes(op):
    results = list(
        check_backend(OnnxFunctionsBackend(), suite("quick", ops=[op], opset=moespec.OPSET_VERSION))
    )
    assert {result.status for result in results} - {"outside"} == {"passed"}, results


@pytest.mark.parametrize("rewrite", [moespec.attach_functions, moespec.lower], ids=lambda f: f.__name__)
@pytest.mark.parametrize(("op", "dtype"), EVERY_DTYPE)
def test_one_session_serves_every_number_of_tokens(op, dtype, rewrite):
    model = rewrite(with_open_sizes(moespec.make_model(op, *random_call(op, dtype))))
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    length = next(size for size in ("T", "S", "R") if size in operator(op).sizes)
    for tokens in (33, 0, 1):
        inputs, attrs = random_call(op, dtype, sizes={length: tokens})
        assert_conforms(op, inputs, attrs, run(session, inputs))


@pytest.mark.parametrize(("op", "dtype"), EVERY_DTYPE)
def test_constant_inputs_survive_the_optimiser(op, dtype):
    inputs, attrs = random_call(op, dtype)
    first, *constants = inputs
    model = moespec.attach_functions(moespec.make_model(op, inputs, attrs, constants))
    assert_conforms(op, inputs, attrs, run_stock(model, {first: inputs[first]}))


@pytest.mark.parametrize("op", ["Dispatch", "Combine"])
def test_tokens_without_slots(op):
    inputs, attrs = random_call(op, sizes={"k": 0})
    assert_conforms(op, inputs, attrs, OnnxFunctionsBackend().run(op, inputs, attrs))


@pytest.mark.parametrize("rewrite", [moespec.attach_functions, moespec.lower], ids=lambda f: f.__name__)
def test_onnx_reference_evaluator_runs_a_body(rewrite):
    inputs, attrs = random_call("Experts")
    evaluator = onnx.reference.ReferenceEvaluator(rewrite(moespec.make_model("Experts", inputs, attrs)))
    assert_conforms("Experts", inputs, attrs, {"out": evaluator.run(None, inputs)[0]})


def test_doubling_overflows_in_the_type_of_the_input():
    inputs = {
        "prob": np.array([np.inf, np.inf], np.float16),
        "topk_value": np.array([[0, 60000], [0, 30000]], np.float16),
        "topk_idx": np.array([[1, 2], [3, 4]]),
    }
    assert OnnxFunctionsBackend().run("RandomRouting", inputs, {})["out"].tolist() == [[1, 2], [3, -1]]


@pytest.mark.parametrize(
    ("scheme", "element", "top"), [("fp8_static", "float8_e4m3fn", 448), ("mxfp4", "float4_e2m1fn", 6)]
)
def test_every_level_and_tie_rounds_as_in_ml_dtypes(scheme, element, top):
    levels = np.arange(256 if top > 6 else 16, dtype=np.uint8).view(element).astype(np.float32)
    levels = np.unique(levels[~np.isnan(levels)])
    ties = (levels[1:] + levels[:-1]) / 2
    values = np.concatenate([levels, ties, np.nextafter(ties, -top), np.nextafter(ties, top)])
    inputs, attrs = quantized_call("QuantizedRaggedMatMul", "int8", scheme, R=len(values), E=1, N=1, B=32)
    # The second column makes each block's scale 1, and the matrix picks the first.
    inputs["rows"][:] = 0
    inputs["rows"][:, 0], inputs["rows"][:, 1] = values, top
    inputs["counts"][:], inputs["scales"][:], inputs["weights"][:] = (
        len(values),
        1,
        128 + (np.arange(32) == 0),
    )
    out = OnnxFunctionsBackend().run("QuantizedRaggedMatMul", inputs, attrs)["out"]
    np.testing.assert_array_equal(out[:, 0], values.astype(element).astype(np.float32))


@pytest.mark.parametrize(
    ("op", "dtype", "stored", "attrs"),
    [
        ("Experts", "float32", "float32", {}),
        ("Experts", "float32", "bfloat16", {}),
        ("Experts", "float32", "float16", {}),
        ("Experts", "float16", "float16", {}),
        ("QuantizedExperts", "float32", "uint8", {"bits": 8}),
        ("QuantizedExperts", "float16", "uint8", {"bits": 4, "block_size": 32}),
        ("QuantizedExperts", "float32", "mxfp4", {}),
        ("QuantizedExperts", "float32", "nvfp4", {}),
    ],
)
def test_work_and_memory_follow_the_experts_that_have_tokens(op, dtype, stored, attrs, tmp_path):
    sizes = {"T": 8, "k": 2, "L": 32, "H": 64, "N": 128}
    if stored.endswith("fp4"):
        inputs, attrs = quantized_call(op, stored, **sizes)
    else:
        inputs, attrs = random_call(op, dtype, sizes=sizes, attrs=attrs, omit=("b1", "b2"))
        inputs |= {name: inputs[name].astype(dtype_of(stored)) for name in ("w1", "w2")}
    inputs["ids"][:] = [5, 17]
    feeds = {name: inputs[name] for name in ("x", "ids", "weights")}
    model = moespec.attach_functions(moespec.make_model(op, inputs, attrs, set(inputs) - set(feeds)))
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert_conforms(op, inputs, attrs, run(session, feeds))

    events = json.loads(Path(session.end_profiling()).read_text())
    kernels = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
    products_an_expert = 4 if attrs.get("bits") == 4 else 2
    assert sum("Gemm" in kernel["op_name"] for kernel in kernels) == 2 * products_an_expert
    assert max(int(kernel["output_size"]) for kernel in kernels) <= sizes["N"] * sizes["H"] * 4
    # Nor was the whole tensor widened once, while the session was made.
    assert max(int(kernel["parameter_size"]) for kernel in kernels) <= inputs["w1"].nbytes


@pytest.mark.parametrize("rewrite", [moespec.attach_functions, moespec.lower], ids=lambda f: f.__name__)
@pytest.mark.parametrize(
    ("form", "zeros", "bits"), [("int8", 0, 8), ("int4", 0, 4), ("int4", 15, 4), ("int4", 16, 8)]
)
def test_one_constant_expert_becomes_a_matmulnbits(form, zeros, bits, rewrite, tmp_path):
    op, rng = "QuantizedRaggedMatMul", np.random.default_rng(0)
    inputs, attrs = quantized_call(op, form, R=40, E=1, N=48)
    attrs |= {"block_size": 32, "activation_bits": 8}
    blocks = (1, 48, inputs["rows"].shape[1] // 32)
    inputs |= {"scales": rng.random(blocks, np.float32), "bias": rng.random((1, 48), np.float32)}
    inputs |= {"zeros": rng.integers(0, zeros + 1, blocks, np.uint8)} if zeros else {}
    inputs["counts"][:], inputs["rows"][0, 3] = 39, np.nan
    feeds = {name: inputs[name] for name in ("rows", "counts")}
    model = rewrite(with_open_sizes(moespec.make_model(op, inputs, attrs, set(inputs) - set(feeds))))
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    [fused] = (
        node for node in onnx.load(tmp_path / "optimised.onnx").graph.node if node.op_type == "MatMulNBits"
    )
    assert onnx.helper.get_node_attr_value(fused, "bits") == bits
    outputs = run(session, feeds)
    assert_conforms(op, inputs, attrs, outputs)
    assert np.isnan(outputs["out"][0]).all()
    assert run(session, {"rows": inputs["rows"][:0], "counts": np.int64([0])})["out"].shape == (0, 48)
    with pytest.raises(Exception, match=r"QuantizedRaggedMatMul\.C47"):
        run(session, feeds | {"counts": np.int64([41])})


def test_one_constant_expert_of_16_bits_is_widened_at_load(tmp_path):
    op = "RaggedMatMul"
    inputs, attrs = random_call(op, "float32", sizes={"E": 1, "R": 5}, attrs={"transB": 1})
    inputs["weights"], inputs["counts"][:] = inputs["weights"].astype(dtype_of("bfloat16")), 4
    feeds = {name: inputs[name] for name in ("rows", "counts")}
    model = moespec.attach_functions(
        with_open_sizes(moespec.make_model(op, inputs, attrs, set(inputs) - set(feeds)))
    )
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    graph = onnx.load(tmp_path / "optimised.onnx").graph
    [product] = (node for node in graph.node if node.op_type in ("Gemm", "If", "Loop"))
    assert product.input[1] in {each.name for each in graph.initializer}
    assert_conforms(op, inputs, attrs, run(session, feeds))
    with pytest.raises(Exception, match=r"RaggedMatMul\.C13"):
        run(session, feeds | {"counts": np.int64([6])})


def test_several_experts_in_the_format_that_one_would_fuse_in():
    inputs, attrs = quantized_call("QuantizedRaggedMatMul", "int8", B=32)
    attrs |= {"block_size": 32, "activation_bits": 8}
    outputs = OnnxFunctionsBackend().run("QuantizedRaggedMatMul", inputs, attrs)
    assert_conforms("QuantizedRaggedMatMul", inputs, attrs, outputs)


def test_scores_that_add_up_to_zero_are_not_divided_by_it():
    inputs = {"logits": np.float32([[-np.inf, 1]]), "given_ids": np.int32([[0, -1]])}
    attrs = {"k": 2, "score": "sigmoid", "normalize": 1}
    assert OnnxFunctionsBackend().run("TopKRouter", inputs, attrs)["weights"].tolist() == [[0, 0]]

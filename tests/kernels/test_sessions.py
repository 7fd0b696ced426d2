"""moespec.session and moespec.run."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import moespec
from moespec.backends.cpu import CpuBackend
from moespec.conformance import assert_conforms
from moespec.runtime import instruction_set
from moespec.spec.counterexamples import example
from moespec.spec.onnx.model import make_node
from moespec.spec.tensors import BFLOAT16
from support.binding import experts_call, graph_model, run_kernel


def test_plain_onnxruntime_needs_only_the_library_path():
    inputs = experts_call()
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(moespec.library_path())
    session = onnxruntime.InferenceSession(moespec.make_model("Experts", inputs).SerializeToString(), options)
    assert_conforms("Experts", inputs, {}, {"out": session.run(None, inputs)[0]})


def test_a_model_may_be_a_path_or_bytes_and_options_may_be_reused(tmp_path, capfd):
    inputs = experts_call()
    model = moespec.make_model("Experts", inputs)
    onnx.save(model, tmp_path / "modèle.onnx")
    options = onnxruntime.SessionOptions()
    for source in (tmp_path / "modèle.onnx", str(tmp_path / "modèle.onnx"), model.SerializeToString()):
        session = moespec.session(source, options, threads=2)
        assert session.get_session_options().intra_op_num_threads == 2
        assert_conforms("Experts", inputs, {}, moespec.run(session, inputs))
    assert options.get_session_config_entry("moespec.threads") == "2"
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("length", [0, 100, -1])
def test_a_model_that_is_cut_short_is_refused(tmp_path, length):
    data = moespec.make_model("Experts", experts_call()).SerializeToString()[:length]
    (tmp_path / "model.onnx").write_bytes(data)
    for source in (data, tmp_path / "model.onnx"):
        with pytest.raises(moespec.MoespecError, match="cut short"):
            moespec.session(source)


def test_a_model_may_be_in_onnxruntimes_own_format(tmp_path):
    inputs = experts_call()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    moespec.session(moespec.make_model("Experts", inputs), options, providers="CPUExecutionProvider")
    assert_conforms("Experts", inputs, {}, moespec.run(moespec.session(tmp_path / "model.ort"), inputs))


@pytest.mark.parametrize("form", ["proto", "bytes", "file", "subgraph", "function"])
def test_a_misspelt_attribute_is_refused_wherever_it_is(form, tmp_path):
    logits = {"logits": np.ones((1, 2), np.float32)}
    model = moespec.make_model("TopKRouter", logits, {"k": 1, "normalise": 1})
    if form == "subgraph":
        model = graph_model([helper.make_node("If", ["c"], ["ids"], then_branch=model.graph)], {}, ["ids"])
    if form == "function":
        model.functions.add(name="Route", domain="local").node.append(model.graph.node.pop())
    onnx.save(model, tmp_path / "model.onnx")
    source = {"bytes": model.SerializeToString(), "file": tmp_path / "model.onnx"}.get(form, model)
    with pytest.raises(moespec.ConstraintError, match=r"TopKRouter\.C1: .*'normalise' is not an attribute"):
        moespec.session(source)


@pytest.mark.parametrize(
    ("name", "value"), [("activation_type", "gelu"), ("swiglu_limit", 7.0), ("bits", 4), ("top_k", [2])]
)
def test_plain_onnxruntime_refuses_another_operators_attribute(name, value):
    inputs = experts_call()
    model = moespec.make_model("Experts", inputs)
    model.graph.node[0].attribute.append(helper.make_attribute(name, value))
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(moespec.library_path())
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    with pytest.raises(moespec.ConstraintError, match=rf"Experts\.C1: .*'{name}' is not an attribute"):
        moespec.run(session, inputs)


@pytest.mark.parametrize(
    ("op", "changes"),
    [
        ("TopKRouter", {"attrs": {"score": "sqrt_softplus"}}),
        ("Experts", {"attrs": {"up_softcap": 2.0}}),
        ("Experts", {"present": ["expert_map"]}),
        ("QuantizedExperts", {"types": {"S": "float16"}}),
        ("QuantizedRaggedMatMul", {}),
    ],
)
def test_a_node_of_opset_2_is_refused_under_an_import_of_1(op, changes):
    model = moespec.make_model(op, *example(op, **changes))
    model.opset_import[1].version = 1
    with pytest.raises(moespec.MoespecError, match=rf"a {op} node needs ai\.moespec 2; the model imports 1"):
        moespec.session(model)


def test_float8_arrays_go_in_and_come_out():
    codes = np.arange(256, dtype=np.uint8).view("float8_e4m3fn")
    model = graph_model([helper.make_node("Identity", ["x"], ["y"])], {"x": (codes.dtype, [256])}, ["y"])
    out = moespec.run(moespec.session(model, threads=1), {"x": codes})["y"]
    assert (out.dtype, out.tobytes()) == (codes.dtype, codes.tobytes())


def test_a_later_opset_is_refused():
    model = moespec.make_model("Experts", experts_call())
    model.opset_import[1].version = 99
    with pytest.raises(moespec.MoespecError, match=r"imports ai\.moespec 99"):
        moespec.session(model)


def test_another_build_of_the_library_can_be_chosen(tmp_path, monkeypatch):
    monkeypatch.setenv("MOESPEC_LIBRARY", str(tmp_path / "other.so"))
    with pytest.raises(moespec.MoespecError, match=r"MOESPEC_LIBRARY is .*other\.so', which is not a file"):
        moespec.library_path()
    (tmp_path / "other.so").touch()
    assert moespec.library_path() == str(tmp_path / "other.so")


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(moespec.MoespecError, match=r"missing\.onnx is not a file"):
        moespec.session(tmp_path / "missing.onnx")
    with pytest.raises(moespec.MoespecError, match="threads must be at least 1"):
        moespec.session(moespec.make_model("Experts", experts_call()), threads=0)
    with pytest.raises(moespec.MoespecError, match="its bytes or a path, got NoneType"):
        moespec.session(None)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(moespec.library_path())
    with pytest.raises(moespec.MoespecError, match="had the library already"):
        moespec.session(moespec.make_model("Experts", experts_call()), options)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
@pytest.mark.parametrize("tokens", [0, 5])
def test_arrays_of_any_layout_go_in_and_come_out(dtype, tokens):
    inputs = experts_call(tokens=tokens, dtype=dtype)
    expected = run_kernel("Experts", inputs)["out"]
    session = moespec.session(moespec.make_model("Experts", inputs), threads=1)
    awkward = {
        "x": np.repeat(inputs["x"], 2, axis=1)[:, ::2],
        "ids": inputs["ids"].astype(">i4"),
        "weights": inputs["weights"][::-1].copy()[::-1],
        "w1": np.asfortranarray(inputs["w1"]),
        "w2": np.frombuffer(b"\0" + inputs["w2"].tobytes(), dtype, offset=1).reshape(inputs["w2"].shape),
    }
    out = moespec.run(session, awkward)["out"]
    # The result outlives later runs, and the session.
    moespec.run(session, experts_call(seed=1, tokens=tokens, dtype=dtype))
    del session
    gc.collect()
    assert (out.dtype, out.shape, out.tobytes()) == (dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_constant_weights_give_the_same_bits(dtype):
    inputs = experts_call(dtype=dtype)
    constant = run_kernel("Experts", inputs, constants=("w1", "w2"))["out"]
    assert constant.tobytes() == run_kernel("Experts", inputs)["out"].tobytes()


def test_one_session_serves_many_threads_at_once():
    nodes = [
        make_node("TopKRouter", ["logits"], ["ids", "weights"], {"k": 2}),
        make_node("Dispatch", ["x", "ids"], ["rows", "index", "counts"], {"num_experts": 4}),
        make_node("Combine", ["rows", "weights", "index"], ["mixed"]),
        make_node("Experts", ["mixed", "ids", "weights", "w1", "w2"], ["out"]),
    ]
    types = dict.fromkeys(("logits", "x", "w1", "w2"), ("float32", None))
    model = graph_model(nodes, types, ["out"])

    def feeds(seed):
        call = experts_call(seed, tokens=1 + 97 * seed, width=96)
        return {"logits": call["x"][:, :4], "x": call["x"], "w1": call["w1"], "w2": call["w2"]}

    calls = [feeds(seed) for seed in range(8)]
    alone = moespec.session(model, threads=1)
    expected = [moespec.run(alone, call)["out"] for call in calls]
    shared = moespec.session(model, threads=3)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda call: moespec.run(shared, call)["out"], calls * 10))
    for result, wanted in zip(results, expected * 10, strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_the_cpp_example_ships_the_model_that_it_shows():
    folder = Path(__file__).parents[2] / "examples" / "cpp"
    assert onnx.load(folder / "routing.onnx") == onnx.parser.parse_model(
        (folder / "routing.onnxtxt").read_text()
    )


def test_the_backend_names_its_microkernels():
    backend = CpuBackend()
    assert instruction_set() in backend.describe()["device"]
    inputs, attrs = example("Dispatch", "bfloat16")
    assert_conforms("Dispatch", inputs, attrs, backend.run("Dispatch", inputs, attrs))


def test_an_unknown_instruction_set_is_reported():
    program = "from moespec.backends.cpu import CpuBackend; CpuBackend()"
    environment = os.environ | {"MOESPEC_ISA": "abacus"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "Unavailable: MOESPEC_ISA is 'abacus'" in result.stderr


def test_pool_threads_flush_subnormals_when_the_caller_does():
    torch = pytest.importorskip("torch")
    inputs = {
        "rows": np.full((1, 1024), 1e-20, np.float32),
        "weights": np.full((20000, 1), 1e-20, np.float32),
        "index": np.zeros((20000, 1), np.int32),
    }
    session = moespec.session(moespec.make_model("Combine", inputs), threads=2)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        out = moespec.run(session, inputs)["out"]
    finally:
        torch.set_flush_denormal(False)
    assert not out.any()

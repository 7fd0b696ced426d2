import importlib
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, shape_inference
from onnx.backend.test.case import node as node_tests
from onnx.reference import ReferenceEvaluator

import moespec
from moespec.spec.constraints import world_size
from moespec.spec.counterexamples import example
from moespec.spec.onnx.model import make_node, node_attrs, tensor_info
from moespec.spec.registry import operators
from support.binding import OPSET_IMPORTS
from support.pages import assert_matches_example, worked_example

SINGLE_RANK = [op.name for op in operators() if world_size(op.name, op.example["attrs"]) == 1]


@pytest.fixture(autouse=True)
def registered():
    moespec.register()


def evaluate(model, feeds):
    evaluator = ReferenceEvaluator(model, new_ops=moespec.reference_ops())
    return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))


@pytest.mark.parametrize("op", operators(), ids=lambda op: op.name)
def test_checker_accepts_and_inference_finds_the_outputs(op):
    for dtype in op.dtypes:
        inputs, attrs = example(op.name, dtype)
        model = moespec.make_model(op.name, inputs, attrs, constants=list(inputs)[1:])
        assert [each.name for each in model.graph.input] == list(inputs)[:1]
        onnx.checker.check_model(model, full_check=True)

        declared = [tensor_info(each.type) for each in model.graph.output]
        for output in model.graph.output:
            output.ClearField("type")
        for want, output in zip(
            declared, shape_inference.infer_shapes(model, True, True).graph.output, strict=True
        ):
            got = tensor_info(output.type)
            assert (got.dtype, [d if isinstance(d, int) else None for d in got.shape]) == (
                want.dtype,
                list(want.shape),
            )


@pytest.mark.parametrize(
    ("changes", "constraint"),
    [
        ({"attrs": {"gating": "both"}}, "C3"),
        ({"types": {"F": "float64"}}, "C14"),
        ({"sizes": {"N": 13}}, "C28"),
    ],
)
def test_full_check_names_the_constraint(changes, constraint):
    model = moespec.make_model("Experts", *example("Experts", **changes))
    model.graph.output[0].type.tensor_type.shape.dim.extend([onnx.TensorShapeProto.Dimension()] * 2)
    with pytest.raises(shape_inference.InferenceError, match=f"Experts.{constraint}:"):
        onnx.checker.check_model(model, full_check=True)


def test_a_named_size_flows_through_a_layer():
    inputs, _ = example("Experts")
    nodes = [
        make_node("TopKRouter", ["logits"], ["ids", "weights"], {"k": 2}),
        make_node("Experts", ["x", "ids", "weights", "w1", "w2", "", "b2"], ["out"]),
    ]
    graph = helper.make_graph(
        nodes,
        "layer",
        [
            helper.make_tensor_value_info(name, 1, ["tokens", size])
            for name, size in (("x", 5), ("logits", 4))
        ],
        [onnx.ValueInfoProto(name="out")],
        [numpy_helper.from_array(inputs[name], name) for name in ("w1", "w2", "b2")],
    )
    model = shape_inference.infer_shapes(helper.make_model(graph, opset_imports=OPSET_IMPORTS), True, True)
    assert tensor_info(model.graph.value_info[0].type).shape == ("tokens", 2)
    assert tensor_info(model.graph.output[0].type).shape == ("tokens", 5)
    out = evaluate(model, {"x": inputs["x"], "logits": np.zeros((3, 4), np.float32)})["out"]
    np.testing.assert_allclose(out, np.full((3, 5), (6 * 25 / (1 + np.exp(-5)) + 1) / 2), rtol=1e-6)


@pytest.mark.parametrize("op", SINGLE_RANK)
def test_evaluator_gives_the_worked_example(op):
    [inputs], attrs, [expected] = worked_example(op)
    assert_matches_example(evaluate(moespec.make_model(op, inputs, attrs), inputs), expected)


def test_an_output_between_two_others_may_be_absent():
    op = "AlltoAllAllGatherBatchMatMul"
    model = moespec.make_model(op, *example(op, attrs={"act_type": 1, "output_y3_flag": 1}))
    assert list(model.graph.node[0].output) == ["y1", "", "y3"]
    onnx.checker.check_model(model, full_check=True)


def test_make_model_refuses_only_what_onnx_cannot_hold():
    inputs, _ = example("TopKRouter")
    assert node_attrs(moespec.make_model("TopKRouter", inputs, {"k": -1, "scale": 2}).graph.node[0]) == {
        "k": -1,
        "scale": 2.0,
    }
    with pytest.raises(moespec.ConstraintError, match=r"TopKRouter\.C2"):
        moespec.make_model("TopKRouter", inputs, {"k": 2**70})
    with pytest.raises(moespec.ConstraintError, match="'bais' is not an input"):
        moespec.make_model("TopKRouter", inputs, {"k": 1}, constants=["bais"])


def grouped_matmul_tests():
    if not onnx.defs.has("GroupedMatMul"):
        return []
    # Importing the module registers its cases. collect_testcases would build those of every operator.
    importlib.import_module("onnx.backend.test.case.node.groupedmatmul")
    cases = node_tests._NodeTestCases
    return [pytest.param(c, id=c.name) for c in cases if c.model.graph.node[0].op_type == "GroupedMatMul"]


@pytest.mark.parametrize("case", grouped_matmul_tests())
@pytest.mark.parametrize("engine", ["reference", "kernels"])
def test_dispatch_ragged_matmul_and_a_gather_are_grouped_matmul(case, engine):
    def run(op, inputs, attrs):
        if engine == "reference":
            return moespec.reference(op, inputs, attrs)
        return moespec.run(moespec.session(moespec.make_model(op, inputs, attrs)), inputs)

    [((x, weights, ids, *bias), (expected,))] = case.data_sets
    dtype = np.float32 if x.dtype == np.float64 else x.dtype  # Those cases' values are exact in float32.
    sent = run("Dispatch", {"x": x.astype(dtype), "ids": ids.astype(np.int32)}, {"num_experts": len(weights)})
    inputs = {"rows": sent["rows"], "weights": weights.astype(dtype), "counts": sent["counts"]}
    inputs |= {"bias": bias[0].astype(dtype)} if bias else {}
    transposed = bool(node_attrs(case.model.graph.node[0]).get("transB"))
    out = run("RaggedMatMul", inputs, {"transB": transposed})["out"][sent["index"]]
    np.testing.assert_allclose(out.astype(expected.dtype), expected, rtol=1e-6, strict=True)


def test_a_process_that_registered_the_schemas_ends_without_a_crash():
    program = "import moespec; moespec.register()"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.parametrize("dtype", ["U3", ">f4", "datetime64[s]"])
def test_a_dtype_that_onnx_lacks(dtype):
    with pytest.raises(moespec.ConstraintError, match="which ONNX lacks"):
        moespec.make_model("TopKRouter", {"logits": np.zeros((1, 2), dtype)}, {"k": 1})

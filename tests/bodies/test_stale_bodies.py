"""`moespec check` finds a body that no longer says what its node says, and nothing of ours runs it."""

import zipfile

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import moespec
from moespec.spec.onnx.check import check_model
from moespec.spec.onnx.functions import NoBodyError
from moespec.spec.onnx.graphs import nodes
from moespec.spec.onnx.model import make_node
from support.bodies import quantized_call, random_call, run_stock
from support.pages import ROOT

INPUTS, ATTRS = random_call("Experts")
RAGGED = "QuantizedRaggedMatMul"


def problems(model):
    return " ".join(
        str(error)
        for node in check_model(onnx.load_from_string(model.SerializeToString()))
        for error in node.errors
    )


def attached(**changes):
    given = {name: array for name, array in (INPUTS | changes).items() if array is not None}
    return moespec.attach_functions(moespec.make_model("Experts", given, ATTRS))


def with_attribute(model):
    node = next(node for node in model.graph.node if node.op_type.endswith("Experts"))
    node.attribute.append(helper.make_attribute("limit", 0.125))
    return model


def with_attribute_alone():
    return with_attribute(attached())


def with_another_input():
    model = attached(b2=None)
    model.graph.node[0].input.append("b2")
    model.graph.input.append(helper.make_tensor_value_info("b2", TensorProto.FLOAT, INPUTS["b2"].shape))
    return model


def without_an_input():
    model = attached()
    model.graph.node[0].input[5] = ""
    return model


def in_body(op_type, edit):
    def edited():
        model = attached()
        edit(next(node for node in nodes(*model.functions) if node.op_type == op_type))
        return model

    return edited


def without_overload():
    model = attached()
    model.graph.node[0].ClearField("overload")
    return model


def with_a_foreign_body():
    model = in_body("Sigmoid", lambda node: setattr(node, "op_type", "Tanh"))()
    model.graph.node[0].overload = model.functions[0].overload = ""
    return model


@pytest.mark.parametrize(
    ("edited", "message"),
    [
        (with_attribute_alone, "written for other"),
        (with_another_input, "written for other"),
        (without_an_input, "written for other"),
        (in_body("Sigmoid", lambda node: setattr(node, "op_type", "Tanh")), "has been edited"),
        (in_body("Gemm", lambda node: node.input.reverse()), "has been edited"),
        (
            in_body("Gemm", lambda node: node.attribute.append(helper.make_attribute("alpha", 2.0))),
            "has been edited",
        ),
        (
            in_body(
                "ConstantOfShape",
                lambda node: node.attribute[0].t.CopyFrom(numpy_helper.from_array(np.int64([1]))),
            ),
            "has been edited",
        ),
        (without_overload, "names none of the bodies"),
        (with_a_foreign_body, "not written by moespec"),
    ],
)
def test_an_edit_is_found_and_the_node_decides(edited, message):
    model = edited()
    assert message in problems(model)
    assert problems(moespec.attach_functions(model)) == ""

    node = model.graph.node[0]
    attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    expected = moespec.reference("Experts", {name: INPUTS[name] for name in node.input if name}, attrs)["out"]
    for got in (moespec.run(moespec.session(model), INPUTS), run_stock(moespec.lower(model), INPUTS)):
        np.testing.assert_allclose(got["out"], expected, atol=1e-5)


def stating(**attrs):
    model = moespec.make_model("Experts", INPUTS, ATTRS)
    model.graph.node[0].attribute.extend(helper.make_attribute(*each) for each in attrs.items())
    return moespec.attach_functions(model)


@pytest.mark.parametrize(
    ("name", "value", "edit"),
    [("limit", 3, 2.0), ("activation", "relu", "gelu"), ("weight_on_input", 1, 0), ("limit", 0.5, None)],
)
def test_stock_onnxruntime_does_not_run_the_old_body_of_an_edited_node(name, value, edit):
    model = stating(**{name: value})
    expected = moespec.reference("Experts", INPUTS, ATTRS | {name: value})["out"]
    for each in (model, onnx.inliner.inline_local_functions(model)):
        np.testing.assert_allclose(run_stock(each, INPUTS)["out"], expected, atol=1e-5)
    np.testing.assert_allclose(ReferenceEvaluator(model).run(None, INPUTS)[0], expected, atol=1e-5)

    del model.graph.node[0].attribute[-1]
    if edit is not None:
        model.graph.node[0].attribute.append(helper.make_attribute(name, edit))
    with pytest.raises(Exception, match="the node has changed"):
        run_stock(model, INPUTS)


def test_stock_onnxruntime_refuses_a_node_that_has_gained_an_input():
    with pytest.raises(Exception, match="the node has changed"):
        run_stock(with_another_input(), INPUTS)


def test_stock_onnxruntime_refuses_a_node_that_has_lost_an_input():
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run_stock(without_an_input(), INPUTS)


def test_the_test_for_edits_is_gone_once_the_model_is_loaded(tmp_path):
    def operators_run(model):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        run_stock(model, INPUTS, options)
        return sorted(node.op_type for node in nodes(onnx.load(tmp_path / "loaded.onnx").graph))

    model = stating(activation="relu", limit=2.0)
    # The node that gives a graph's output is never removed.
    model.graph.node[0].output[0] = "inner"
    model.graph.node.append(helper.make_node("Neg", ["inner"], ["out"]))
    untested = onnx.ModelProto.FromString(model.SerializeToString())
    untested.opset_import[0].version = 18
    untested = moespec.attach_functions(untested)
    assert len(model.functions[0].node) > len(untested.functions[0].node)
    assert operators_run(model) == operators_run(untested)


def test_changes_that_keep_the_meaning_are_no_problem():
    model = attached()
    model.opset_import[1].version = 2
    model.graph.node[0].attribute.append(helper.make_attribute("limit", 0.0))
    for number, node in enumerate(nodes(*model.functions)):
        node.name = node.doc_string = f"node {number}"
        for tensor in (each.t for each in node.attribute if each.HasField("t")):
            values = numpy_helper.to_array(tensor)
            tensor.CopyFrom(
                helper.make_tensor("renamed", tensor.data_type, values.shape, values.flatten().tolist())
            )
    assert problems(onnx.shape_inference.infer_shapes(model)) == ""


def test_a_node_that_comes_to_span_ranks_loses_its_body():
    inputs, attrs = random_call("DispatchFFNCombine", omit=["x_active_mask"])
    model = moespec.attach_functions(moespec.make_model("DispatchFFNCombine", inputs, attrs))
    node = model.graph.node[0]
    node.CopyFrom(make_node(node.op_type, node.input, node.output, attrs | {"world_size": 2, "group": "ep"}))
    node.overload = model.functions[0].overload
    assert "written for other" in problems(model)
    assert moespec.attach_functions(model).graph.node[0].overload == ""


def test_rows_that_become_codes():
    inputs, attrs = quantized_call(RAGGED, "fp8_row", "fp8_static")
    model = moespec.attach_functions(moespec.make_model(RAGGED, inputs, attrs))
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.UINT8
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.BFLOAT16
    assert "written for other" in problems(model)

    inputs["rows"] = np.full(inputs["rows"].shape, 0x38, np.uint8)
    got, expected = run_stock(moespec.lower(model), inputs), moespec.reference(RAGGED, inputs, attrs)
    np.testing.assert_allclose(got["out"].astype(np.float32), expected["out"].astype(np.float32), rtol=2**-7)


def test_the_type_of_rows_is_inferred_or_asked_for():
    inputs, attrs = quantized_call(RAGGED, "fp8_row", "fp8_static")
    model = moespec.make_model(RAGGED, inputs, attrs, constants=["weights"])
    model.graph.node[0].input[0] = "positive"
    model.graph.node.insert(0, helper.make_node("Abs", ["rows"], ["positive"]))
    assert problems(moespec.attach_functions(model)) == ""
    model.graph.node[0].domain = "mine"
    with pytest.raises(NoBodyError, match="depends on the type of 'positive'"):
        moespec.attach_functions(model)


def test_the_bodies_of_release_0_1_0():
    with zipfile.ZipFile(ROOT / "tests/frozen/exports/0.1.0.zip") as archive:
        models = [
            onnx.load_from_string(archive.read(name)) for name in archive.namelist() if name.endswith(".onnx")
        ]
    assert models
    for model in models:
        assert model.functions
        assert problems(model) == ""
        assert "written for other" in problems(with_attribute(model))

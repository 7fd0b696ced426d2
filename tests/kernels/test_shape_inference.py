"""The types that the library gives onnxruntime, and graphs in which little is known."""

import numpy as np
import pytest
from onnx import helper

import moespec
from moespec.spec.constraints import world_size
from moespec.spec.counterexamples import example
from moespec.spec.onnx.model import make_node
from moespec.spec.registry import operator, operators
from support.binding import experts_call, graph_model

# The schemas' examples are too small for the judge's statistics.
pytestmark = pytest.mark.filterwarnings("ignore::moespec.conformance.judge.ConformanceWarning")

ONNX_NAMES = {"float32": "float", "float64": "double"}


def session_of(op, types, attrs):
    outputs = moespec.infer(op, types, attrs)
    schema = operator(op)
    node = make_node(
        op,
        [name if name in types else "" for name in schema.inputs],
        [name if name in outputs else "" for name in schema.outputs],
        attrs,
    )
    return moespec.session(graph_model([node], types, outputs), threads=1), outputs


@pytest.mark.parametrize("op", [op.name for op in operators()])
@pytest.mark.parametrize("known", ["all", "named-first-axis", "no-sizes", "no-ranks"])
def test_inference_agrees_with_the_specification(op, known):
    inputs, attrs = example(op, "float16")
    first = next(iter(inputs))

    def declared(name, shape):
        return {
            "all": shape,
            "named-first-axis": ("n", *shape[1:]) if name == first else (None, *shape[1:]),
            "no-sizes": (None,) * len(shape),
            "no-ranks": None,
        }[known]

    types = {name: (array.dtype.name, declared(name, array.shape)) for name, array in inputs.items()}
    session, expected = session_of(op, types, attrs)
    for output in session.get_outputs():
        dtype, shape = expected[output.name]
        assert output.type == f"tensor({ONNX_NAMES.get(dtype, dtype)})"
        assert tuple(None if str(dim).startswith("unknown_") else dim for dim in output.shape) == shape
    if world_size(op, attrs) == 1:
        moespec.conformance.assert_conforms(op, inputs, attrs, moespec.run(session, inputs))


def test_a_string_attribute_decides_a_size():
    inputs = experts_call()
    inputs["w1"] = inputs["w1"][:, :16]
    types = {name: (array.dtype.name, array.shape) for name, array in inputs.items()}
    session, _ = session_of("Experts", types, {"gating": "none"})
    assert session.get_outputs()[0].shape == [9, 24]


def test_an_optional_input_may_be_left_out_before_another():
    inputs = experts_call() | {"b2": np.ones((4, 24), np.float32)}
    types = {name: (array.dtype.name, array.shape) for name, array in inputs.items()}
    session, _ = session_of("Experts", types, {})
    moespec.conformance.assert_conforms("Experts", inputs, {}, moespec.run(session, inputs))


def test_a_node_without_a_required_output_does_not_load():
    node = make_node("TopKRouter", ["logits"], ["ids"], {"k": 1})
    with pytest.raises(Exception, match="output size 1"):
        moespec.session(graph_model([node], {"logits": ("float32", (2, 3))}, ["ids"]))


def test_optional_outputs_have_the_type_of_x_and_not_of_the_bias():
    inputs, attrs = example("AlltoAllAllGatherBatchMatMul", "bfloat16")
    types = {name: (array.dtype.name, array.shape) for name, array in inputs.items()}
    attrs |= {"act_type": 1, "output_y3_flag": 1}
    session, expected = session_of("AlltoAllAllGatherBatchMatMul", types, attrs)
    found = {output.name: (output.type, tuple(output.shape)) for output in session.get_outputs()}
    assert found == {name: ("tensor(bfloat16)", expected[name][1]) for name in ("y1", "y3")}


def test_two_unknown_sizes_are_not_taken_for_one(capfd):
    """onnxruntime would give the second Dispatch the first one's buffer, and fold the Shape node."""
    attrs = {"num_experts": 2}
    nodes = [
        make_node("Dispatch", ["x", "ids"], ["first", "index", "counts"], attrs),
        helper.make_node("Concat", ["ids", "ids"], ["more_ids"], axis=0),
        helper.make_node("Neg", ["first"], ["negated"]),
        make_node("Dispatch", ["negated", "more_ids"], ["second", "more_index", "more_counts"], attrs),
        helper.make_node("Shape", ["second"], ["shape"]),
    ]
    model = graph_model(nodes, {"x": ("float32", ("t", 3)), "ids": ("int32", ("t", 2))}, ["shape"])
    session = moespec.session(model, threads=1)
    for tokens in (5, 0, 2):
        feeds = {"x": np.ones((tokens, 3), np.float32), "ids": np.ones((tokens, 2), np.int32)}
        assert session.run(None, feeds)[0].tolist() == [4 * tokens, 3]
    assert capfd.readouterr().err == ""

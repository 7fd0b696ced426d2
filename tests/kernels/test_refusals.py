"""The library refuses what the specification refuses, under the same constraint's id."""

import numpy as np
import psutil
import pytest
from onnx import TensorProto, helper

import moespec
from moespec.spec.constraints import violations, world_size
from moespec.spec.counterexamples import counterexamples, example
from moespec.spec.onnx.model import make_node
from moespec.spec.registry import operator, operators
from support.binding import experts_call, graph_model, run_kernel
from support.random_calls import damage

# The schemas' examples are too small for the judge's statistics.
pytestmark = pytest.mark.filterwarnings("ignore::moespec.conformance.judge.ConformanceWarning")

OPERATORS = [op.name for op in operators()]


def refusal(op, inputs, attrs):
    with pytest.raises(moespec.ConstraintError) as caught:
        run_kernel(op, inputs, attrs)
    return caught.value


@pytest.mark.parametrize("op", OPERATORS)
def test_each_counterexample_is_refused_with_its_id_and_rule(op):
    rules = {each.id: each.text for each in operator(op).constraints if each.check != "ranks"}
    seen = set()
    for case in counterexamples(op):
        if case.constraint in rules:
            error = refusal(op, case.inputs, case.attrs)
            assert error.constraint == case.constraint, case.label
            assert error.detail.startswith(rules[case.constraint] + "; ")
            seen.add(case.constraint)
    assert seen == set(rules)


@pytest.mark.parametrize("op", OPERATORS)
def test_damaged_calls_get_the_verdict_of_the_specification(op):
    random = np.random.default_rng(operator(op).number)
    for _ in range(100):
        inputs, attrs = example(op, random.choice(operator(op).dtypes))
        for _ in range(random.integers(1, 4)):
            damage(random, operator(op).attributes, inputs, attrs)
        call = {name: (array.dtype.name, array.shape) for name, array in inputs.items()}, attrs
        if broken := violations(op, inputs, attrs):
            assert refusal(op, inputs, attrs).constraint == broken[0].constraint, call
        elif world_size(op, attrs) == 1 and attrs.get("capacity", 0) < 2**20:
            moespec.conformance.assert_conforms(op, inputs, attrs, run_kernel(op, inputs, attrs))


def test_the_message_shows_the_offending_element():
    inputs = experts_call()
    inputs["ids"][7, 1] = 4
    assert refusal("Experts", inputs, {}).detail.endswith("got ids[7, 1] = 4, E = 4")


def test_counts_whose_sum_wraps_round_are_refused():
    inputs = {
        "rows": np.ones((2, 3), np.float32),
        "weights": np.ones((4, 3, 2), np.float32),
        "counts": np.full(4, 2**62, np.int64),
    }
    assert "sum(counts) = 1.84467441e+19" in refusal("RaggedMatMul", inputs, {}).detail


def test_a_capacity_of_terabytes_is_refused():
    inputs, attrs = example("GateDispatchPartial")
    for capacity in (2**40, 2**63 - 1):
        error = refusal("GateDispatchPartial", inputs, attrs | {"use_pad": 1, "capacity": capacity})
        assert f"capacity = {capacity}" in error.detail


@pytest.mark.skipif(psutil.virtual_memory().total >= 2**36, reason="this machine could hold the output")
def test_a_valid_output_that_memory_cannot_hold_is_refused():
    inputs = {
        "rows": np.zeros((0, 2**17), np.float32),
        "weights": np.zeros((2**17, 1), np.float32),
        "index": np.zeros((2**17, 1), np.int32),
    }
    with pytest.raises(moespec.MoespecError, match=r"Combine: the outputs .* would take 64 GiB"):
        run_kernel("Combine", inputs)


@pytest.mark.parametrize(
    "value",
    [[1, 2], [1.0], ["a"], 1.0, "1", b"\xff\x00", helper.make_tensor("t", TensorProto.INT64, [], [1])],
)
def test_an_attribute_of_another_type_does_not_fall_back_to_its_default(value):
    node = make_node("TopKRouter", ["logits"], ["ids", "weights"], {"k": 1})
    node.attribute.append(helper.make_attribute("normalize", value))
    session = moespec.session(graph_model([node], {"logits": ("float32", None)}, ["ids"]), threads=1)
    with pytest.raises(moespec.ConstraintError, match="normalize is 0 or 1"):
        moespec.run(session, {"logits": np.ones((1, 2), np.float32)})


def test_an_output_declared_with_a_narrower_type_is_never_written():
    inputs = experts_call()
    model = moespec.make_model("Experts", inputs)
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT16
    with pytest.raises(Exception, match="float16"):
        moespec.run(moespec.session(model, threads=1), inputs)


def test_a_session_works_after_a_refusal():
    inputs = experts_call()
    model = moespec.make_model("Experts", inputs)
    model.graph.node[0].name = "layer 3"
    session = moespec.session(model, threads=1)
    with pytest.raises(moespec.ConstraintError, match="in the node 'layer 3'"):
        moespec.run(session, inputs | {"ids": inputs["ids"] + 9})
    moespec.conformance.assert_conforms("Experts", inputs, {}, moespec.run(session, inputs))


def test_a_float_that_equals_a_later_integer_attributes_default_is_refused():
    inputs, attrs = example("RaggedMatMul", "float32")
    with pytest.raises(moespec.ConstraintError, match="padded is 0 or 1"):
        run_kernel("RaggedMatMul", inputs, attrs | {"padded": 0.0})

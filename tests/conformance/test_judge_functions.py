"""The judge's own mathematics, and the figures that spec/rounding.md states."""

import math

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from moespec.conformance.judge import functions
from moespec.conformance.judge.arithmetic import Arithmetic
from moespec.conformance.judge.estimate import Estimate
from moespec.conformance.judge.float_types import FLOAT32, float_type
from moespec.conformance.judge.statistics import FALSE_ALARM_RATE, mean_square_limit
from moespec.spec.reference.functions import activate
from moespec.spec.tensors import round_to

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")

GRID = np.linspace(-30, 30, 60001).astype(np.float32)


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "relu", "relu2"])
def test_activations_are_the_references_and_turn_where_they_say(name):
    z, activation = GRID.astype(np.float64), functions.activation(name)
    values = activation.function(z)
    np.testing.assert_allclose(values, activate(name, z), rtol=1e-13, atol=1e-14)
    if activation.turning_point is not None:
        assert activation.function(np.array(activation.turning_point)) <= values.min()


def in_onnxruntime(op, **attributes):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, GRID.shape) for name in "xy")
    graph = helper.make_graph([helper.make_node(op, ["x"], ["y"], **attributes)], op, [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": GRID})[0]


def test_onnxruntime_meets_the_allowances():
    z = GRID.astype(np.float64)
    scores, bound = functions.coarse_sigmoid_scores(z, FLOAT32)
    assert (np.abs(in_onnxruntime("Sigmoid") - scores) <= bound).all()
    for name, form in (("gelu", "none"), ("gelu_tanh", "tanh")):
        golden = Arithmetic(FLOAT32).activate(Estimate(z), functions.activation(name))
        assert (np.abs(in_onnxruntime("Gelu", approximate=form) - golden.value) <= golden.bound).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_rounded_interval_holds_every_rounding_and_is_tight(dtype):
    rng = np.random.default_rng(0)
    value = rng.normal(size=20000) * 2.0 ** rng.integers(-20, 10, 20000)
    bound = np.abs(value) * 2.0 ** rng.integers(-24, 2, 20000)
    rounded = Arithmetic(float_type(dtype)).round(Estimate(value, bound), "")
    ends = [value + share * bound for share in (-1, -0.3, 0.5, 1)]
    errors = np.abs(np.array([*ends, *(round_to(end, dtype).astype(np.float64) for end in ends)]) - value)
    assert (errors <= rounded.bound * (1 + 1e-8)).all()
    normal = np.abs(value) - bound > float_type(dtype).tiny
    np.testing.assert_allclose(errors.max(axis=0)[normal], rounded.bound[normal], rtol=1e-7)


def test_the_variance_limits_are_the_stated_ones():
    limits = mean_square_limit(np.array([3, 8, 64, 1000, 100000]))
    np.testing.assert_allclose(limits, [16.1, 7.64, 2.49, 1.30, 1.03], rtol=4e-3)


@pytest.mark.parametrize("degrees", [2, 8, 64])
def test_a_chi_squared_variable_exceeds_its_limit_less_often_than_stated(degrees):
    half = float(mean_square_limit(degrees)) * degrees / 2
    tail = math.exp(-half) * sum(half**n / math.factorial(n) for n in range(degrees // 2))
    assert FALSE_ALARM_RATE / 100 < tail < FALSE_ALARM_RATE

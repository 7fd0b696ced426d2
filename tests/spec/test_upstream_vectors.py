"""Values and verdicts from Paddle's and Ascend's own tests, which are not ours to ship."""

import json

import numpy as np
import pytest

import moespec
from moespec.spec.registry import operator
from moespec.spec.tensors import dtype_of
from support.pages import VECTORS

pytestmark = pytest.mark.skipif(not VECTORS.is_dir(), reason="MOESPEC_UPSTREAM_VECTORS names no folder")

PADDLE_NAMES = {
    "moe": "ExpertChoiceMoE",
    "random_routing": "RandomRouting",
    "moe_gate_dispatch_partial_nosoftmaxtopk": "GateDispatchPartial",
}
GROUPS = {"group_ep": "ep", "group_tp": "tp"}


def read_tensor(entry):
    values = [float(value) if isinstance(value, str) else value for value in entry["data"]]
    return np.array(values).astype(dtype_of(entry["dtype"])).reshape(entry["shape"])


def ascend_cases(layer):
    files = [json.loads(path.read_text()) for path in sorted(VECTORS.glob(f"ascend/*.{layer}.json"))]
    return [pytest.param(f["op"], case, id=f"{f['op']}-{case['name']}") for f in files for case in f["cases"]]


def inferred(op, types, attrs):
    try:
        return moespec.infer(op, types, attrs)
    except moespec.ConstraintError:
        return None


@pytest.mark.parametrize(
    "path", [pytest.param(path, id=path.stem) for path in sorted(VECTORS.glob("paddle/*.json"))]
)
def test_paddle(path):
    vector = json.loads(path.read_text())
    inputs = {name.lower(): read_tensor(entry) for name, entry in vector["inputs"].items()}
    got = moespec.reference(PADDLE_NAMES[vector["op"]], inputs, vector["attrs"])

    def matches(ours, theirs):
        tolerance = 2e-5 if vector["op"] == "moe" else 0  # as the vectors state
        same_type = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        return same_type and np.allclose(ours.astype(float), theirs.astype(float), rtol=0, atol=tolerance)

    same = all(matches(got[name.lower()], read_tensor(entry)) for name, entry in vector["outputs"].items())
    assert same == ("variant" not in vector)


@pytest.mark.parametrize(("op", "case"), ascend_cases("infershape"))
def test_ascend_shape_verdict(op, case):
    types = {
        name: (entry["dtype"], [None if dim == -1 else dim for dim in entry["shape"]])
        for name, entry in case["inputs"].items()
        if entry
    }
    outputs = inferred(op, types, case["attrs"])
    # Upstream refuses this one only because a size is unknown, which the specification allows.
    if (op, case["name"]) == ("AlltoAllAllGatherBatchMatMul", "infer_shape_14"):
        assert outputs == {"y1": ("float16", (4, 16, 512))}
    elif case["valid"]:
        assert list(next(iter(outputs.values()))[1]) == case["listed_output_shapes"][0]
    else:
        assert outputs is None


@pytest.mark.parametrize(("op", "case"), ascend_cases("inferdtype"))
def test_ascend_dtype_verdict(op, case):
    types = {name: (dtype, None) for name, dtype in case["dtypes"].items() if dtype}
    outputs = inferred(op, types, GROUPS | {"ep_world_size": 2, "tp_world_size": 2})
    assert (outputs is not None) == case["valid"]


@pytest.mark.parametrize(("op", "case"), ascend_cases("device"))
def test_ascend_device_shapes(op, case):
    schema = operator(op)

    def stacked(shape):
        # Upstream's weights are lists: of one stacked tensor, or of one tensor an expert.
        return (
            shape if isinstance(shape[0], int) else shape[0] if len(shape) == 1 else [len(shape), *shape[0]]
        )

    shapes = {name: stacked(shape) for name, shape in case["shapes"].items() if shape}
    attrs = case["attrs"] | ({"group": "ep"} if "group" in schema.attributes else GROUPS)
    attrs |= {"output_y2_flag": 1} if "y2" in shapes else {}
    for dtype in case["dtypes"]:
        types = {
            name: (dtype if dtype in tensor.dtypes else tensor.dtypes[0], shapes[name])
            for name, tensor in schema.inputs.items()
            if name in shapes
        }
        for name, (_, shape) in moespec.infer(op, types, attrs).items():
            assert list(shape) == shapes[name][-len(shape) :]

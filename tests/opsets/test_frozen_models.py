"""A stored model keeps its meaning: the outputs that its release gave conform today, and so do today's."""

import zipfile

import onnx
import onnxruntime
import pytest

import moespec
from moespec.conformance import assert_conforms, tensorfile
from moespec.spec.onnx.check import check_model
from moespec.spec.onnx.model import attribute_value
from moespec.spec.registry import operators
from support.frozen import FROZEN

MODELS = [folder for path in sorted(FROZEN.glob("models/*.zip")) for folder in zipfile.Path(path).iterdir()]


def test_every_operator_of_opset_2_has_a_sample():
    ops = {folder.name.partition("-")[0] for folder in MODELS}
    assert ops >= {op.name for op in operators(2) if op.since_version == 2}


@pytest.mark.filterwarnings("ignore::moespec.conformance.ConformanceWarning")
@pytest.mark.parametrize("folder", MODELS, ids=lambda folder: folder.name)
def test_it_means_what_it_meant(folder):
    model = onnx.load_from_string((folder / "model.onnx").read_bytes())
    [inputs], [stored] = (
        tensorfile.decode((folder / f"{part}.safetensors").read_bytes()) for part in ("inputs", "outputs")
    )
    [node] = model.graph.node
    attrs = {each.name: attribute_value(each) for each in node.attribute}
    assert [checked.errors for checked in check_model(model)] == [()]
    assert_conforms(node.op_type, inputs, attrs, stored)
    assert_conforms(node.op_type, inputs, attrs, moespec.run(moespec.session(model), inputs))
    if model.functions:
        stock = onnxruntime.InferenceSession(model.SerializeToString())
        assert_conforms(node.op_type, inputs, attrs, moespec.run(stock, inputs))

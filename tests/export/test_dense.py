"""The layers outside the experts, and the nodes between the products."""

from collections import Counter
from unittest import mock

import onnx
import onnxruntime
import pytest

import moespec
from moespec.runtime.library import instruction_set

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from support.tiny_models import compare, tiny_model  # noqa: E402

INEXACT = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def model():
    """In float32, with values that bfloat16 holds, but for one. It has biases, shared experts and factors."""
    factors = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "rms_norm_eps": 0.05}
    model = tiny_model(
        "granitemoeshared", num_hidden_layers=3, vocab_size=300, attention_bias=True, **factors
    )
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    model.get_parameter(INEXACT).data[-1, -1] += 1e-5
    model.model.layers[0].self_attn.k_proj.bias = None
    model.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, 300))
    return model


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    """The head is large enough to go in three pieces."""
    with mock.patch.multiple("moespec.exporter.dense", _MOST_WEIGHTS=10_000, _PIECE_ROWS=128):
        return moespec.export(model, tmp_path_factory.mktemp("dense"), dtype="bfloat16").folder / "model.onnx"


def test_it_matches_torch_with_and_without_the_kernels(model, path):
    assert max(compare(model, onnxruntime.InferenceSession(path)).values()) < 1e-5
    # There the experts round their activations.
    tolerance = 0.03 if instruction_set() == "avx512_bf16" else 1e-5
    assert max(compare(model, moespec.session(path)).values()) < tolerance


def test_a_matrix_has_16_bits_if_they_hold_it(path):
    stored = onnx.load(path, load_external_data=False).graph.initializer
    wide = {each.name for each in stored if each.external_data and each.data_type == onnx.TensorProto.FLOAT}
    assert {name for name in wide if "router" not in name} == {INEXACT}


def test_products_of_one_input_are_joined_and_counted_once(path):
    nodes = onnx.load(path, load_external_data=False).graph.node
    products = [node for node in nodes if node.op_type == "RaggedMatMul"]
    assert len(products) == 3 * 4 + 3
    # The head has fewer rows than the layers.
    assert len({node.input[2] for node in products}) == 2


def test_no_layer_reshapes_or_scales_its_stream(path):
    nodes = list(onnx.load(path, load_external_data=False).graph.node)
    first, second, _ = (place for place, node in enumerate(nodes) if node.op_type == "TopKRouter")
    between = nodes[first:second]
    constants = {each.name: each for each in onnx.load(path, load_external_data=False).graph.initializer}
    scalars = {name for name, each in constants.items() if not each.dims}
    assert not [node for node in between if node.op_type == "Mul" and scalars.intersection(node.input)]
    # Attention alone wants a batch: for queries and values, for the keys that are stored apart, and back.
    assert Counter(node.op_type for node in between)["Reshape"] == 3

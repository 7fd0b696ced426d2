"""Gate probing, quantisation and the data file."""

import io

import numpy as np
import onnx
import pytest

import moespec
from moespec.generation import TextModel

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from torch.nn.functional import gelu, silu  # noqa: E402

from moespec.exporter.experts import describe  # noqa: E402
from moespec.exporter.weights import DataFile  # noqa: E402
from support.tiny_models import tiny_model  # noqa: E402


class SomeExperts:
    has_gate = is_concatenated = True
    has_bias = is_transposed = False
    gate_up_proj, down_proj = torch.zeros(2, 12, 4), torch.zeros(2, 4, 6)

    def __init__(self, gate):
        self._apply_gate = lambda z: gate(*z.chunk(2, dim=-1))


@pytest.mark.parametrize(
    ("gate", "attrs"),
    [
        (lambda g, u: gelu(g) * u, {"activation": "gelu"}),
        (lambda g, u: gelu(g, approximate="tanh") * u, {"activation": "gelu_tanh"}),
        (lambda g, u: g.relu() * u, {"activation": "relu"}),
        (lambda g, u: silu(g) * 50 * torch.tanh(u / 50), {"activation": "silu", "up_softcap": 50}),
        (lambda g, u: silu(g.float()) * u.float(), {"activation": "silu"}),
        (
            lambda g, u: g * torch.sigmoid(1.702 * g) * (u + 1),
            {"activation": "silu", "alpha": 1.702, "up_offset": 1},
        ),
        (lambda g, u: silu(g.clamp(max=10)) * u.clamp(-10, 10), {"activation": "silu", "limit": 10}),
        (
            lambda g, u: silu(g).clamp(max=7.5) * u.clamp(-7.5, 7.5),
            {"activation": "silu", "limit": 7.5, "limit_after_activation": 1},
        ),
    ],
)
def test_a_gate_is_identified(gate, attrs):
    assert describe(SomeExperts(gate)).attrs == {"gating": "concat", **attrs}


@pytest.mark.parametrize(
    "gate",
    [
        lambda g, u: g.tanh() * u,
        lambda g, u: g * silu(u),
        lambda g, u: silu(g.clamp(max=100)) * u,
        lambda g, u: silu(g) * u.clamp(max=7),
    ],
)
def test_a_gate_outside_the_opset_is_refused_by_name(gate):
    with pytest.raises(moespec.MoespecError, match="gate function of SomeExperts"):
        describe(SomeExperts(gate))


def test_values_that_cannot_be_stored_are_refused(tmp_path):
    data = DataFile(io.BytesIO())
    with pytest.raises(moespec.MoespecError, match="beyond the range"):
        data.add("w", torch.full((2, 32), 1e6), torch.float16)
    model = tiny_model("mixtral", num_hidden_layers=1)
    model.lm_head.weight.data[3, 5] = torch.inf
    with pytest.raises(moespec.MoespecError, match="not finite"):
        moespec.export(model, tmp_path, quantize="int8")


def test_large_tensors_are_aligned_for_mapping():
    data = DataFile(io.BytesIO())
    offsets = [
        data.add("w", torch.ones(shape)).offset for shape in ((3, 3), (3, 3), (129, 129), (2, 129, 129))
    ]
    assert offsets == [0, 64, 65536, 3 * 65536]


@pytest.mark.parametrize(("quantize", "error", "shrinkage"), [("int8", 0.05, 3.3), ("int4", 0.4, 5.0)])
def test_a_quantised_export_is_small_and_close(checkpoint, exported, quantize, error, shrinkage, tmp_path):
    moespec.export(checkpoint, tmp_path, quantize=quantize)
    graph = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph
    # Queries, keys and values; attention's output; the head.
    assert [node.op_type for node in graph.node].count("QuantizedRaggedMatMul") == 3

    def stored_bytes(folder):
        """Tensors that share a range of the file, as a tied embedding and head do, count once."""
        tensors = onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer
        ranges = [onnx.external_data_helper.ExternalDataInfo(t) for t in tensors if t.external_data]
        return sum({entry.offset: entry.length for entry in ranges}.values())

    assert stored_bytes(exported) > shrinkage * stored_bytes(tmp_path)
    ids = [list(range(1, 200, 5))]
    exact = TextModel(exported).decoder().step(ids, keep=0)
    for kernels in (True, False):
        logits = TextModel(tmp_path, kernels=kernels).decoder().step(ids, keep=0)
        assert np.median(np.linalg.norm(logits - exact, axis=-1) / np.linalg.norm(exact, axis=-1)) < error

    cache = {f"past_key_values.0.{kind}": np.zeros((1, 2, 0, 16), np.float32) for kind in ("key", "value")}
    feeds = {"input_ids": [[257]], "attention_mask": [[1]], "position_ids": [[0]]}
    with pytest.raises(Exception, match="bad input: a token id"):
        TextModel(tmp_path, cache="float32").session.run(
            None, cache | {name: np.int64(each) for name, each in feeds.items()}
        )


def test_a_matrix_may_be_quantised_for_only_one_of_its_uses(tmp_path):
    """The embedding is quantised, but a tied head of the model's own class is traced as it is."""
    model = tiny_model("mixtral", num_hidden_layers=1, tie_word_embeddings=True)
    model.lm_head.__class__ = type("OwnHead", (torch.nn.Linear,), {})
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert moespec.export(model, tmp_path, quantize="int4").error < 1e-4

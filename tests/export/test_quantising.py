"""What `--quantize` does beyond rounding each weight."""

import numpy as np
import onnx
import pytest

import moespec
from moespec.generation import TextModel

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from moespec.exporter.experts import describe, expert_modules  # noqa: E402
from moespec.exporter.parameters import Weighted  # noqa: E402
from moespec.exporter.policy import Policy, Quantizer  # noqa: E402
from moespec.exporter.sinks import with_sinks  # noqa: E402
from moespec.exporter.twin import Twin  # noqa: E402
from moespec.exporter.weights import DataFile  # noqa: E402
from support.tiny_models import tiny_model  # noqa: E402


@torch.no_grad()
def sinks_of(model):
    twin = Twin(Weighted.of_loaded(model))
    with twin.with_weights():
        layers = {name: describe(module) for name, module in expert_modules(twin.model).items()}
    return [layer.sinks for layer in with_sinks(twin, layers).values()]


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h"])
def test_other_layouts_of_experts_give_inputs_of_both_matrices(family, monkeypatch):
    """One is transposed and interleaved, with biases. The other has no gate."""
    monkeypatch.setattr("moespec.exporter.sinks._LEAST_LOUDNESS", 0)
    model = tiny_model(family)
    for sinks, module in zip(sinks_of(model), expert_modules(model).values(), strict=True):
        widths = module.down_proj.shape[1:]
        shapes = {(x.shape[1], h.shape[1]) for x, h in sinks.values()}
        assert shapes == {widths[::-1] if module.is_transposed else widths}


@torch.no_grad()
def test_an_expert_that_makes_a_sink_keeps_its_result(tmp_path):
    """Every embedding is nearly one vector, which chooses expert 2 and drives some of its channels hard."""
    model = tiny_model("mixtral", num_hidden_layers=1, hidden_size=256, intermediate_size=256)
    assert sinks_of(model) == [{}]
    common, layer = torch.randn(256, generator=torch.Generator().manual_seed(0)), model.model.layers[0]
    model.model.embed_tokens.weight.mul_(1e-3).add_(10 * common)
    layer.post_attention_layernorm.weight.fill_(1)
    layer.mlp.gate.weight[2] = common
    w1 = layer.mlp.experts.gate_up_proj[2]
    w1.view(2, 256, 256)[:, :16] += w1.std() * common
    assert list(sinks_of(model)[0]) == [2]

    moespec.export(model, tmp_path, quantize="int4", activations="float32", genai=False)
    got, expected = TextModel(tmp_path).decoder().step([[5]]), model(torch.tensor([[5]])).logits.numpy()
    assert np.linalg.norm(got - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize(("finer_ends", "blocks"), [(True, [32] + [64] * 5 + [32] * 2), (False, [64] * 8)])
def test_the_layers_at_the_ends_get_finer_blocks(finer_ends, blocks, tmp_path):
    twin = Twin(Weighted.of_loaded(tiny_model("mixtral", num_hidden_layers=1, intermediate_size=64)))
    with twin.with_weights():
        (layer,) = map(describe, expert_modules(twin.model).values())
    with (tmp_path / "data").open("wb") as file:
        policy = Policy(Quantizer(4, 64, finer_ends), "abcdefgh", twin, DataFile(file), {})
        assert [policy.experts(name, layer)[1]["block_size"] for name in "abcdefgh"] == blocks


def test_the_last_experts_skip_only_the_positions_whose_logits_are_dropped(checkpoint, tmp_path, monkeypatch):
    # The self-check also meets quantised matrices that go in pieces.
    monkeypatch.setattr("moespec.exporter.dense._MOST_WEIGHTS", 0)
    monkeypatch.setattr("moespec.exporter.dense._PIECE_ROWS", 100)
    moespec.export(checkpoint, tmp_path, quantize="int4", activations="float32", genai=False)
    model, ids = TextModel(tmp_path), np.arange(1, 13).reshape(2, 6)
    everywhere = model.decoder(2).step(ids, keep=0)
    for keep in (1, 4, 9):
        np.testing.assert_allclose(model.decoder(2).step(ids, keep=keep), everywhere[:, -keep:], atol=1e-4)

    graph = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    (routed,) = (node.input[1] for node in graph.graph.node if node.op_type == "QuantizedExperts")
    graph.graph.output.append(
        onnx.helper.make_tensor_value_info(routed, onnx.TensorProto.INT32, [None, None])
    )
    onnx.save(graph, tmp_path / "seen.onnx")
    cache = {f"past_key_values.0.{kind}": np.zeros((2, 2, 0, 16), np.float32) for kind in ("key", "value")}
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": ids * 0 + np.arange(6)}
    (chosen,) = moespec.session(tmp_path / "seen.onnx").run(
        [routed], cache | feeds | {"logits_to_keep": np.array([2])}
    )
    assert (chosen.reshape(2, 6, -1) >= 0).all(2).tolist() == [[False] * 4 + [True] * 2] * 2

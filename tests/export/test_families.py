"""The families that differ most. benchmarks/export/families.py runs them all."""

from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime
import pytest

import moespec
from moespec.generation import Decoder, TextModel
from moespec.spec.onnx import graphs

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

from support.genai import genai_error  # noqa: E402
from support.split_models import split_logits  # noqa: E402
from support.tiny_models import compare, tiny_model, with_our_attention  # noqa: E402

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 64,
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
    "short_mscale": 1.1,
    "long_mscale": 1.3,
}
GROUPED = {"score": b"sigmoid", "num_groups": 4, "top_groups": 2, "group_score": b"top2_sum", "scale": 2.5}


@pytest.mark.parametrize(
    ("family", "settings", "router", "experts", "other_ops"),
    [
        # Transposed, interleaved and biased experts; attention sinks and a sliding window.
        ("gpt_oss", {}, {"normalize": 1}, {"gating": b"interleaved", "limit": 7.0}, {"GroupQueryAttention"}),
        # A dense first layer, a shared expert, grouped routing, and keys and values of different widths.
        ("deepseek_v3", {}, GROUPED, {"activation": b"silu"}, {"Softmax"}),
        # A router that is not top-k, and rotary frequencies that depend on the length.
        ("phimoe", {"num_hidden_layers": 1, "rope_parameters": LONGROPE}, None, {}, set()),
        # Ungated experts between state-space layers.
        (
            "nemotron_h",
            {},
            {"score": b"sigmoid"},
            {"gating": b"none", "activation": b"relu2"},
            {"LinearAttention"},
        ),
        # A norm after each expert, and an epsilon in the router.
        (
            "ergo",
            {},
            {"epsilon": float(np.float32(1e-20))},
            {"norm_epsilon": float(np.float32(1e-12))},
            set(),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_family_matches_torch(family, settings, router, experts, other_ops, tmp_path):
    model = tiny_model(family, **settings)
    report = moespec.export(model, tmp_path)
    path = tmp_path / "model.onnx"

    for session in (onnxruntime.InferenceSession(path), moespec.session(path), with_our_attention(path)):
        assert max(compare(model, session).values()) < 1e-4
    ids = np.arange(1, 25).reshape(2, 12)
    expected = model(torch.tensor(ids)).logits.detach().numpy()
    assert np.abs(split_logits(tmp_path, 3, ids) - expected).max() < 1e-4 * np.abs(expected).max()
    onnx.checker.check_model(path, full_check=True)
    nodes = list(graphs.nodes(onnx.load(path, load_external_data=False).graph))
    attrs = {n.op_type: {a.name: onnx.helper.get_attribute_value(a) for a in n.attribute} for n in nodes}
    assert sum(node.op_type == "Experts" for node in nodes) == report.expert_layers
    assert report.expert_layers == sum(hasattr(module, "has_gate") for module in model.modules())
    assert experts.items() <= attrs["Experts"].items()
    assert router.items() <= attrs["TopKRouter"].items() if router else "TopKRouter" not in attrs
    assert other_ops <= attrs.keys()
    windows = [
        each.shape[2] for each in TextModel(tmp_path).session.get_inputs() if each.name.endswith(".key")
    ]
    assert ("ring_for_window_6" in windows) == (family in ("gpt_oss", "phimoe", "ergo"))
    if find_spec("onnxruntime_genai"):
        assert genai_error(model, tmp_path) < 1e-4

    # Padding between tokens gives the right logits, or an error where a window or a recurrence counts it.
    unaware, gapped = Decoder(session, close_gaps=False), np.insert(ids[:1], 3, 0, axis=1)
    if family == "deepseek_v3":
        np.testing.assert_allclose(unaware.step(gapped, gapped > 0)[0, -1], expected[0, -1], atol=1e-4)
    else:
        with pytest.raises(moespec.MoespecError, match="bad input: this model would count padding"):
            unaware.step(gapped, gapped > 0)


def test_a_loaded_model_comes_back_unchanged(tmp_path):
    """In training mode and bfloat16, both of which the export needs otherwise."""
    model = tiny_model("qwen2_moe", num_hidden_layers=1, output_router_logits=True).bfloat16().train()

    def snapshot():
        modules = [(module.training, sorted(vars(module))) for module in model.modules()]
        tensors = [(t.dtype, t.requires_grad, t.tolist()) for t in (*model.parameters(), *model.buffers())]
        implementations = model.config._attn_implementation, model.config._experts_implementation
        return modules, tensors, model.config.to_dict(), implementations, torch.get_rng_state().tolist()

    before = snapshot()
    moespec.export(model, tmp_path, fuse=False)
    assert snapshot() == before
    model.config.output_router_logits = False  # transformers cannot decode from a cache with it

    graph = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph
    assert {node.domain for node in graph.node} == {"", "ai.moespec"}
    assert {t.data_type for t in graph.initializer if t.name.endswith(".w1")} == {onnx.TensorProto.BFLOAT16}
    assert max(compare(model.float().eval(), moespec.session(tmp_path / "model.onnx")).values()) < 0.03

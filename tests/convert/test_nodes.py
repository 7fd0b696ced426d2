"""Each form of MoE and QMoE is converted to nodes with its results, or is left and named."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import moespec
from moespec.converter import translation
from moespec.spec.onnx.check import check_model
from moespec.spec.onnx.graphs import nodes
from support.contrib import feeds_for, layer, model_of, save

INT8 = {"expert_weight_bits": 8}
GPT_OSS = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 7.0, "has": "b1 b2"}
MXFP4 = {"quant_type": "fp4", "block_size": 32, "weights_prepacked": 1, "has": "t1 t2"}
NVFP4 = MXFP4 | {"quant_type": "nvfp4", "block_size": 16}


def ungated(name):
    return {"activation_type": name, "swiglu_fusion": 0}


def in_by_out(weights):
    """The shapes of the layout for CUDA, on the same bytes."""
    pack = 2 if "s1" in weights else 1
    return {w: weights[w].reshape(6, weights[w].shape[2] * pack, -1) for w in ("w1", "w2")}


def stock(path, feeds):
    return moespec.run(onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), feeds)


def convert(model, folder, external=True, **options):
    return moespec.convert(
        save(model, folder / "old.onnx", external), folder / "new.onnx", threads=1, **options
    )


def assert_same(got, expected, tolerance=1e-5):
    for name, array in expected.items():
        assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape)
        array = np.float32(array)
        np.testing.assert_allclose(
            np.float32(got[name]), array, atol=tolerance * np.abs(array).max(initial=0)
        )


def assert_converts(model, folder, tolerance=1e-5, bodies=None, **options):
    """With our kernels and through the bodies."""
    feeds, report = feeds_for(model), convert(model, folder, **options)
    expected, new = stock(folder / "old.onnx", feeds), onnx.load(report.path, load_external_data=False)
    assert not report.left
    assert all(node.domain != "com.microsoft" for node in nodes(new.graph, *new.functions))
    assert not any(node.errors for node in check_model(new))
    assert_same(moespec.run(moespec.session(report.path, threads=1), feeds), expected, tolerance)
    assert_same(stock(report.path, feeds), expected, bodies or tolerance)
    return report


FORMS = {
    "float": {"op": "MoE"},
    "float, as GPT-OSS": {"op": "MoE", "normalize_routing_weights": 1, **GPT_OSS},
    "float relu with one bias": {"op": "MoE", "has": "b2", "k": 1, **ungated("relu")},
    "float gelu, which ignores alpha": {"op": "MoE", "activation_alpha": 2.0, "k": 6, **ungated("gelu")},
    "rows": {"swiglu_limit": float("inf")},
    "rows of int8": INT8 | ungated("silu"),
    "rows with zero points": {"has": "z1 z2", "accuracy_level": 4},
    "blocks, as GPT-OSS": {"block_size": 32, "weights_prepacked": 0, **GPT_OSS},
    "an odd number of zero points": {"block_size": 32, "has": "z1 z2"},
    "zero points for one matrix": {"block_size": 32, "has": "z2"},
    "a short last block": {"block_size": 64, "has": "z1 z2"},
    "one block a row": {"block_size": 128, "has": "z1 z2"},
    "blocks of 512": {"block_size": 512, "inner": 1024},
    "router_weights": {"has": "router_weights"},
    "normalised router_weights": {"has": "router_weights", "normalize_routing_weights": 1, "k": 3},
    "MXFP4": MXFP4,
    "MXFP4 in CUDA's shape": MXFP4 | {"edit": in_by_out, "normalize_routing_weights": 1},
    "MXFP4 with router_weights": MXFP4 | {"has": "t1 t2 router_weights", "normalize_routing_weights": 1},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_converted_node_gives_the_old_results(form, tmp_path):
    report = assert_converts(model_of(layer(**FORMS[form])), tmp_path)
    assert report.converted == ["layer"]
    assert report.difference < 1e-5
    assert set(report.seconds) == {1, 128}


@pytest.mark.parametrize(
    ("form", "tolerance", "bodies"),
    [
        ({"op": "MoE", "dtype": np.float16, "has": "b1 b2"}, 2e-3, None),
        ({"block_size": 32, "dtype": np.float16, "has": "b1 b2 z1 z2"}, 2e-3, None),
        (MXFP4 | {"dtype": ml_dtypes.bfloat16}, 2e-2, None),
        (NVFP4, 1e-2, None),
        # Our kernels round to the same int8 codes, but for a few near ties. The bodies do not round.
        (INT8 | {"block_size": 32, "has": "z1 z2"}, 3e-3, 5e-2),
        ({"block_size": 32, "accuracy_level": 4}, 3e-3, 5e-2),
    ],
)
def test_forms_that_round(form, tolerance, bodies, tmp_path):
    model = model_of(layer(**form), dtype=form.get("dtype", np.float32))
    assert_converts(model, tmp_path, tolerance, bodies, external=False)
    assert len(onnx.load(tmp_path / "new.onnx").graph.initializer) <= len(model.graph.initializer)


def test_what_the_old_node_does_against_its_attributes_is_kept_and_told(tmp_path):
    model = model_of(layer(), layer("MoE", name="mixer", use_sparse_mixer=1))
    first, second = assert_converts(model, tmp_path).notes
    assert "normalises the routing weights despite normalize_routing_weights=0" in first
    assert "ignores use_sparse_mixer=1" in second


def test_no_tokens(tmp_path):
    feeds = feeds_for(model := model_of(layer()), length=0)
    path = convert(model, tmp_path).path
    assert moespec.run(moespec.session(path), feeds)["layer.out"].shape == (2, 0, 64)
    assert stock(path, feeds)["layer.out"].shape == (2, 0, 64)


LEFT = {
    "not .experts, out, in.: they may be packed for CUDA": {"block_size": 32, "edit": in_by_out},
    "are not .experts, out, in.": {"op": "MoE", "edit": in_by_out, **ungated("relu")},
    "packed for CUDA; build": {"weights_prepacked": 1},
    "weights are packed for CUDA": MXFP4 | {"weights_prepacked": -1},
    "fc3": {"edit": lambda weights: {"w3": weights["w1"]}},
    "2 bits": {"expert_weight_bits": 2},
    "4 and 8 bits": {"fc2_expert_weight_bits": 8},
    r"block size \(16\)": {"block_size": 16},
    "global scales are not 1": MXFP4 | {"edit": lambda weights: {"t1": weights["t1"] * 2}},
    "identity": ungated("identity"),
    "reads past its matrices": {"activation_type": "silu"},
    "up matrices are missing": {"swiglu_fusion": 0},
    "clamps every value": {"swiglu_limit": 0.0},
    "chooses 7 of 6": {"k": 7},
    "more than 128 experts": {"k": 129},
    "more than 16,384 experts": {"edit": lambda weights: {"w2": np.zeros((16385, 1, 1), np.uint8)}},
    "wider than 65,536": {"edit": lambda weights: {"w1": np.zeros((1, 65537, 1), np.uint8)}},
    "attribute future": {"future": 1},
    "attribute k": {"k": "two"},
    "scales have the shape": {"edit": lambda weights: {"s1": weights["s1"][:, :5]}},
    "zero points have the shape": {"has": "z1", "edit": lambda weights: {"z1": weights["z1"][:, :5]}},
    "QuantizedExperts.C28": {"has": "b1", "edit": lambda weights: {"b1": weights["b1"][:, :5]}},
    "results are not finite": {"edit": lambda weights: {"s1": weights["s1"] * np.nan}},
    "cannot run it on the CPU.*geglu": {"activation_type": "geglu"},
}


@pytest.mark.parametrize("reason", LEFT)
def test_a_node_that_cannot_be_converted_is_named(reason, tmp_path):
    with pytest.raises(moespec.MoespecError, match=f"Left, since .*{reason}.*:\n  'layer'"):
        convert(model_of(layer(**LEFT[reason])), tmp_path)
    assert not (tmp_path / "new.onnx").exists()


def test_the_rest_of_a_model_is_converted_around_a_node_that_is_left(tmp_path):
    model = model_of(layer(name="narrow", expert_weight_bits=2), layer(), layer(name="fed"))
    model.graph.node.insert(0, helper.make_node("Identity", ["fed.w1"], ["computed"]))
    model.graph.node[-1].input[2] = "computed"
    feeds, report = feeds_for(model), convert(model, tmp_path)
    assert (report.converted, list(report.left)) == (["layer"], ["narrow", "fed"])
    assert "Left, since its weights are fed or computed, and not stored in the model:\n  'fed'" in str(report)
    assert_same(moespec.run(moespec.session(report.path), feeds), stock(tmp_path / "old.onnx", feeds))


def test_a_model_of_an_old_opset_is_named(tmp_path):
    with pytest.raises(moespec.MoespecError, match="older than ONNX opset 16"):
        convert(model_of(layer(), opset=13), tmp_path)


@pytest.mark.parametrize("form", [{}, INT8 | {"block_size": 32}])
@pytest.mark.parametrize("mistake", ["normalize", "ties", "limit"])
def test_verifying_catches_a_wrong_translation(mistake, form, tmp_path, monkeypatch):
    activation = translation._activation
    if mistake == "ties":
        monkeypatch.setattr(translation, "_reverses_experts", lambda old: False)
    elif mistake == "limit":
        monkeypatch.setattr(translation, "_activation", lambda old: activation(old) | {"limit": 7.01})
    else:
        monkeypatch.setattr(translation, "_routing", lambda old, attrs: (False, []))
    with pytest.raises(moespec.MoespecError, match="its replacement differs"):
        convert(model_of(layer(**GPT_OSS | form)), tmp_path)


def test_unverified_a_node_for_gpus_follows_its_attributes(tmp_path):
    model = model_of(layer("MoE", activation_type="geglu", swiglu_fusion=2, activation_alpha=3.0))
    w1, w2 = map(numpy_helper.to_array, model.graph.initializer)
    feeds, report = feeds_for(model), convert(model, tmp_path, verify=False)
    assert "not verified" in str(report)
    feeds["logits"] += np.linspace(0, 0.5, 6, dtype=np.float32)
    routing = moespec.reference("TopKRouter", {"logits": feeds["logits"]}, {"k": 2})
    inputs = {"x": feeds["x"].reshape(-1, 64), "w1": w1, "w2": w2, **routing}
    expected = moespec.reference("Experts", inputs, {"activation": "gelu_tanh"})["out"].reshape(2, -1, 64)
    assert_same(moespec.run(moespec.session(report.path), feeds), {"layer.out": expected})


def test_nodes_in_subgraphs_and_functions(tmp_path):
    (inner, own), (outer, shared), (called, passed) = (layer(name=name) for name in ("a", "b", "c"))
    model = model_of((outer, shared), (called, passed))

    def branch(node, tensors):
        results = [helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None)]
        constants = [helper.make_node("Constant", [], [each.name], value=each) for each in tensors]
        return helper.make_graph([*constants, node], "branch", [], results)

    outer.output[0], arguments = "b.inner", [name for name in called.input if name]
    called.attribute.remove(next(each for each in called.attribute if each.name == "k"))
    called.attribute.add(name="k", ref_attr_name="slots", type=onnx.AttributeProto.INT)
    opsets = model.opset_import[:2]
    model.functions.append(
        helper.make_function("local", "F", arguments, ["c.out"], [called], opsets, ["slots"])
    )
    del model.graph.node[:]
    model.graph.node.extend(
        [
            helper.make_node("Size", ["x"], ["size"]),
            helper.make_node("Cast", ["size"], ["any"], to=onnx.TensorProto.BOOL),
            helper.make_node(
                "If", ["any"], ["b.out"], then_branch=branch(outer, []), else_branch=branch(inner, own)
            ),
            helper.make_node("F", arguments, ["c.out"], domain="local", slots=3),
        ]
    )
    assert len(assert_converts(model, tmp_path).converted) == 3

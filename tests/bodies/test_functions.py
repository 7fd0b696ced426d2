"""attach_functions and lower, on models as users have them."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import moespec
from moespec.spec.counterexamples import example
from moespec.spec.onnx.bodies import BODIES, OLDEST_OPSET
from moespec.spec.onnx.functions import NoBodyError
from moespec.spec.onnx.graphs import nodes
from support.bodies import random_call, run_stock

both = pytest.mark.parametrize("rewrite", [moespec.attach_functions, moespec.lower], ids=lambda f: f.__name__)
HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.moespec": 1, "mine": 1]>'
FUNCTION_HEADER = '<domain: "mine", opset_import: ["ai.moespec": 1, "mine": 1]>'
LOGITS = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32)


def route(**attrs):
    inputs = {"logits": LOGITS, "bias": attrs.pop("bias", None)}
    return moespec.reference("TopKRouter", inputs, attrs)["weights"]


def check_and_run(model, feeds):
    onnx.checker.check_model(model, full_check=True)
    return run_stock(model, feeds)


def domains(model):
    return {node.domain for node in nodes(model.graph, *model.functions)}


@both
def test_the_argument_is_untouched_and_a_second_call_changes_nothing(rewrite):
    model = moespec.make_model("Experts", *random_call("Experts"))
    before = model.SerializeToString()
    once = rewrite(model)
    assert model.SerializeToString() == before
    assert once != model
    assert rewrite(once) == once


def test_lower_leaves_nothing_of_ours_even_after_attach_functions():
    model = moespec.make_model("Experts", *random_call("Experts"))
    lowered = moespec.lower(moespec.attach_functions(model))
    assert lowered == moespec.lower(model)
    assert domains(lowered) == {entry.domain for entry in lowered.opset_import} == {""}
    assert not lowered.functions


@both
def test_each_node_gets_the_body_of_its_own_attributes(rewrite):
    model = onnx.parser.parse_model(f"""{HEADER}
        g (float[T, 8] x) => (float[T, 2] a, float[T, 3] b, float[T, 2] c) {{
            i, a = ai.moespec.TopKRouter <k = 2> (x)
            j, b = ai.moespec.TopKRouter <k = 3, score = "sigmoid"> (x)
            l, c = ai.moespec.TopKRouter <k = 2, normalize = 0> (x, "")
        }}""")
    result = rewrite(model)
    assert len({node.overload for node in result.graph.node}) == (2 if result.functions else 1)
    outputs = check_and_run(result, {"x": LOGITS})
    for name, expected in {"a": route(k=2), "b": route(k=3, score="sigmoid"), "c": route(k=2)}.items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-6)


def test_a_runtime_that_ignores_overloads_fails_rather_than_use_the_wrong_body():
    model = moespec.attach_functions(
        onnx.parser.parse_model(f"""{HEADER}
        g (float[T, 8] x) => (float[T, 2] a, float[T, 2] b) {{
            i, a = ai.moespec.TopKRouter <k = 2> (x)
            j, b = ai.moespec.TopKRouter <k = 2, normalize = 1> (x)
        }}""")
    )
    # What onnxruntime did before 1.27: the last function of a name serves every node.
    del model.functions[:-1]
    for each in (*model.functions, *model.graph.node):
        each.ClearField("overload")
    with pytest.raises(Exception, match="ignores function overloads"):
        run_stock(model, {"x": LOGITS})


def test_an_edited_node_gets_a_new_body():
    model = moespec.attach_functions(moespec.make_model("TopKRouter", {"logits": LOGITS}, {"k": 2}))
    model.graph.node[0].attribute.append(helper.make_attribute("scale", 3.0))
    again = moespec.attach_functions(model)
    assert len(again.functions) == 1
    np.testing.assert_allclose(
        run_stock(again, {"logits": LOGITS})["weights"], route(k=2, scale=3), rtol=1e-6
    )


@both
@pytest.mark.parametrize("flag", [True, False])
def test_nodes_in_subgraphs(rewrite, flag):
    model = onnx.parser.parse_model(f"""{HEADER}
        g (float[T, 8] x, bool flag) => (float[T, 2] y) {{
            y = If (flag) <
                then_branch = yes () => (float[T, 2] a) {{ i, a = ai.moespec.TopKRouter <k = 2> (x) }},
                else_branch = no () => (float[T, 2] b) {{
                    j, b = ai.moespec.TopKRouter <k = 2, normalize = 1> (x)
                }}>
        }}""")
    y = check_and_run(rewrite(model), {"x": LOGITS, "flag": np.array(flag)})["y"]
    np.testing.assert_allclose(y, route(k=2, normalize=int(not flag)), rtol=1e-6)


@both
def test_only_the_local_functions_that_hold_our_nodes_are_inlined(rewrite):
    model = onnx.parser.parse_model(f"""{HEADER}
        g (float[T, 8] x) => (float[T, 2] a, float[T, 2] b) <float zero = {{0}}> {{
            same = Add (x, zero)
            a = mine.Route (same)
            half = mine.Half (x)
            b = mine.Route (half)
        }}
        <domain: "mine", opset_import: ["": 21]>
        Half (x) => (y) {{ y = Cast <to = 10> (x) }}
        {FUNCTION_HEADER}
        Route (x) => (w) {{ i, w = ai.moespec.TopKRouter <k = 2> (x) }}""")
    del model.opset_import[1]
    result = rewrite(model)
    assert [function.name for function in result.functions if function.domain == "mine"] == ["Half"]
    outputs = check_and_run(result, {"x": LOGITS})
    np.testing.assert_allclose(outputs["a"], route(k=2), rtol=1e-6)
    np.testing.assert_allclose(outputs["b"], route(k=2), rtol=1e-2)


@both
def test_callers_may_choose_attributes_and_optional_inputs(rewrite):
    model = onnx.parser.parse_model(f"""{HEADER}
        g (float[T, 8] x, float[8] bias) => (float[T, 1] a, float[T, 3] b) {{
            a = mine.Outer <slots = 1> (x)
            b = mine.Route <count = 3, factor = 4.0> (x, bias)
        }}
        {FUNCTION_HEADER}
        Route <count, factor: float = 2.0> (x, bias) => (w) {{
            i, w = ai.moespec.TopKRouter <k: int = @count, scale: float = @factor> (x, bias)
        }}
        {FUNCTION_HEADER}
        Outer <slots> (x) => (w) {{ w = mine.Route <count: int = @slots> (x) }}""")
    result = rewrite(model)
    assert rewrite(result) == result
    outputs = check_and_run(result, {"x": LOGITS, "bias": LOGITS[0]})
    np.testing.assert_allclose(outputs["a"], route(k=1, scale=2), rtol=1e-6)
    np.testing.assert_allclose(outputs["b"], route(k=3, scale=4, bias=LOGITS[0]), rtol=1e-6)


def test_lowering_again_reuses_no_name():
    model = moespec.make_model("TopKRouter", {"logits": LOGITS}, {"k": 2})
    lowered = moespec.lower(model)
    lowered.graph.node.append(helper.make_node("TopKRouter", ["logits"], ["", "w"], domain="ai.moespec", k=1))
    lowered.graph.output.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [5, 1]))
    lowered.opset_import.add(domain="ai.moespec", version=1)
    outputs = check_and_run(moespec.lower(lowered), {"logits": LOGITS})
    np.testing.assert_allclose(outputs["w"], route(k=1), rtol=1e-6)


@both
@pytest.mark.parametrize("op", BODIES)
def test_every_opset_from_the_oldest_on(rewrite, op):
    inputs, attrs = random_call(op)
    model = moespec.make_model(op, inputs, attrs)
    expected = run_stock(rewrite(model), inputs)
    for version in range(OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1):
        model.opset_import[0].version = version
        result = rewrite(model)
        assert result.opset_import[0].version == version
        onnx.checker.check_model(result, full_check=True)
        if version in (OLDEST_OPSET, 18, 23):
            np.testing.assert_equal(run_stock(result, inputs), expected)


@both
def test_a_model_without_the_standard_domain_or_with_an_old_format(rewrite):
    model = moespec.make_model("TopKRouter", {"logits": LOGITS}, {"k": 2})
    del model.opset_import[0]
    model.ir_version = 8
    weights = check_and_run(rewrite(model), {"logits": LOGITS})["weights"]
    np.testing.assert_allclose(weights, route(k=2), rtol=1e-6)


@both
def test_too_old_an_opset_is_refused_with_the_remedy(rewrite):
    model = moespec.make_model("TopKRouter", {"logits": LOGITS}, {"k": 2})
    model.opset_import[0].version = 15
    with pytest.raises(NoBodyError, match=r"opset 16 or later.*has 15.*version_converter"):
        rewrite(model)


@both
def test_a_later_version_of_our_domain_is_refused(rewrite):
    model = moespec.make_model("TopKRouter", {"logits": LOGITS}, {"k": 2})
    model.opset_import[1].version = 99
    with pytest.raises(moespec.MoespecError, match=r"imports ai\.moespec 99; .* upgrade moespec"):
        rewrite(model)


@both
def test_a_model_without_our_nodes_is_returned_as_it_is(rewrite):
    model = onnx.parser.parse_model(
        '<ir_version: 7, opset_import: ["": 13]> g (float[2] x) => (float[2] y) { y = Relu (x) }'
    )
    assert rewrite(model) == model


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("DispatchFFNCombine", {"world_size": 2, "group": "ep"}),
        ("AlltoAllAllGatherBatchMatMul", {}),
        ("BatchMatMulReduceScatterAlltoAll", {}),
    ],
)
def test_several_ranks_have_no_body(op, attrs):
    model = moespec.make_model(op, *example(op, attrs=attrs))
    assert moespec.attach_functions(model) == model
    with pytest.raises(NoBodyError, match=f"{op} node .* between ranks"):
        moespec.lower(model)


@both
@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("ai.moespec.TopKRouter (x)", r"TopKRouter\.C\d+: .*k is missing"),
        ('ai.moespec.TopKRouter <k = 2, score = "tanh"> (x)', r"TopKRouter\.C\d+: .*tanh"),
        ("ai.moespec.TopKRouter <k = 2, top = 1> (x)", "'top' is not an attribute"),
        ("ai.moespec.TopKRouter <k = 2> (x, x, x)", "3 inputs"),
        ("ai.moespec.Combine (x)", "2 outputs"),
        ("ai.moespec.Dispatch <num_experts = 2> (x)", "ids is missing"),
        ("ai.moespec.TopKRoute <k = 2> (x)", "did you mean TopKRouter"),
        ("ai.moespec.dist.TopKRouter <k = 2> (x)", "has the domain"),
    ],
)
def test_a_wrong_node_is_named(rewrite, node, message):
    model = onnx.parser.parse_model(f"{HEADER} g (float[T, 8] x) => (float[T, 2] w) {{ i, w = {node} }}")
    with pytest.raises(moespec.MoespecError, match=message):
        rewrite(model)


@both
def test_external_data_need_not_be_loaded(rewrite, tmp_path):
    inputs, attrs = random_call("Experts")
    model = moespec.make_model("Experts", inputs, attrs, constants=["w1", "w2"])
    onnx.save(model, tmp_path / "a.onnx", save_as_external_data=True, size_threshold=0)
    onnx.save(rewrite(onnx.load(tmp_path / "a.onnx", load_external_data=False)), tmp_path / "b.onnx")
    out = run_stock(tmp_path / "b.onnx", {k: v for k, v in inputs.items() if k not in ("w1", "w2")})["out"]
    np.testing.assert_allclose(out, moespec.reference("Experts", inputs, attrs)["out"], atol=1e-5)
    stored = onnx.load(tmp_path / "b.onnx").graph.initializer[0]
    np.testing.assert_array_equal(numpy_helper.to_array(stored), inputs["w1"])


def test_the_kernels_take_over_the_same_file():
    # A body's refusal is onnxruntime's own error, and a kernel's is ours.
    inputs, attrs = random_call("Experts")
    inputs["ids"][0, 0] = 99
    model = moespec.attach_functions(moespec.make_model("Experts", inputs, attrs))
    with pytest.raises(moespec.ConstraintError, match=r"Experts\.C\d+: .*99"):
        moespec.run(moespec.session(model), inputs)

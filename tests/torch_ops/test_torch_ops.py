"""torch.ops.moespec.*: eager, traced and exported."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import moespec
from moespec.conformance import assert_conforms
from moespec.spec.counterexamples import counterexamples
from moespec.spec.onnx.model import node_attrs
from moespec.spec.registry import operator, operators
from support.bodies import random_call, run_stock
from support.quantized import quantized_layer, quantized_product

torch = pytest.importorskip("torch")

import moespec.torch  # noqa: E402
from moespec.kernels.tensors import to_numpy, to_torch  # noqa: E402
from moespec.torch import cpu, library  # noqa: E402
from moespec.torch.signature import torch_name  # noqa: E402

# The calls here are small or empty on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::moespec.conformance.judge.ConformanceWarning")

NAMES = {op.name: torch_name(op) for op in operators() if hasattr(torch.ops.moespec, torch_name(op))}


def torch_op(op):
    return getattr(torch.ops.moespec, NAMES[op])


def tensors_of(inputs):
    return {name: to_torch(array) for name, array in inputs.items()}


def by_name(op, result):
    results = result if isinstance(result, tuple) else (result,)
    return dict(zip(operator(op).outputs, results, strict=True))


def call(op, tensors, attrs):
    return {name: to_numpy(out) for name, out in by_name(op, torch_op(op)(**tensors, **attrs)).items()}


def test_the_signatures_are_the_specification_s():
    assert set(NAMES) == {op.name for op in operators() if not op.is_distributed} | {"ExpertParallelExperts"}
    for op in map(operator, NAMES):
        arguments = torch_op(op.name).default._schema.arguments
        assert {argument.name for argument in arguments} == {*op.inputs, *op.attributes}
        defaults = {each.name: each.default_value for each in arguments if each.default_value is not None}
        assert defaults == op.with_defaults({})


@pytest.mark.parametrize(("op", "dtype"), [(op, dtype) for op in NAMES for dtype in operator(op).dtypes])
def test_eager_results_conform(op, dtype):
    length = next(size for size in ("T", "S", "R") if size in operator(op).sizes)
    for tokens in (33, 0):
        inputs, attrs = random_call(op, dtype, sizes={length: tokens})
        assert_conforms(op, inputs, attrs, call(op, tensors_of(inputs), attrs))


def test_attributes_by_position_and_flags_as_booleans():
    logits = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))
    _, weights = torch.ops.moespec.top_k_router(logits, None, 2, "softmax", True, 3)
    torch.testing.assert_close(weights.sum(1), torch.full([3], 3.0))


@pytest.mark.parametrize("op", [op.name for op in operators(1) if not op.is_distributed])
def test_opset_1_s_arguments_keep_their_places(op):
    first = [*operator(op, 1).inputs, *operator(op, 1).attributes]
    assert [argument.name for argument in torch_op(op).default._schema.arguments][: len(first)] == first


def test_strided_tensors_and_parameters():
    inputs, attrs = random_call("Experts", "bfloat16")
    tensors = tensors_of(inputs)
    tensors["x"] = tensors["x"].T.contiguous().T
    tensors["w1"] = torch.nn.Parameter(tensors["w1"].mT.contiguous().mT)
    assert_conforms("Experts", inputs, attrs, call("Experts", tensors, attrs))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_session_serves_every_size_and_reads_the_weights_in_place(dtype, monkeypatch):
    seen = []

    def spy(session, feeds):
        seen.append((session, feeds["w1"].ctypes.data))
        return moespec.run(session, feeds)

    monkeypatch.setattr(cpu, "run", spy)
    for tokens in (2, 5):
        inputs, attrs = random_call("Experts", dtype, sizes={"T": tokens}, seed=tokens)
        tensors = tensors_of(inputs)
        assert_conforms("Experts", inputs, attrs, call("Experts", tensors, attrs))
        assert seen[-1] == (seen[0][0], tensors["w1"].data_ptr())


@pytest.mark.parametrize("op", NAMES)
def test_each_broken_constraint_is_named(op):
    schema = operator(op)
    # torch's own parser refuses an unknown name, a missing input and an attribute of another type.
    kinds = {constraint.id: constraint.check for constraint in schema.constraints}
    beyond_one_call = ("names", "attribute", "ranks")
    examples = [each for each in counterexamples(op) if kinds[each.constraint] not in beyond_one_call]
    assert examples
    for example in examples:
        with pytest.raises(moespec.ConstraintError) as refusal:
            call(op, tensors_of(example.inputs), example.attrs)
        assert refusal.value.constraint == example.constraint


@pytest.mark.parametrize(("attrs", "words"), [({}, "k is missing"), ({"k": 2, "score": "tanh"}, "tanh")])
def test_wrong_attributes_are_named(attrs, words):
    with pytest.raises(moespec.ConstraintError, match=words):
        torch.ops.moespec.top_k_router(torch.zeros(3, 8), **attrs)


def test_a_dtype_that_numpy_lacks_is_a_broken_constraint():
    with pytest.raises(moespec.ConstraintError, match="float4_e2m1fn_x2"):
        torch.ops.moespec.top_k_router(torch.empty(3, 8, dtype=torch.float4_e2m1fn_x2), k=2)


def test_meta_tensors_give_shapes_and_static_errors():
    x, ids = torch.empty(5, 4, device="meta"), torch.empty(5, 2, dtype=torch.int32, device="meta")
    assert [out.shape for out in torch.ops.moespec.dispatch(x, ids, 3)] == [(10, 4), (5, 2), (3,)]
    with pytest.raises(moespec.ConstraintError, match=r"Dispatch\.C"):
        torch.ops.moespec.dispatch(x, ids[:4], 3)
    with pytest.raises(moespec.MoespecError, match="x on cpu, ids on meta"):
        torch.ops.moespec.dispatch(torch.empty(5, 4), ids, 3)


@pytest.mark.parametrize(
    ("op", "attrs"), [*((op, {}) for op in NAMES), ("GateDispatchPartial", {"use_pad": 1})]
)
def test_opcheck(op, attrs):
    inputs, attrs = random_call(op, attrs=attrs)
    if op == "Dispatch":
        inputs["ids"] = inputs["ids"].clip(0)  # opcheck would compare the unspecified rows
    results = torch.library.opcheck(torch_op(op).default, (), tensors_of(inputs) | attrs)
    assert set(results.values()) == {"SUCCESS"}


def test_the_cuda_kernel_checks_shapes_and_then_calls_triton(monkeypatch):
    calls = []
    monkeypatch.setattr(library.triton, "run", lambda *arguments: calls.append(arguments))
    assert torch._C._dispatch_has_kernel_for_dispatch_key("moespec::combine", "CUDA")
    tensors = tensors_of(random_call("Combine")[0])
    with pytest.raises(moespec.ConstraintError):
        library.run_on_cuda(operator("Combine"), tensors | {"index": tensors["index"][:1]}, {})
    library.run_on_cuda(operator("Combine"), tensors, {})
    assert calls == [("Combine", tensors, {}, None)]


def test_experts_on_two_ranks():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launcher, str(Path(__file__).with_name("two_ranks.py"))]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class EveryOperator(torch.nn.Module):
    def __init__(self, attrs):
        super().__init__()
        self.attrs = attrs

    def forward(self, tensors):
        return [by_name(op, torch_op(op)(**tensors[op], **self.attrs[op])) for op in NAMES]


def test_every_operator_exports_to_its_node_with_a_dynamic_number_of_tokens():
    pytest.importorskip("onnxscript")

    def calls(tokens):
        sizes = {op: {next(s for s in ("T", "S", "R") if s in operator(op).sizes): tokens} for op in NAMES}
        dtypes = {op: "bfloat16" if op in ("Experts", "Dispatch") else "float32" for op in NAMES}
        return {op: random_call(op, dtypes[op], sizes=sizes[op], omit=["b1"]) for op in NAMES}

    traced, fresh = calls(17), calls(35)
    dynamic = {
        op: {
            name: {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(array.shape) if size == 17}
            for name, array in inputs.items()
        }
        for op, (inputs, _) in traced.items()
    }
    module = EveryOperator({op: attrs for op, (_, attrs) in traced.items()}).eval()
    example = {op: tensors_of(inputs) for op, (inputs, _) in traced.items()}
    model = torch.onnx.export(module, (example, {}), dynamo=True, dynamic_shapes=(dynamic,)).model_proto

    ours = [node for node in model.graph.node if node.domain.startswith("ai.moespec")]
    assert [(node.op_type, operator(node.op_type).with_defaults(node_attrs(node))) for node in ours] == [
        (op, operator(op).with_defaults(attrs)) for op, (_, attrs) in traced.items()
    ]
    portable = moespec.attach_functions(model)
    onnx.checker.check_model(portable, full_check=True)
    arrays = [array for inputs, _ in fresh.values() for array in inputs.values()]
    feeds = {value.name: array for value, array in zip(model.graph.input, arrays, strict=True)}
    for outputs in (moespec.run(moespec.session(model), feeds), run_stock(portable, feeds)):
        results = iter(outputs.values())
        for op, (inputs, attrs) in fresh.items():
            assert_conforms(op, inputs, attrs, {name: next(results) for name in operator(op).outputs})


class Nvfp4Layer(torch.nn.Module):
    """A router of opset 1, and then two operators of opset 2 whose scales are float8."""

    def __init__(self, layer, product):
        super().__init__()
        self.layer_attrs, self.product_attrs = layer[1], product[1] | {"padded": 1}
        self.stored = torch.nn.ParameterDict(
            {
                name: torch.nn.Parameter(to_torch(layer[0][name]), False)
                for name in ["w1", "s1", "t1", "a1", "w2", "s2", "t2", "a2"]
            }
        )

    def forward(self, x, product):
        ids, weights = torch.ops.moespec.top_k_router(x[:, :2], k=1)
        return (
            torch.ops.moespec.quantized_experts(
                x, ids, weights, **dict(self.stored.items()), **self.layer_attrs
            ),
            torch.ops.moespec.quantized_ragged_matmul(**product, **self.product_attrs),
        )


def test_float8_scales_and_out_type_reach_a_compiled_graph_and_a_file():
    pytest.importorskip("onnxscript")
    layer = quantized_layer("nvfp4", "nvfp4", "float32", 5, 32, 32, 2)
    product = quantized_product("nvfp4", "nvfp4", "float16", [3, 2], 32, 8, codes=True)
    for name in ("rows", "row_scales"):
        product[0][name] = product[0][name].reshape(2, 3, -1)
    product[0]["counts"][:] = 3
    module, x, codes = Nvfp4Layer(layer, product).eval(), to_torch(layer[0]["x"]), tensors_of(product[0])
    eager = module(x, codes)
    assert_conforms("QuantizedRaggedMatMul", product[0], module.product_attrs, {"out": to_numpy(eager[1])})
    torch.testing.assert_close(torch.compile(module, backend="aot_eager", fullgraph=True)(x, codes), eager)

    model = torch.onnx.export(module, (x, codes, {}), dynamo=True).model_proto
    assert {each.domain: each.version for each in model.opset_import}["ai.moespec"] == 2
    assert model.graph.output[1].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    arrays = [layer[0]["x"], *product[0].values()]
    feeds = {value.name: array for value, array in zip(model.graph.input, arrays, strict=True)}
    outputs = moespec.run(moespec.session(model), feeds).values()
    torch.testing.assert_close(tuple(map(to_torch, outputs)), eager)


def test_the_example_agrees_in_torch_and_in_both_runtimes(tmp_path, capsys):
    pytest.importorskip("onnxscript")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "capacity_limited_layer.py"))
    example["main"](str(tmp_path / "layer.onnx"))
    wrote, *comparisons = capsys.readouterr().out.splitlines()
    assert wrote.endswith(
        "TopKRouter, RandomRouting, GateDispatchPartial, RaggedMatMul, RaggedMatMul, Combine"
    )
    assert len(comparisons) == 2
    assert {each.domain: each.version for each in onnx.load(tmp_path / "layer.onnx").opset_import}[
        "ai.moespec"
    ] == 1
    assert all(float(line.split()[-1]) < 1e-4 for line in comparisons)

    # Compiled whole, though the number of rows depends on the data; and a full expert drops the last token.
    layer = example["CapacityLimitedMoE"](hidden=8, inner=8, experts=2, capacity=3)
    x, noise = torch.ones(4, 8), torch.ones(4)
    with torch.no_grad():
        out = torch.compile(layer, backend="aot_eager", fullgraph=True)(x, noise)
    np.testing.assert_array_equal((out == x).all(1), [False, False, False, True])

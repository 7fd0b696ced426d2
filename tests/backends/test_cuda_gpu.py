"""What the certificate does not show, on a real GPU: torch.ops.moespec, graphs and the largest tiles."""

import pytest

from moespec.backends.cuda import CudaBackend
from moespec.conformance import assert_conforms
from moespec.spec.registry import operator, operators
from support.bodies import random_call
from support.devices import TILE_EDGES, layer
from support.quantized import FP8_TILE_EDGES, quantized_layer

torch = pytest.importorskip("torch")

import moespec.torch  # noqa: E402, F401
from moespec.kernels.tensors import to_numpy, to_torch  # noqa: E402
from moespec.torch.signature import torch_name  # noqa: E402

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
    # Some calls are small or empty on purpose.
    pytest.mark.filterwarnings("ignore::moespec.conformance.judge.ConformanceWarning"),
]


def on_gpu(inputs):
    return {name: to_torch(array, "cuda") for name, array in inputs.items()}


def assert_result(op, inputs, attrs, result):
    results = result if isinstance(result, tuple) else (result,)
    outputs = dict(zip(operator(op).outputs, map(to_numpy, results), strict=True))
    assert_conforms(op, inputs, attrs, outputs, options=CudaBackend().options)


@pytest.mark.parametrize("op", [op.name for op in operators() if not op.is_distributed])
def test_each_operator_conforms_eagerly_and_compiled(op):
    eager = getattr(torch.ops.moespec, torch_name(operator(op)))
    inputs, attrs = random_call(op)
    for function in (eager, torch.compile(lambda **kwargs: eager(**kwargs), backend="aot_eager")):
        torch.compiler.reset()
        assert_result(op, inputs, attrs, function(**on_gpu(inputs), **attrs))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("sizes", TILE_EDGES.values(), ids=TILE_EDGES)
def test_every_tile_is_right_at_its_ragged_edges(dtype, sizes):
    inputs = layer(dtype, *sizes)
    assert_result("Experts", inputs, {}, torch.ops.moespec.experts(**on_gpu(inputs)))


@pytest.mark.parametrize("sizes", FP8_TILE_EDGES.values(), ids=FP8_TILE_EDGES)
def test_every_fp8_tile_is_right_at_its_ragged_edges(sizes):
    inputs, attrs = quantized_layer("fp8_block", "fp8_block", "bfloat16", *sizes)
    out = torch.ops.moespec.quantized_experts(**on_gpu(inputs), **attrs)
    assert_result("QuantizedExperts", inputs, attrs, out)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_neither_the_cast_to_fp8_nor_a_clamp_hides_a_non_finite_value(value):
    inputs, attrs = quantized_layer(
        "fp8_row", "fp8_static", "bfloat16", 3, 64, 64, 2, activation="relu", limit=1.0
    )
    inputs["ids"][:], inputs["x"][1, 5] = 0, value
    out = torch.ops.moespec.quantized_experts(**on_gpu(inputs), **attrs)
    assert out.isnan().sum(dim=1).tolist() == [0, 64, 0]


@pytest.mark.parametrize("tokens", [1, 90])
def test_a_graph_of_experts_follows_a_new_routing(tokens):
    inputs = layer("bfloat16", tokens, 80, 80, 3)
    tensors = on_gpu(inputs)
    torch.ops.moespec.experts(**tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = torch.ops.moespec.experts(**tensors)
    inputs["ids"] = (inputs["ids"] + 1) % 3
    tensors["ids"].copy_(to_torch(inputs["ids"]))
    graph.replay()
    assert_result("Experts", inputs, {}, out)


def test_tensors_that_start_at_odd_addresses():
    inputs = layer("bfloat16", 90, 80, 80, 3)
    tensors = on_gpu(inputs)
    torch.ops.moespec.experts(**tensors)
    shifted = {
        name: tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)
        for name, tensor in tensors.items()
    }
    assert_result("Experts", inputs, {}, torch.ops.moespec.experts(**shifted))

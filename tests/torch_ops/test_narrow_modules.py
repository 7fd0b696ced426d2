"""A module in bfloat16 or float16 exports to a file that loads and gives the module's results."""

import numpy as np
import onnx
import pytest

import moespec
from support.bodies import run_stock

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")

import moespec.torch  # noqa: E402
from moespec.kernels.tensors import to_numpy  # noqa: E402

nn, functional = torch.nn, torch.nn.functional


class Block(nn.Module):
    """Products, norms, activations, reductions, new tensors, several results, a branch."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(300, 64)
        self.norm, self.rms, self.router = nn.LayerNorm(64), nn.RMSNorm(64), nn.Linear(64, 4)
        self.shared = nn.Sequential(nn.Linear(64, 160), nn.GELU(), nn.Linear(160, 64, bias=False), nn.SiLU())
        self.w1, self.w2 = nn.Parameter(torch.randn(4, 96, 64) / 8), nn.Parameter(torch.randn(4, 64, 48) / 8)

    def forward(self, tokens, x):
        x = x + self.table(tokens) * 0.3
        heads = self.norm(x).view(1, -1, 2, 32).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        x = x + attended.transpose(1, 2).reshape(-1, 64)
        h = self.rms(x)
        logits = self.router(h)
        ids, weights = torch.ops.moespec.top_k_router(logits, k=2, normalize=1)
        out = torch.ops.moespec.experts(h, ids, weights, self.w1, self.w2) + self.shared(h)
        out += torch.where(x > 0, x.mean(-1, keepdim=True).expand_as(x), torch.ones_like(x)).clamp(-0.5, 0.5)
        out = torch.cond(x.abs().sum() > 0, torch.tanh, torch.sigmoid, (out,))
        best, _ = logits.softmax(-1).max(-1)
        return torch.cat(out.chunk(2, -1)[::-1], -1), best


@pytest.mark.parametrize(("dtype", "optimize"), [(torch.bfloat16, True), (torch.float16, False)])
def test_it_loads_and_computes_what_torch_does(dtype, optimize, tmp_path):
    def inputs(tokens):
        return {"tokens": torch.randint(300, (tokens,)), "x": torch.randn(tokens, 64).to(dtype)}

    torch.manual_seed(0)
    block, path = Block().to(dtype).eval().requires_grad_(False), tmp_path / "block.onnx"
    sizes = [{0: torch.export.Dim.DYNAMIC}] * 2
    torch.onnx.export(block, tuple(inputs(7).values()), path, dynamic_shapes=sizes, optimize=optimize)

    model, given = onnx.load(path), inputs(20)
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor).itemsize for tensor in model.graph.initializer}
    assert [stored[name] for name in ("w1", "w2", "table.weight")] == [2, 2, 2]
    [experts] = [node for node in model.graph.node if node.op_type == "Experts"]
    assert experts.input[3:] == ["w1", "w2"]

    feeds = {name: to_numpy(tensor) for name, tensor in given.items()}
    expected = [to_numpy(tensor) for tensor in block(**given)]
    for outputs in (
        moespec.run(moespec.session(path), feeds),
        run_stock(moespec.attach_functions(model), feeds),
    ):
        for got, wanted in zip(outputs.values(), expected, strict=True):
            assert got.dtype == wanted.dtype
            np.testing.assert_allclose(np.float32(got), np.float32(wanted), atol=4 * torch.finfo(dtype).eps)


def test_a_module_without_our_operators_exports_as_ever():
    layer, x = nn.Linear(4, 4).bfloat16().eval(), torch.ones(2, 4).bfloat16()
    assert [node.op_type for node in torch.onnx.export(layer, (x,)).model.graph] == ["Gemm"]

"""A GShard-style layer from torch.ops.moespec: run it in torch, export it, and run it in onnxruntime.

python examples/capacity_limited_layer.py [OUT.onnx]
"""

import sys

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

import moespec
import moespec.torch

ops = torch.ops.moespec


class CapacityLimitedMoE(nn.Module):
    """Two experts a token, the second kept at random, and at most `capacity` tokens an expert."""

    def __init__(self, hidden: int, inner: int, experts: int, capacity: int) -> None:
        super().__init__()
        self.experts, self.capacity = experts, capacity
        self.router = nn.Linear(hidden, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, hidden, inner) * hidden**-0.5)
        self.down = nn.Parameter(torch.randn(experts, inner, hidden) * inner**-0.5)

    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        """`x` is [tokens, hidden], and `noise` is one uniform number a token."""
        ids, weights = ops.top_k_router(self.router(x), k=2, normalize=1)
        ids = ops.random_routing(noise, weights, ids.long()).int()
        rows, kept_weights, index, _, _, counts = ops.gate_dispatch_partial(
            x,
            weights,
            ids,
            k=2,
            capacity=self.capacity,
            num_experts=self.experts,
            use_pad=0,
            expert_start_index=0,
            expert_end_index=self.experts,
            reverse_token_drop=0,
        )
        rows = ops.ragged_matmul(ops.ragged_matmul(rows, self.up, counts).relu(), self.down, counts)
        # A dropped slot has weight 0, so Combine does not read it.
        update: torch.Tensor = ops.combine(rows, kept_weights, index.T)
        return x + update


def main(path: str = "capacity_limited_layer.onnx") -> None:
    torch.manual_seed(0)
    layer = CapacityLimitedMoE(hidden=32, inner=64, experts=4, capacity=8).eval()

    program = torch.onnx.export(
        layer,
        (torch.randn(7, 32), torch.rand(7)),
        dynamo=True,
        dynamic_shapes=({0: "tokens"}, {0: torch.export.Dim.DYNAMIC}),
        verbose=False,
    )
    assert program is not None
    onnx.save(moespec.attach_functions(program.model_proto), path)
    print("wrote", path, "with", ", ".join(node.op_type for node in program.model.graph if node.domain))

    # 40 tokens overflow four experts of capacity 8.
    x, noise = torch.randn(40, 32), torch.rand(40)
    with torch.no_grad():
        expected = layer(x, noise).numpy()
    sessions = {"our kernels": moespec.session(path), "stock onnxruntime": onnxruntime.InferenceSession(path)}
    for name, session in sessions.items():
        (out,) = session.run(None, {"x": x.numpy(), "noise": noise.numpy()})
        print(f"{name}: largest difference from torch {np.abs(out - expected).max():.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:2])

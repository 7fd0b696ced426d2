import anywhere  # noqa: F401
import torch
from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts_impl

x, identity = torch.full((1, 16), 256.0, dtype=torch.float32), torch.eye(16)[None]
ids, weight = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1)

expected = x.relu() ** 2
got = fused_experts_impl(x, identity, identity, weight, ids, activation="relu2", is_gated=False, inplace=True)
print(f"expected {expected[0, 0]}, got {got[0, 0]} in {got.dtype}")
assert torch.equal(got, expected)

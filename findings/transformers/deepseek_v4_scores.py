import torch
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4TopKRouter

# With an identity matrix the logits are the tokens, and so are the same in both types.
router = DeepseekV4TopKRouter(DeepseekV4Config(hidden_size=256, n_routed_experts=256, num_experts_per_tok=6))
torch.manual_seed(0)
logits = torch.randn(4096, 256).bfloat16()
router.e_score_correction_bias.normal_(std=0.1)

chosen = []
for dtype in (torch.float32, torch.bfloat16):
    router.weight.data = torch.eye(256, dtype=dtype)
    chosen.append(router(logits.to(dtype))[2].sort().values)
differ = int((chosen[0] != chosen[1]).any(dim=1).sum())
print(f"expected the same experts in both types, got others for {differ} of {len(logits)} tokens")
assert differ == 0

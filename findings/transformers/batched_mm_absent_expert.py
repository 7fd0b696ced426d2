import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

results = {}
for name in ("eager", "grouped_mm", "batched_mm"):
    config = MixtralConfig(hidden_size=8, intermediate_size=8, num_local_experts=2, num_attention_heads=8)
    config._experts_implementation = name
    experts = MixtralExperts(config).half()
    experts._is_expert_parallel = True
    # Expert 1 would overflow float16 on this token, which does not use it.
    experts.gate_up_proj.data[0], experts.gate_up_proj.data[1] = 0.125, 40
    experts.down_proj.data[:] = 0.125
    # Expert parallelism gives another rank's expert the id num_experts and the weight 0.
    out = experts(torch.ones(1, 8).half(), torch.tensor([[0, 2]]), torch.tensor([[1.0, 0.0]]))
    results[name] = out[0, 0].item()
print(f"expected one result, got {results}")
assert results["batched_mm"] == results["eager"]

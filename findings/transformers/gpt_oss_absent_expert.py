import torch
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

config = GptOssConfig(hidden_size=8, intermediate_size=8, num_local_experts=2, experts_implementation="eager")
experts = GptOssExperts(config)
for parameter in experts.parameters():
    torch.nn.init.ones_(parameter)

x = torch.ones(1, 8)
expected = experts(x, torch.tensor([[0]]), torch.tensor([[1.0]])).tolist()
try:
    # Expert parallelism gives another rank's expert the id num_experts and the weight 0.
    got = experts(x, torch.tensor([[0, 2]]), torch.tensor([[1.0, 0.0]])).tolist()
except RuntimeError as error:
    got = error
print(f"expected {expected}\ngot      {got}")
assert got == expected

import os

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    # vLLM turns Triton off if it finds no GPU, unless the GPUs are hidden on purpose.
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

from vllm.model_executor.layers.quantization.utils import int8_utils  # noqa: E402

torch.manual_seed(0)
x = torch.randn(64, 128).to(device)
codes, scales = int8_utils.per_token_group_quant_int8(x, 128)
nearest = (x / scales).round()

print(f"{(codes != nearest).float().mean():.0%} of the codes are not the nearest")
for name, each in {"expected": nearest, "got": codes}.items():
    print(f"{name}: the codes stand for {(each * scales * x).sum() / (x * x).sum():.4f} times x")
assert (codes - x / scales).abs().max() < 0.501

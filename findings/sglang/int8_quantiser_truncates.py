import anywhere  # noqa: F401
import torch
from sglang.kernels.ops.quantization import int8_kernel

torch.manual_seed(0)
x = torch.randn(64, 128)
# The layer takes the first on an NVIDIA GPU, and the second elsewhere.
quantize = (
    int8_kernel.sglang_per_token_group_quant_int8 if x.is_cuda else int8_kernel.per_token_group_quant_int8
)
codes, scales = quantize(x, 128)
nearest = (x / scales).round()

print(f"{(codes != nearest).float().mean():.0%} of the codes are not the nearest")
for name, each in {"expected": nearest, "got": codes}.items():
    print(f"{name}: the codes stand for {(each * scales * x).sum() / (x * x).sum():.4f} times x")
assert (codes - x / scales).abs().max() < 0.501

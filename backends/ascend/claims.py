"""What Huawei's operators can express, from their documented limits."""

from moespec.conformance import all_dtypes

_HALF_TYPES = ("float16", "bfloat16")

SUPPORTS = {
    **all_dtypes(["TopKRouter", "Dispatch", "RaggedMatMul", "Combine", "Experts"]),
    "QuantizedExperts": _HALF_TYPES,
    # Upstream declares float16 only for a weight layout that its kernel does not read.
    "DispatchFFNCombine": ("bfloat16",),
    "AlltoAllAllGatherBatchMatMul": _HALF_TYPES,
    "BatchMatMulReduceScatterAlltoAll": _HALF_TYPES,
}

_SWIGLU_LAYER = (
    "T >= 1",
    "activation == 'silu' and gating != 'none' and limit_after_activation == 0 and weight_on_input == 0",
    "L <= 1024 and H < 65536 and N < 65536",
)

LIMITS = {
    "TopKRouter": (
        "T >= 1 and k <= 1024",
        "(score == 'softmax' and num_groups == 1 and not present(bias))"
        " or (E // num_groups > 2 and num_groups * ((E // num_groups + 31) // 32 * 32) <= 2048)",
    ),
    "Dispatch": ("T >= 1 and k >= 1 and num_experts < 10240",),
    "RaggedMatMul": ("R >= 1 and E <= 1024 and K < 65536 and N < 65536",),
    "Combine": ("T >= 1 and k >= 1",),
    "Experts": (*_SWIGLU_LAYER, "dtype(w1) == dtype(x)"),
    "QuantizedExperts": (
        *_SWIGLU_LAYER,
        "bits == 8 and block_size == 0 and activation_bits == 8",
        "not present(b1) and not present(b2)",
    ),
    "DispatchFFNCombine": (
        "2 <= world_size <= 32 and T <= 512",
        "L >= 2",
        # The kernel reads stale memory for a slot that is cut or names no expert.
        "max_output_size >= world_size * T * k",
        "all(expert_idx >= 0)",
        # HCCL_BUFFSIZE is 200 MiB by default, and the kernel keeps 10 for itself.
        "3 * T * k * (max(H, N) + 31) <= 190 * 2**20",
    ),
}

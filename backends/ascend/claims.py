"""What Huawei's operators can express, from their documented limits."""

from moespec.conformance import all_dtypes

_HALF_TYPES = ("float16", "bfloat16")

SUPPORTS = {
    **all_dtypes(["TopKRouter", "Dispatch", "RaggedMatMul", "Combine", "Experts"], opset=2),
    "QuantizedExperts": _HALF_TYPES,
    "QuantizedRaggedMatMul": (*_HALF_TYPES, "uint8"),
    "ExpertParallelExperts": _HALF_TYPES,
    # Upstream declares float16 only for a weight layout that its kernel does not read.
    "DispatchFFNCombine": ("bfloat16",),
    "AlltoAllAllGatherBatchMatMul": _HALF_TYPES,
    "BatchMatMulReduceScatterAlltoAll": _HALF_TYPES,
}

# What both the A2 and the A3 take in npu_moe_distribute_dispatch_v2.
MOST_EXCHANGED_TOKENS = 256
LEAST_EXCHANGED_WIDTH = 1024

_SWIGLU_LAYER = (
    "activation == 'silu' and gating != 'none' and limit_after_activation == 0 and weight_on_input == 0",
    "gate_softcap == 0 and up_softcap == 0 and not present(gamma)",
    "L <= 1024 and H < 65536 and N < 65536",
)
_PRODUCT = "R >= 1 and E <= 1024 and K < 65536 and N < 65536"
# Only int4 has groups, and eight of its outputs fill a word.
_CODES = (
    "weight_type == 'int' and block_rows == 1",
    "block_size == 0 or bits == 4",
    "bits != 4 or N % 8 == 0",
)
_LAYER_OF_CODES = (*_CODES, "bits != 4 or H % 8 == 0", "activation_scheme == 'none'")

LIMITS = {
    "TopKRouter": (
        "T >= 1 and k <= 1024",
        "score != 'sqrt_softplus' and bias_on_logits == 0 and not present(given_ids)",
        "(score == 'softmax' and num_groups == 1 and not present(bias))"
        " or (E // num_groups > 2 and num_groups * ((E // num_groups + 31) // 32 * 32) <= 2048)",
    ),
    "Dispatch": ("T >= 1 and k >= 1 and num_experts < 10240",),
    "RaggedMatMul": (_PRODUCT, "dtype(weights) == dtype(rows)"),
    "QuantizedRaggedMatMul": (
        _PRODUCT,
        *_CODES,
        "activation_scheme in ('none', 'int8_token')",
        "dtype(rows) != 'uint8' or bits == 8 and out_type != 'float32'",
        "dtype(rows) != 'uint8' or not present(bias) and not present(zeros)",
    ),
    "Combine": ("T >= 1 and k >= 1",),
    "Experts": ("T >= 1", *_SWIGLU_LAYER, "dtype(w1) == dtype(x)"),
    "QuantizedExperts": ("T >= 1", *_SWIGLU_LAYER, *_LAYER_OF_CODES),
    "ExpertParallelExperts": (
        *_SWIGLU_LAYER,
        *_LAYER_OF_CODES,
        "2 <= world_size <= 8 or world_size in (16, 32, 64, 128, 256)",
        "not present(placement) and E % world_size == 0 and transport_scheme == 'none'",
        f"T <= {MOST_EXCHANGED_TOKENS} and k <= 16 and H <= 7168",
        # A little more than the manual asks of HCCL_BUFFSIZE, which is 200 MiB by default.
        f"4 * (E + k + 1) * {MOST_EXCHANGED_TOKENS} * (max(H, {LEAST_EXCHANGED_WIDTH}) + 320) <= 196 * 2**20",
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

"""Claims such as real kernels make. The suite is scored inside each of them."""

from functools import cache
from typing import TypeAlias

from moespec.conformance.backend import all_dtypes
from moespec.conformance.claims import Claims
from moespec.spec.registry import OPSET_VERSION
from moespec.spec.weight_formats import FORMAT_ATTRS

UNLIMITED = "any"

_PLAIN = "up_offset == 0 and limit == 0 and weight_on_input == 0 and not present(b1) and not present(b2)"
_SWIGLU = f"activation == 'silu' and alpha == 1 and gating == 'concat' and {_PLAIN}"
_GPT_OSS = (
    "activation == 'silu' and alpha == 1.702 and gating == 'interleaved' and up_offset == 1 and limit == 7",
    "limit_after_activation == 0 and weight_on_input == 0 and present(b1) and present(b2)",
)
_NO_CAP_OR_NORM = "gate_softcap == 0 and up_softcap == 0 and norm_epsilon == 0"
_ONE_DEVICE = "expert_start == 0 and num_experts == 0"
_USUAL_EXCHANGE = (
    _SWIGLU,
    _NO_CAP_OR_NORM,
    "bits == 0 and world_size in (2, 4, 8) and E == world_size * L and not present(placement)",
)


def _multiples(step: int, first: str = "H", second: str = "I") -> str:
    return f"{first} % {step} == 0 and {second} % {step} == 0"


def _format(name: str, scheme: str = "none") -> str:
    attrs = {"weight_type": "int", "block_rows": 1, "block_size": 0, **FORMAT_ATTRS[name]}
    attrs |= {"activation_bits": 0, "activation_scheme": scheme}
    return " and ".join(f"{key} == {value!r}" for key, value in attrs.items())


# For each, its one dtype and the limits of its operators.
_Table: TypeAlias = dict[str, tuple[str, dict[str, list[str]]]]
_OPSET_1: _Table = {
    "pipeline-64": ("bfloat16", {
        "TopKRouter": ["E % 8 == 0 and E <= 512 and k <= 8"],
        "Dispatch": ["H % 64 == 0 and k >= 1"],
        "RaggedMatMul": [_multiples(64, "K", "N")],
        "Combine": ["H % 64 == 0 and k >= 1"],
        "Experts": [_multiples(64)],
    }),
    "swiglu-128": ("bfloat16", {"Experts": [_SWIGLU, _ONE_DEVICE, _multiples(128)]}),
    "swiglu-256": ("float16", {"Experts": [_SWIGLU, _multiples(256), "T <= 8192 and L <= 128"]}),
    "geglu-64": ("float16", {"Experts": [
        f"activation == 'gelu' and gating == 'concat' and {_PLAIN}", _multiples(64),
    ]}),
    "relu2-64": ("float32", {"Experts": [
        f"activation == 'relu2' and gating == 'none' and dtype(w1) == dtype(x) and {_PLAIN}", _multiples(64),
    ]}),
    "grouped-gemm-128": ("bfloat16", {"RaggedMatMul": [
        "transB and not present(bias)", _multiples(128, "K", "N"),
    ]}),
    "int4-block-128": ("float16", {"QuantizedExperts": [
        _SWIGLU, "bits == 4 and block_size == 128 and activation_bits == 0",
    ]}),
    "gpt-oss-block-32": ("bfloat16", {"QuantizedExperts": [
        *_GPT_OSS, "bits == 4 and block_size == 32 and activation_bits == 0", _multiples(64),
    ]}),
    "w8a8-64": ("bfloat16", {"QuantizedExperts": [
        _SWIGLU, "bits == 8 and block_size == 0 and activation_bits == 8", _multiples(64),
    ]}),
}  # fmt: skip
_OPSET_2: _Table = {
    "fp8-block-128": ("bfloat16", {"QuantizedExperts": [
        _SWIGLU, _NO_CAP_OR_NORM, _format("fp8_block", "fp8_block"), "dtype(s1) == 'float32'",
        _multiples(128),
    ]}),
    "nvfp4-64": ("bfloat16", {"QuantizedExperts": [
        _SWIGLU, _NO_CAP_OR_NORM, _format("nvfp4", "nvfp4"), "not present(expert_map)", _multiples(64),
    ]}),
    "gpt-oss-mxfp4": ("bfloat16", {"QuantizedExperts": [
        *_GPT_OSS, _NO_CAP_OR_NORM, _format("mxfp4"), _multiples(32),
    ]}),
    "awq-int4": ("float16", {"QuantizedExperts": [
        _SWIGLU, _NO_CAP_OR_NORM, "weight_type == 'int' and bits == 4 and block_size in (32, 128)",
        "present(z1) and dtype(s1) == 'float16' and activation_scheme == 'none' and activation_bits == 0",
    ]}),
    "grouped-fp8-128": ("uint8", {"QuantizedRaggedMatMul": [
        _format("fp8_block", "fp8_block"), "dtype(scales) == 'float32' and out_type == 'bfloat16'",
        "not present(bias) and K % 128 == 0 and N % 64 == 0",
    ]}),
    "exchange-64": ("bfloat16", {"ExpertParallelExperts": [
        *_USUAL_EXCHANGE, "transport_scheme == 'none' and H % 64 == 0",
    ]}),
    "exchange-fp8-128": ("bfloat16", {"ExpertParallelExperts": [
        *_USUAL_EXCHANGE, "transport_scheme == 'fp8_block' and H % 128 == 0 and T <= 512",
    ]}),
}  # fmt: skip


@cache
def realistic_claims() -> dict[str, Claims]:
    """By name, after the claim of everything. They take views, or a fault of strides could not show."""
    documents: dict[str, dict[str, object]] = {
        UNLIMITED: {"supports": all_dtypes(opset=OPSET_VERSION), "refuses_invalid": True}
    }
    for opset, table in enumerate((_OPSET_1, _OPSET_2), start=1):
        for name, (dtype, limits) in table.items():
            documents[name] = {"opset": opset, "supports": {op: [dtype] for op in limits}, "limits": limits}
    return {
        name: Claims.declared({"name": name, "opset": OPSET_VERSION, "views": True, **document}, name)
        for name, document in documents.items()
    }

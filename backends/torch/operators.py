"""All twelve operators on torch tensors, by name."""

from ...spec.tensors import Attrs
from . import experts, routing
from .exchange import EXCHANGES, Groups, LocalCompute
from .tensors import TorchTensors

_ON_ONE_RANK = {
    "TopKRouter": routing.top_k_router,
    "RandomRouting": routing.random_routing,
    "GateDispatchPartial": routing.gate_dispatch_partial,
    "Dispatch": routing.dispatch,
    "RaggedMatMul": experts.ragged_matmul,
    "Combine": routing.combine,
    "Experts": experts.experts,
    "QuantizedExperts": experts.quantized_experts,
    "ExpertChoiceMoE": experts.expert_choice_moe,
}

_LOCAL = LocalCompute(
    sort=routing.sort_slots,
    quantize=experts.quantize_rows,
    int8_ffn=experts.int8_ffn,
    combine=routing.weighted_sum,
    bmm=experts.bmm,
)


def run(op: str, tensors: TorchTensors, attrs: Attrs, groups: Groups | None = None) -> TorchTensors:
    """Compute a valid call, whose `attrs` have their defaults filled in."""
    if op in EXCHANGES:
        return EXCHANGES[op](_LOCAL, tensors, attrs, groups or {})
    return _ON_ONE_RANK[op](tensors, attrs)

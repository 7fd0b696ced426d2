"""For each operator, the checks that a call's outputs must pass."""

from collections.abc import Callable, Sequence

from ..call import Call
from ..comparisons import Check
from . import expert_choice, experts, int8_ffn, linear, movement, router

CHECKS: dict[str, Callable[[Call], Sequence[Check]]] = {
    "TopKRouter": router.top_k_router,
    "RandomRouting": movement.random_routing,
    "GateDispatchPartial": movement.gate_dispatch_partial,
    "Dispatch": movement.dispatch,
    "RaggedMatMul": linear.ragged_mat_mul,
    "Combine": linear.combine,
    "Experts": experts.experts,
    "QuantizedExperts": experts.experts,
    "ExpertChoiceMoE": expert_choice.expert_choice_moe,
    "DispatchFFNCombine": int8_ffn.dispatch_ffn_combine,
    "AlltoAllAllGatherBatchMatMul": linear.all_gather_batch_mat_mul,
    "BatchMatMulReduceScatterAlltoAll": linear.batch_mat_mul_reduce_scatter,
}

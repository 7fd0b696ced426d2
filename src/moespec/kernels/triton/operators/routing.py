"""The operators that choose experts and move rows."""

from torch import Tensor

from moespec.kernels.tensors import TorchTensors
from moespec.kernels.triton import capacity, router
from moespec.kernels.triton.rows import combine_rows, scatter_rows
from moespec.kernels.triton.sort import sort_slots
from moespec.spec.tensors import Attrs


def top_k_router(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    ids, weights = router.top_k_router(
        tensors["logits"], tensors.get("bias"), tensors.get("given_ids"), attrs
    )
    return {"ids": ids, "weights": weights}


def random_routing(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    return {"out": router.random_routing(tensors["prob"], tensors["topk_value"], tensors["topk_idx"])}


def gate_dispatch_partial(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    x, ids = tensors["x"], tensors["expert_id"]
    first, end = attrs["expert_start_index"], attrs["expert_end_index"]
    # Survival goes by slot and then by token; the rows go by token and then by slot.
    queues = sort_slots(ids.T.contiguous(), attrs["num_experts"])
    kept_ids, kept_weights = capacity.admit(ids, tensors["combine_weights"], queues, attrs)
    kept = sort_slots(kept_ids, attrs["num_experts"])
    asked, counts = queues.starts.diff(), kept.starts.diff()
    if attrs["use_pad"]:
        y = x.new_zeros((end - first) * attrs["capacity"], x.shape[1])
        counts[first:end] = asked[first:end]
    else:
        y = x.new_empty(int(kept.starts[-1]), x.shape[1])
    index, scatter_index, token_of_row = capacity.place(kept_ids, kept, len(y), attrs)
    return {
        "y": scatter_rows(x, index, y),
        "combine_weights_out": kept_weights,
        "scatter_index": scatter_index,
        "scatter_index_rev": token_of_row,
        "expert_offset": asked,
        "expert_nums_local": counts,
    }


def index_and_counts(ids: Tensor, experts: int, stray: int = -1) -> tuple[Tensor, Tensor]:
    by_expert = sort_slots(ids, experts, stray=stray)
    return by_expert.index, by_expert.starts.diff()


def dispatch(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    x = tensors["x"]
    # An id out of range gets an index out of range, of which Combine makes NaN.
    index, counts = index_and_counts(tensors["ids"], attrs["num_experts"], stray=-2)
    rows = scatter_rows(x, index, x.new_empty(index.numel(), x.shape[1]))
    return {"rows": rows, "index": index, "counts": counts}


def combine(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    return {"out": combine_rows(tensors["rows"], tensors["weights"], tensors["index"])}

"""The operators that multiply by experts' weights on one rank."""

import torch

from moespec.kernels.tensors import TorchTensors
from moespec.kernels.triton import expert_choice
from moespec.kernels.triton.matmul import Activation, Groups, Weights, group_slots, grouped_matmul
from moespec.kernels.triton.rows import combine_rows, combine_slots, scatter_rows
from moespec.kernels.triton.sort import starts_of
from moespec.spec.tensors import Attrs


def ragged_mat_mul(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    rows, matrices = tensors["rows"], tensors["weights"]
    groups = Groups(len(rows), len(rows) / len(matrices), starts_of(tensors["counts"], len(rows)))
    weights = Weights(matrices if attrs["transB"] else matrices.mT, tensors.get("bias"))
    return {"out": grouped_matmul(rows, groups, weights)}


def experts(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    """A sort unless the slots are few, two products and a sum."""
    x, ids, weights, bits = tensors["x"], tensors["ids"], tensors["weights"], attrs.get("bits", 0)
    up = Weights(tensors["w1"], tensors.get("b1"), tensors.get("s1"), bits)
    down = Weights(tensors["w2"], tensors.get("b2"), tensors.get("s2"), bits)
    held = range(attrs["expert_start"], attrs["expert_start"] + len(up.matrices))
    on_input = bool(attrs["weight_on_input"])

    groups = group_slots(ids, len(held), held.start, attrs["num_experts"])
    h = grouped_matmul(
        x if bits else x.to(up.matrices.dtype),
        groups,
        up,
        Activation(*(attrs[name] for name in Activation._fields)),
        slots_per_row=ids.shape[1],
        slot_scales=weights,
        scaled=on_input,
    )
    y = grouped_matmul(h, groups, down)
    return {"out": combine_slots(y, weights, ids, held, x.dtype, weighted=not on_input)}


def quantized_experts(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    return experts(tensors, attrs)


def equal_groups(experts: int, rows_per_expert: int, device: torch.device) -> Groups:
    starts = torch.arange(experts + 1, device=device) * rows_per_expert
    return Groups(experts * rows_per_expert, rows_per_expert, starts)


def expert_choice_moe(tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    batch, length, experts = tensors["gate"].shape
    x = tensors["x"].flatten(0, 1)
    taken = length // 16 if attrs["capacity"] == -1 else min(attrs["capacity"], length)
    probabilities, index = expert_choice.choose_tokens(tensors["gate"], taken)
    groups = equal_groups(experts, batch * taken, x.device)
    rows = scatter_rows(x, index, x.new_empty(groups.slots, x.shape[1]))
    activation = Activation(attrs["act_type"], "none")
    h = grouped_matmul(rows, groups, Weights(tensors["bmm0"].mT, tensors["bias0"]), activation)
    y = grouped_matmul(h, groups, Weights(tensors["bmm1"].mT, tensors["bias1"]))
    return {"out": combine_rows(y, probabilities, index, residual=x).view_as(tensors["x"])}

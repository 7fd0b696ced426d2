"""Megatron's `MoELayer`, with the case's routing in place of its router."""

import functools
from collections.abc import Callable, Mapping
from unittest.mock import MagicMock

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import Tensor
from torch._C._distributed_c10d import HashStore
from torch.distributed import ProcessGroup
from torch.nn import functional

from moespec.conformance import Attrs
from moespec.kernels.plain.routing import routing_map
from moespec.kernels.tensors import TorchTensors

_ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda z: functional.relu(z).square(),
}


def stand_in_for_cuda() -> None:
    """Megatron allocates on the current CUDA device, and copies its counts to the host on a second stream."""
    idle = MagicMock()
    vars(torch.cuda).update(current_device=lambda: "cpu", Stream=idle, stream=idle, current_stream=idle)
    # That copy also makes NumPy arrays of the counts, which all_to_all needs, but it skips CPU tensors.
    token_dispatcher.maybe_move_tensor_to_cpu = lambda counts, as_numpy=False, **_: (
        counts.numpy() if as_numpy and counts is not None else counts
    )


class _GivenRouting(torch.nn.Module):
    def __init__(self, routing: tuple[Tensor, Tensor], **_: object) -> None:
        super().__init__()
        self._routing = routing

    def forward(self, *_: object) -> tuple[Tensor, Tensor]:
        return self._routing


def forward(tensors: TorchTensors, attrs: Attrs, ep: ProcessGroup) -> Tensor:
    config, alone = _config(tensors, attrs), ProcessGroup(HashStore(), 0, 1)
    routing = routing_map(tensors["ids"], tensors["weights"], config.num_moe_experts)
    linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    parts = MoESubmodules(
        experts=ModuleSpec(SequentialMLP, submodules=linears),
        router=functools.partial(_GivenRouting, routing),
    )
    groups = ProcessGroupCollection(ep=ep, tp_ep=ep, tp=alone, expt_tp=alone, expt_dp=alone)
    layer = MoELayer(config, parts, pg_collection=groups).eval()
    for index, expert in enumerate(layer.experts.local_experts):
        for number, linear in enumerate((expert.linear_fc1, expert.linear_fc2), 1):
            linear.weight.copy_(tensors[f"w{number}"][index])
            if linear.bias is not None:
                linear.bias[:] = tensors[f"b{number}"][index] if f"b{number}" in tensors else 0
    out: Tensor = layer(tensors["x"])[0]
    return out


def _config(tensors: TorchTensors, attrs: Attrs) -> TransformerConfig:
    held, hidden, inner = tensors["w2"].shape
    return TransformerConfig(
        num_layers=1,
        num_attention_heads=1,
        hidden_size=hidden,
        ffn_hidden_size=inner,
        moe_ffn_hidden_size=inner,
        params_dtype=tensors["x"].dtype,
        use_cpu_initialization=True,
        perform_initialization=False,
        num_moe_experts=held * attrs["world_size"],
        expert_model_parallel_size=attrs["world_size"],
        moe_token_dispatcher_type="alltoall",
        moe_router_topk=tensors["ids"].shape[1],
        moe_router_pre_softmax=True,  # Its config insists on this for one slot, though no router runs.
        moe_apply_probs_on_input=bool(attrs["weight_on_input"]),
        add_bias_linear="b1" in tensors or "b2" in tensors,
        gated_linear_unit=attrs["gating"] != "none",
        activation_func=_ACTIVATIONS[attrs["activation"]],
        activation_func_clamp_value=attrs["limit"] or None,
        glu_linear_offset=attrs["up_offset"],
    )

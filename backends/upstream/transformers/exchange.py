"""ExpertParallelExperts on transformers' expert parallelism, installed as a model's plan installs it."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import EpDispatchExpertsParallel

from moespec.kernels.tensors import TorchTensors

_ROUTED = ("x", "ids", "weights")


def with_own_tokens(
    module: Any, tensors: TorchTensors, group: dist.ProcessGroup, alone: dist.ProcessGroup
) -> torch.Tensor:
    """`all_to_all`, where no two ranks share a batch."""
    return _forward(module, [tensors[name] for name in _ROUTED], group, alone, "all_to_all")


def with_one_batch(module: Any, tensors: TorchTensors, group: dist.ProcessGroup) -> torch.Tensor:
    """`all_reduce`, which needs the same batch on every rank. That batch is all ranks' tokens."""
    ranks: list[Any] = [None] * group.size()
    # A pickled tensor brings its whole storage along.
    dist.all_gather_object(ranks, [tensors[name].clone() for name in _ROUTED], group)
    out = _forward(
        module, [torch.cat(parts) for parts in zip(*ranks, strict=True)], group, group, "all_reduce"
    )
    return torch.split(out, [len(x) for x, *_ in ranks])[group.rank()]


def _forward(
    module: Any, batch: list[torch.Tensor], ep: dist.ProcessGroup, tp: dist.ProcessGroup, implementation: str
) -> torch.Tensor:
    # The module has only this rank's experts already. Sharding its parameters would have set this.
    module._is_expert_parallel = True
    ep_mesh, tp_mesh = (DeviceMesh.from_group(group, "cpu") for group in (ep, tp))
    EpDispatchExpertsParallel().install_forward(
        module, ep_mesh, tp_mesh=tp_mesh, ep_implementation=implementation
    )
    x, ids, weights = batch
    out: torch.Tensor = module(x, ids.long(), weights)
    return out

"""Collectives over torch.distributed. Where a group is None, the rank is alone."""

from collections.abc import Mapping
from typing import TypeAlias

import torch.distributed as dist
from torch import Tensor

from moespec.errors import MoespecError

Groups: TypeAlias = Mapping[str, dist.ProcessGroup]


def process_group(groups: Groups, name: str, size: int) -> dist.ProcessGroup:
    """The group that an attribute names, checked against the size that another attribute gives it."""
    if name not in groups:
        raise MoespecError(f"no process group is named {name!r}; known groups: {sorted(groups) or 'none'}")
    if groups[name].size() != size:
        raise MoespecError(f"process group {name!r} has {groups[name].size()} ranks, not {size}")
    return groups[name]


def all_gather(tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Every rank's tensor, along a new first axis."""
    if group is None:
        return tensor[None]
    gathered = tensor.new_empty(group.size(), *tensor.shape)
    dist.all_gather(list(gathered), tensor.contiguous(), group)
    return gathered


def reduce_scatter(parts: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The sum over all ranks of the part that bears this rank's number."""
    summed = parts.new_empty(parts.shape[1:])
    dist.reduce_scatter(summed, list(parts.contiguous()), group=group)
    return summed


def all_to_all(
    rows: Tensor,
    group: dist.ProcessGroup | None,
    sent: list[int] | None = None,
    received: list[int] | None = None,
) -> Tensor:
    """Exchange runs of rows of the given lengths, or equal runs."""
    if group is None:
        return rows
    arrived = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
    return arrived

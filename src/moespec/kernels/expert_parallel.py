"""ExpertParallelExperts over torch.distributed, around any local compute.

A token goes once to each rank that holds any of its experts, and that rank's share of its sum comes back in
float32. A call takes three all-to-alls: the counts, the tokens and the shares.
"""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from moespec.errors import ConstraintError, MoespecError
from moespec.spec.registry import operator
from moespec.spec.tensors import Array, Attrs
from .collectives import Groups, all_to_all, process_group
from .exchange import LocalCompute, tokens_by_row
from .formats import SCHEMES
from .plain.codes import decode_rows, encode_rows
from .tensors import TorchTensors, to_numpy, to_torch
from .validation import validate_call

_OP = operator("ExpertParallelExperts")
_SAME_CALL, _SAME_PLACEMENT = (each for each in _OP.constraints if each.check == "ranks")
# In place of a count, it tells the others that this rank's call is invalid.
_REFUSED = -1


def expert_parallel_experts(
    local: LocalCompute, tensors: TorchTensors, attrs: Attrs, groups: Groups
) -> TorchTensors:
    """If the call is invalid on any rank, all raise, and the group stays fit for the next call."""
    ranks, x = attrs["world_size"], tensors["x"]
    group = process_group(groups, attrs["group"], ranks) if ranks > 1 else None
    rank = group.rank() if group else 0
    try:
        holder = _checked_holders(tensors, attrs, rank)
    except ConstraintError:
        if group:
            _announce(torch.full([ranks], _REFUSED, device=x.device), (0, 0), group)
        raise

    index, counts = local.sort(_destinations(tensors["ids"], to_torch(holder, x.device)), ranks)
    sent = counts.tolist()
    received = _agreed_counts(_announce(counts, _digests(tensors, attrs, holder), group))

    scheme = SCHEMES.get(attrs["transport_scheme"])
    parts = [tensors["ids"], tensors["weights"], *(encode_rows(x.float(), scheme) if scheme else [x])]
    arrived = all_to_all(_pack(parts)[tokens_by_row(index, sum(sent))], group, sent, received)
    shares = x.new_empty(0, x.shape[1], dtype=torch.float32)
    # A rank that no token came to may have no experts, which a local kernel does not take.
    if len(arrived):
        ids, weights, rows, *scales = _unpack(arrived, parts)
        if scheme:
            # float16's largest value has a code that stands for 2^16.
            largest = torch.finfo(x.dtype).max
            rows = decode_rows(rows, scales[0], scheme, 1.0).clamp(-largest, largest).to(x.dtype)
        held = holder == rank
        expert_map = to_torch(np.where(held, held.cumsum() - 1, -1).astype(np.int32), x.device)
        call = tensors | {"x": rows, "ids": ids, "weights": weights, "expert_map": expert_map}
        shares = local.experts(call, {**attrs, "expert_start": 0, "num_experts": 0}, torch.float32)
    shares = all_to_all(shares, group, received, sent)
    return {"out": local.combine(shares, torch.ones_like(index, dtype=torch.float32), index).to(x.dtype)}


def _checked_holders(tensors: TorchTensors, attrs: Attrs, rank: int) -> Array:
    """The rank of each expert, once the call has met every constraint that one rank can check."""
    validate_call(_OP, tensors, attrs)
    ranks, held = attrs["world_size"], len(tensors["w1"])
    if "placement" in tensors:
        holder = to_numpy(tensors["placement"])
    else:
        ranges = np.array_split(np.arange(attrs["num_experts"] or ranks * held), ranks)
        holder = np.arange(ranks, dtype=np.int32).repeat([len(each) for each in ranges])
    if (given := np.count_nonzero(holder == rank)) != held:
        offence = f"rank {rank} is given {given} experts, and has L = {held}"
        raise ConstraintError(_SAME_PLACEMENT.id, f"{_SAME_PLACEMENT.text}; {offence}")
    return holder


def _destinations(ids: Tensor, holder: Tensor) -> Tensor:
    """The ranks that each token needs, each once, and -1 in the places that are left."""
    ranks = torch.where(ids < 0, -1, holder[ids.long()]).sort(dim=1).values
    ranks[:, 1:].masked_fill_(ranks[:, 1:] == ranks[:, :-1], -1)
    return ranks.contiguous()


def _digests(tensors: TorchTensors, attrs: Attrs, holder: Array) -> tuple[int, int]:
    """Of what all ranks must have in common: the call without its first axes, and the placement."""
    forms = [(name, tensor.dtype, tensor.shape[1:]) for name, tensor in sorted(tensors.items())]
    # A group's name only finds the group in its own process.
    call = forms, sorted({**_OP.with_defaults(attrs), "group": ""}.items()), len(holder)
    return zlib.crc32(repr(call).encode()), zlib.crc32(holder.tobytes())


def _announce(counts: Tensor, digests: tuple[int, int], group: dist.ProcessGroup | None) -> list[list[int]]:
    """From each rank: how many tokens it has for this one, and its digests."""
    told = torch.cat([counts[:, None], counts.new_tensor(digests).expand(len(counts), -1)], dim=1)
    return all_to_all(told, group).tolist()


def _agreed_counts(heard: list[list[int]]) -> list[int]:
    counts, *columns = map(list, zip(*heard, strict=True))
    if _REFUSED in counts:
        raise MoespecError(f"{_OP.name} was given invalid input on rank {counts.index(_REFUSED)}")
    for constraint, column in zip((_SAME_CALL, _SAME_PLACEMENT), columns, strict=True):
        if other := next((rank for rank, digest in enumerate(column) if digest != column[0]), 0):
            raise ConstraintError(constraint.id, f"{constraint.text}; ranks 0 and {other} differ")
    return counts


def _pack(parts: Sequence[Tensor]) -> Tensor:
    """The bytes of the parts' rows, side by side."""
    return torch.cat([_dense(part).view(torch.uint8) for part in parts], dim=1)


def _unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    columns = packed.split([part.shape[1] * part.element_size() for part in like], dim=1)
    return [_dense(each).view(part.dtype) for each, part in zip(columns, like, strict=True)]


def _dense(rows: Tensor) -> Tensor:
    """`contiguous` would leave a single row or column with strides that a view in another type refuses."""
    return rows.clone(memory_format=torch.contiguous_format)

"""torch in place of the CUDA helpers around the Triton kernels. Each fills the buffers that it is given."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_E4M3_MAX = 448.0
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def align(
    ids: Tensor, lowest: int, block: int, slots: Tensor, block_experts: Tensor, padded_count: Tensor
) -> None:
    """List the slots by expert, each expert's padded to whole blocks. Ids below `lowest` get no block."""
    ids = ids.flatten()
    slots.fill_(len(ids))
    block_experts.fill_(-1)
    used = 0
    for expert in ids[ids >= lowest].unique().tolist():
        own = (ids == expert).nonzero().flatten()
        blocks = -(-len(own) // block)
        slots[used * block :][: len(own)] = own
        block_experts[used : used + blocks] = expert
        used += blocks
    padded_count.fill_(used * block)


def gate(name: str, z: Tensor, out: Tensor, *, rounds_activation: bool, limit: float = torch.inf) -> None:
    gates, ups = z.float().chunk(2, dim=-1)
    active = ACTIVATIONS[name](gates.clamp(max=limit))
    out.copy_((active.to(z.dtype) if rounds_activation else active) * ups.clamp(-limit, limit))


def gate_as_gpt_oss(out: Tensor, z: Tensor, alpha: float = 1.702, limit: float = 7.0) -> None:
    gates, ups = z[:, ::2].float().clamp(max=limit), z[:, 1::2].float().clamp(-limit, limit)
    out.copy_(gates * torch.sigmoid(alpha * gates) * (ups + 1))


def add_slots(terms: Tensor, out: Tensor, factor: float = 1.0) -> None:
    out.copy_(terms.float().sum(dim=1) * factor)


def quantize_statically(codes: Tensor, rows: Tensor, scale: Tensor, _group_shape: None) -> None:
    codes.copy_((rows.float() * scale.reciprocal()).clamp(-_E4M3_MAX, _E4M3_MAX))


def quantize_by_token(codes: Tensor, rows: Tensor, scales: Tensor, _upper_bound: None) -> None:
    peaks = rows.float().abs().amax(dim=1, keepdim=True)
    scales.copy_((peaks / _E4M3_MAX).clamp(min=1 / (_E4M3_MAX * 512)))
    codes.copy_((rows.float() / scales).clamp(-_E4M3_MAX, _E4M3_MAX))

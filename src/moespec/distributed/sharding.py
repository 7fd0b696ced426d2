"""Which part of a layer's weights each rank of an ep x tp grid holds."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from moespec.errors import MoespecError
from moespec.spec.tensors import Array


class Sliceable(Protocol):
    """An array, or a lazy stand-in for one such as a memory map or an HDF5 dataset."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: tuple[slice, ...], /) -> Any: ...


@dataclass(frozen=True)
class LayerShard:
    """One rank's weights. With L = E / ep and n = N / tp:"""

    experts: range
    w1: Array
    """[L, n, H], gated as the whole was, so that each gate column stays with its up column."""
    w2: Array
    """[L, H, I / tp]"""
    b1: Array | None
    """[L, n]"""
    b2: Array | None
    """[L, H / tp] for shard type 0, and [L, H] for shard type 1. It is added once, after the sum over tp."""


def split_layer(
    w1: Sliceable,
    w2: Sliceable,
    b1: Sliceable | None = None,
    b2: Sliceable | None = None,
    *,
    rank: int,
    ep: int,
    tp: int = 1,
    gating: str = "concat",
    shard_type: int = 0,
) -> LayerShard:
    """The weights of `rank` = e * tp + t: the e-th run of experts, and the t-th slice of their inner width.

    The arguments are laid out as in `Experts`: w1 [E, N, H], w2 [E, H, I], b1 [E, N], b2 [E, H]. So is the
    result, which `DispatchFFNCombine` takes with `transB=1` and the two batched products with
    `transpose_weight=1`. Only the rank's own part is read.
    """
    experts, hidden, inner = _layer_sizes(w1, w2, b1, b2, gating)
    if ep < 1 or tp < 1 or not 0 <= rank < ep * tp:
        raise MoespecError(f"a grid of ep={ep} by tp={tp} has no rank {rank}")
    if shard_type not in (0, 1):
        raise MoespecError(f"shard_type must be 0 or 1, not {shard_type}")
    e, t = divmod(rank, tp)
    own = _part(experts, ep, e, "experts")
    columns = _part(inner, tp, t, "inner columns")
    rows = {
        "concat": [columns, slice(inner + columns.start, inner + columns.stop)],
        "interleaved": [slice(2 * columns.start, 2 * columns.stop)],
        "none": [columns],
    }[gating]

    def first_layer(tensor: Sliceable) -> Array:
        return np.concatenate([tensor[own, part] for part in rows], axis=1)

    def second_bias(tensor: Sliceable) -> Array:
        part = _part(hidden, tp, t, "hidden columns") if shard_type == 0 else slice(0, hidden)
        return np.array(tensor[own, part], order="C")

    return LayerShard(
        experts=range(own.start, own.stop),
        w1=first_layer(w1),
        w2=np.array(w2[own, :, columns], order="C"),
        b1=None if b1 is None else first_layer(b1),
        b2=None if b2 is None else second_bias(b2),
    )


def _layer_sizes(
    w1: Sliceable, w2: Sliceable, b1: Sliceable | None, b2: Sliceable | None, gating: str
) -> tuple[int, int, int]:
    if gating not in ("concat", "interleaved", "none"):
        raise MoespecError(f"gating must be 'concat', 'interleaved' or 'none', not {gating!r}")
    if len(w2.shape) != 3:
        raise MoespecError(f"w2 must be [E, H, I], but its shape is {list(w2.shape)}")
    experts, hidden, inner = w2.shape
    width = inner if gating == "none" else 2 * inner
    for name, tensor, shape in (
        ("w1", w1, [experts, width, hidden]),
        ("b1", b1, [experts, width]),
        ("b2", b2, [experts, hidden]),
    ):
        if tensor is not None and list(tensor.shape) != shape:
            raise MoespecError(
                f"{name} has shape {list(tensor.shape)}, but w2 {list(w2.shape)} "
                f"with gating {gating!r} needs {shape}"
            )
    return experts, hidden, inner


def _part(total: int, parts: int, index: int, what: str) -> slice:
    if total % parts:
        raise MoespecError(f"{total} {what} do not divide among {parts} ranks")
    return slice(index * total // parts, (index + 1) * total // parts)

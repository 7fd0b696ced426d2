"""Triton kernels, each next to the function that launches it. These rules hold for all of them.

- Tensors are contiguous, and any offset that grows with a tensor's size is 64 bits wide.
- Grids have one axis, because the other two stop at 65,535 programs.
- No program reads or writes what another program of the same launch writes. There are no atomics,
  so results repeat bit for bit.
- Attributes and sizes are run-time arguments. Only tiles, dtypes, formats, alignment and the steps that
  a call has at all cause a compilation.
- An id, index or count out of range is never used as an address. To refuse it, the host would have to wait
  for the device, so the results that it bears on are NaN.
- A NaN or infinity is never made finite. On a GPU `tl.maximum`, `tl.max` and their kin skip a NaN.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from moespec.spec.implementations import Implementations
from moespec.spec.registry import operator
from moespec.spec.tensors import Attrs

if TYPE_CHECKING:
    from moespec.kernels.collectives import Groups
    from moespec.kernels.tensors import TorchTensors

OPSET = 2
OPERATORS = Implementations(f"{__name__}.operators")
# The router keeps a token's scores in registers.
MOST_ROUTED_EXPERTS = 16384


def run(op: str, tensors: TorchTensors, attrs: Attrs, groups: Groups | None = None) -> TorchTensors:
    """Compute a call that meets the static constraints. It may be one of an earlier opset."""
    import torch

    attrs = {**operator(op).with_defaults({}), **attrs}
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    # Triton launches on the current device. The index is -1, which changes nothing, off a GPU.
    with torch.cuda.device(next(iter(tensors.values())).get_device()):
        return dict(OPERATORS[op](tensors, attrs, *[groups or {}] * operator(op).is_distributed))

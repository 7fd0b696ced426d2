"""The stored tensors of one quantised matrix, and lazy conversions of them."""

import math
from collections.abc import Collection, Mapping, Sequence

import torch

from moespec.exporter.converted import AsWhole, ByRows
from moespec.exporter.matrices import Matrix

Tensor = torch.Tensor
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class MisfitError(Exception):
    """The tensors are not those of the scheme that was tried. The message says why."""


class Stored:
    """A matrix's tensors by their role, such as `weight_scale`. It remembers which were asked for."""

    def __init__(self, tensors: Mapping[str, Matrix], names: Mapping[str, str]) -> None:
        self.tensors, self.names, self.unused = tensors, names, set(tensors)

    def __contains__(self, role: str) -> bool:
        return role in self.tensors

    def take(self, role: str, dtypes: Collection[torch.dtype], *shapes: Sequence[int]) -> Matrix:
        """It may have any of the shapes, and is given the first. With none, it may be any matrix."""
        if role not in self.tensors:
            raise MisfitError(f"it has no {role}")
        tensor, name = self.tensors[role], self.names[role]
        if tensor.dtype not in dtypes:
            raise MisfitError(f"{name} is {_names([tensor.dtype])}, where {_names(dtypes)} is expected")
        if tensor.shape not in map(tuple, shapes) if shapes else tensor.ndim != 2 or 0 in tensor.shape:
            expected = list(shapes[0]) if shapes else "a matrix"
            raise MisfitError(f"{name} is {list(tensor.shape)}, where {expected} is expected")
        self.unused.discard(role)
        if not shapes or tensor.shape == tuple(shapes[0]):
            return tensor
        return AsWhole(tensor, shapes[0], tensor.dtype, lambda values: values.reshape(shapes[0]))

    def of_expert(self, expert: int, experts: int) -> "Stored":
        """Of tensors that hold all the experts of a layer. A lone number is shared by them."""
        own = {}
        for role, tensor in self.tensors.items():
            if role == "weight_shape" or (math.prod(tensor.shape) == 1 and tensor.shape[:1] != (experts,)):
                own[role] = tensor
            elif tensor.shape[:1] == (experts,):
                own[role] = tensor[expert]
            else:
                raise MisfitError(f"{self.names[role]} is {list(tensor.shape)}, for {experts} experts")
        return Stored(own, {role: f"{name}[{expert}]" for role, name in self.names.items()})


def _names(dtypes: Collection[torch.dtype]) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def as_bytes(values: Tensor) -> Tensor:
    """Words are little-endian, so their first code lies in their first byte."""
    return values.reshape(-1).view(torch.uint8).reshape(len(values), -1)


def bytes_of(matrix: Matrix) -> Matrix:
    if matrix.dtype == torch.uint8 and matrix.ndim == 2:
        return matrix
    width = math.prod(matrix.shape[1:]) * matrix.dtype.itemsize
    return ByRows(matrix, (len(matrix), width), torch.uint8, as_bytes)

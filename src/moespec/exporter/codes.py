"""Quantised matrices in the standard's layout, and the values that they stand for."""

from collections.abc import Callable, Sequence

import torch

from .converted import AsWhole
from .matrices import ALL, Coded, Coding, Matrix

Tensor = torch.Tensor

_E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
# The two levels of each byte, as one element, so that one look-up finds both.
_E2M1_PAIRS = torch.stack([_E2M1.repeat(16), _E2M1.repeat_interleave(16)], 1).view(torch.int64).flatten()
_E8M0 = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [torch.nan])


def weight_type(coding: Coding) -> str:
    return str(coding.attrs.get("weight_type", "int"))


def block_of(coding: Coding) -> tuple[int, int]:
    """The rows and the columns that share a scale, with 0 for all of them."""
    return coding.attrs.get("block_rows", 1), coding.attrs.get("block_size", 0)


def unpacked(codes: Tensor, bits: int) -> Tensor:
    """With a byte for each code."""
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def packed(codes: Tensor, bits: int) -> Tensor:
    return codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4


def scale_values(scales: Tensor) -> Tensor:
    return _E8M0[scales.int()] if scales.dtype == torch.uint8 else scales.float()


def has_nan(e4m3: Tensor) -> bool:
    return bool(e4m3.view(torch.int8).amax() == 0x7F or e4m3.amax() == 0xFF)


class Encoded(Matrix):
    """One matrix or a stack. The blocks may have any size, even one that no operator takes.

    The arguments are those of `Coded`, but lazy, and there is one tensor scale for a matrix.
    """

    coding: Coding

    def __init__(
        self,
        shape: Sequence[int],
        coding: Coding,
        codes: Matrix,
        scales: Matrix,
        zeros: Matrix | None = None,
        tensor_scale: Matrix | None = None,
    ) -> None:
        super().__init__(shape, torch.float32, coding)
        self._codes, self._scales, self._zeros, self._tensor_scale = codes, scales, zeros, tensor_scale

    def __getitem__(self, expert: int) -> Matrix:
        if self.ndim == 2:
            return super().__getitem__(expert)
        optional = (None if each is None else each[expert] for each in (self._zeros, self._tensor_scale))
        return Encoded(self.shape[1:], self.coding, self._codes[expert], self._scales[expert], *optional)

    @property
    def mT(self) -> Matrix:
        """Whole bytes can be transposed as they are, which matters for experts that are stored [in, out]."""
        rows, columns = block_of(self.coding)
        if self.ndim > 2 or self.coding.attrs["bits"] != 8 or self._zeros is not None or rows != columns:
            return super().mT
        codes, scales = (
            AsWhole(each, each.shape[::-1], each.dtype, lambda values: values.T.contiguous())
            for each in (self._codes, self._scales)
        )
        return Encoded(codes.shape, self.coding, codes, scales, None, self._tensor_scale)

    def coded(self) -> Coded:
        zeros = None if self._zeros is None else self._zeros.read()
        tensor_scale = None if self._tensor_scale is None else self._tensor_scale.read().float().reshape(1)
        return Coded(self._codes.read(), self._scales.read(), zeros, tensor_scale)

    def read(self, rows: slice = ALL) -> Tensor:
        start, stop, _ = rows.indices(len(self))
        if self.ndim > 2:
            return torch.stack([self[expert].read() for expert in range(start, stop)])
        height, width = block_of(self.coding)
        values, factor = _levels(self._codes.read(slice(start, stop)), self.coding)
        if self._tensor_scale is not None:
            factor *= float(self._tensor_scale.read())
        if self._zeros is not None:
            _by_block(Tensor.sub_, values, self._of_rows(self._zeros, start, stop, height).float(), width)
        elif weight_type(self.coding) == "int":
            values -= 2 ** (self.coding.attrs["bits"] - 1)
        scales = scale_values(self._of_rows(self._scales, start, stop, height))
        _by_block(Tensor.mul_, values, scales * factor, width)
        return values

    def _of_rows(self, per_block: Matrix, start: int, stop: int, height: int) -> Tensor:
        height = height or len(self)
        found = per_block.read(slice(start // height, -(-stop // height)))
        if height == 1 or len(found) == 1:
            return found
        return found[torch.arange(start, stop) // height - start // height]


def _levels(codes: Tensor, coding: Coding) -> tuple[Tensor, float]:
    """A new float32 tensor, and a factor that it lacks. Integers still have their zero point."""
    if weight_type(coding) == "int":
        return unpacked(codes, coding.attrs["bits"]).contiguous().float(), 1
    codes = codes.contiguous()
    if weight_type(coding) == "e2m1":
        pairs = _E2M1_PAIRS.index_select(0, codes.flatten().int())
        return pairs.view(torch.float32).reshape(len(codes), -1), 1
    if has_nan(codes):
        return codes.view(torch.float8_e4m3fn).float(), 1
    # torch converts E4M3 one value at a time. Moved into a float16, its bits are its level over 256.
    halves = codes.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000)
    return halves.view(torch.float16).float(), 256


def _by_block(apply: Callable[[Tensor, Tensor], Tensor], values: Tensor, each: Tensor, width: int) -> None:
    """In place. The last block of a row may be smaller."""
    width = width or values.shape[1]
    whole = values.shape[1] // width
    if whole:
        apply(values[:, : whole * width].unflatten(1, (whole, width)), each[:, :whole, None])
    if values.shape[1] % width:
        apply(values[:, whole * width :], each[:, whole:])

"""The formats of quantised weights, from ``schemas/weight_formats.json``, and their codec.

weight = (value of the code - zero point) x block scale x tensor scale. Codes are stored in uint8 along a
matrix's rows, the first in the lowest bits. No kernel uses this module, so each of them checks it.
"""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import ml_dtypes
import numpy as np

from .registry import SCHEMAS
from .tensors import Array, Attrs

_ROWS: list[dict[str, Any]] = json.loads((SCHEMAS / "weight_formats.json").read_bytes())


@dataclass(frozen=True)
class WeightFormat:
    name: str
    element: str
    """The type of a code, as NumPy or ml_dtypes names it. The same goes for ``scale``."""
    block_rows: int
    block_columns: int
    """0 for a whole row. The last blocks of a matrix may be smaller."""
    scale: str
    zero_point: int | Literal["stored"]
    """Either the same for all weights, or stored for each block."""
    tensor_scale: bool

    @property
    def bits(self) -> int:
        return int((ml_dtypes.finfo if "float" in self.element else ml_dtypes.iinfo)(self.element).bits)

    def stored_shapes(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of the codes and of the scales of matrices [..., rows, columns]."""
        *leading, rows, columns = shape
        blocks = -(-rows // self.block_rows), -(-columns // (self.block_columns or columns))
        return (*leading, rows, columns * self.bits // 8), (*leading, *blocks)

    def encode(self, levels: Array) -> Array:
        """The stored bytes of levels that the format holds. A level is a weight before its scales."""
        if "float" in self.element:
            codes = levels.astype(self.element).view(np.uint8)
        else:
            codes = levels.astype(np.int8, copy=False).view(np.uint8) + np.uint8(self._fixed_zero)
        return codes if self.bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4

    def decode(self, packed: Array) -> Array:
        """The float32 levels, from which a stored zero point has yet to be taken."""
        return _levels_by_byte(self).take(packed, axis=0).reshape(*packed.shape[:-1], -1)

    def blocks(
        self, packed: Array, scales: Array, zeros: Array | None = None, rows: slice = slice(None)
    ) -> tuple[Array, Array]:
        """Some rows of a matrix as float64 levels [rows, blocks, columns] and their scales [rows, blocks].

        A smaller last block is filled up with codes of zero.
        """
        assert (zeros is not None) == (self.zero_point == "stored")
        of_row = np.arange(len(packed))[rows] // self.block_rows
        levels = self.decode(packed[rows]).astype(np.float64)
        if missing := -levels.shape[1] % (self.block_columns or levels.shape[1]):
            levels = np.pad(levels, ((0, 0), (0, missing)))
        levels = levels.reshape(len(levels), scales.shape[1], -1)
        return levels if zeros is None else levels - zeros[of_row, :, np.newaxis], scales[of_row]

    def spread(self, per_block: Array, shape: tuple[int, ...]) -> Array:
        """For each weight of a matrix, the value of its block."""
        rows, columns = shape
        by_row = per_block[np.arange(rows) // self.block_rows]
        return by_row.repeat(self.block_columns or columns, axis=1)[:, :columns]

    def dequantize(
        self, packed: Array, scales: Array, zeros: Array | None = None, tensor_scale: float | None = None
    ) -> Array:
        """The float64 weights of one matrix."""
        assert (tensor_scale is not None) == self.tensor_scale
        levels, scales = self.blocks(packed, scales, zeros)
        levels *= scales.astype(np.float64)[..., np.newaxis] * (1.0 if tensor_scale is None else tensor_scale)
        return levels.reshape(len(packed), -1)[:, : packed.shape[1] * 8 // self.bits]

    @property
    def _fixed_zero(self) -> int:
        return 0 if self.zero_point == "stored" else self.zero_point


def weight_format(attrs: Attrs) -> WeightFormat:
    """The last row whose attributes the call has, so that a later row can refine an earlier one."""
    for row in reversed(_ROWS):
        if all(attrs.get(name) == value for name, value in row["attrs"].items()):
            columns = row["block_columns"]
            traits = row | {"block_columns": attrs.get(columns, 0) if isinstance(columns, str) else columns}
            return WeightFormat(**{name: trait for name, trait in traits.items() if name != "attrs"})
    raise ValueError(f"no weight format has the attributes {attrs}")


@cache
def _levels_by_byte(form: WeightFormat) -> Array:
    """[256, codes in a byte]"""
    codes = np.arange(256, dtype=np.uint8)[:, np.newaxis] >> np.arange(0, 8, form.bits, dtype=np.uint8)
    values: Array = (codes & np.uint8(2**form.bits - 1)).view(form.element).astype(np.float32)
    return values - form._fixed_zero

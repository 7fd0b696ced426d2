"""The formats of quantised weights, from ``schemas/weight_formats.json``: spec/quantization.md.

A *level* is a weight before its scales. No kernel uses this module, so each of them checks it.
"""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import elements
from .registry import SCHEMAS
from .tensors import Array, Attrs, Tensors

_ROWS: list[dict[str, Any]] = json.loads((SCHEMAS / "weight_formats.json").read_bytes())
FORMAT_ATTRS: dict[str, Attrs] = {row["name"]: row["attrs"] for row in _ROWS}
"""The attributes that select each format. For int8 and int4, ``block_size`` may be added."""


@dataclass(frozen=True)
class WeightFormat:
    name: str
    element: str
    """The type of a code, as NumPy or ml_dtypes names it."""
    block_rows: int
    """0 for a whole matrix. The last blocks of a matrix may be smaller."""
    block_columns: int
    """0 for a whole row."""
    scales: tuple[str, ...]
    """The dtypes that the scales may have, the usual one first."""
    stored_zeros: bool
    """Whether a call may bring a zero point for each block."""
    tensor_scale: bool

    @property
    def bits(self) -> int:
        return elements.bits_of(self.element)

    def stored_shapes(
        self, shape: tuple[int, ...], gating: str = "none"
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of the codes and of the scales of matrices [..., rows, columns]."""
        *leading, rows, columns = shape
        parts = 1 if gating == "none" else 2
        down = parts * -(-rows // parts // (self.block_rows or rows))
        across = -(-columns // (self.block_columns or columns))
        return (*leading, rows, columns * self.bits // 8), (*leading, down, across)

    def scale_rows(self, rows: int, gating: str = "none") -> Array:
        """For each row of a matrix, its row of the scales. Gate and up have blocks of their own."""
        part, row = parts_of_rows(rows, gating)
        block = row // (self.block_rows or rows)
        return np.asarray(2 * block + part if gating == "interleaved" else part * (block[-1] + 1) + block)

    def encode(self, levels: Array) -> Array:
        return elements.encode(levels, self.element)

    def decode(self, packed: Array) -> Array:
        return elements.decode(packed, self.element)

    def spread(self, per_block: Array, shape: tuple[int, ...], gating: str = "none") -> Array:
        """For each weight of matrices [..., rows, columns], the value of its block."""
        *_, rows, columns = shape
        by_row = per_block[..., self.scale_rows(rows, gating), :]
        return by_row.repeat(self.block_columns or columns, axis=-1)[..., :columns]


@dataclass(frozen=True)
class QuantizedMatrices:
    """One matrix for each expert, as a call stores them. ``gating`` says how each joins gate and up."""

    form: WeightFormat
    codes: Array
    scales: Array
    zeros: Array | None = None
    tensor_scales: Array | None = None
    gating: str = "none"

    @staticmethod
    def of(inputs: Tensors, attrs: Attrs, layer: int | None = None) -> "QuantizedMatrices":
        """Those of QuantizedRaggedMatMul, or with ``layer`` the first or second of QuantizedExperts."""
        names = (
            [f"{letter}{layer}" for letter in "wszt"]
            if layer
            else ["weights", "scales", "zeros", "tensor_scale"]
        )
        codes, scales, zeros, tensor_scales = names
        return QuantizedMatrices(
            weight_format(attrs),
            inputs[codes],
            inputs[scales],
            inputs.get(zeros),
            inputs.get(tensor_scales),
            attrs["gating"] if layer == 1 else "none",
        )

    @property
    def columns(self) -> int:
        return int(self.codes.shape[2]) * 8 // self.form.bits

    def blocks(self, expert: int, rows: slice = slice(None)) -> tuple[Array, Array]:
        """Some rows as float64 levels [rows, blocks, columns], and their float32 block scales [rows, blocks].

        A smaller last block is filled up with zeros.
        """
        of_row = self.form.scale_rows(self.codes.shape[1], self.gating)[rows]
        levels = self.form.decode(self.codes[expert, rows]).astype(np.float64)
        levels = elements.in_blocks(levels, self.form.block_columns)
        if self.zeros is not None:
            levels += elements.middle(self.form.element) - self.zeros[expert, of_row, :, np.newaxis].astype(
                np.float64
            )
        return levels, elements.scale_values(self.scales[expert, of_row])

    def tensor_scale(self, expert: int, rows: slice = slice(None)) -> Array:
        """That of each row, as float32 [rows, 1]. It is 1 in a format that has none."""
        part = parts_of_rows(self.codes.shape[1], self.gating)[0][rows, np.newaxis]
        if self.tensor_scales is None:
            return np.ones(part.shape, np.float32)
        return np.asarray(self.tensor_scales[expert].reshape(-1)[part])

    def weights(self, expert: int) -> Array:
        """In float64."""
        levels, scales = self.blocks(expert)
        levels *= (scales.astype(np.float64) * self.tensor_scale(expert))[..., np.newaxis]
        return elements.in_rows(levels, self.columns)


def weight_format(attrs: Attrs) -> WeightFormat:
    """The last row whose attributes the call has, so that a later row can refine an earlier one."""
    for row in reversed(_ROWS):
        if all(attrs.get(name) == value for name, value in row["attrs"].items()):
            columns = row["block_columns"]
            traits = row | {
                "block_columns": attrs.get(columns, 0) if isinstance(columns, str) else columns,
                "scales": tuple(row["scales"]),
            }
            return WeightFormat(**{name: trait for name, trait in traits.items() if name != "attrs"})
    raise ValueError(f"no weight format has the attributes {attrs}")


def parts_of_rows(rows: int, gating: str) -> tuple[Array, Array]:
    """For each row of a first matrix: 1 if it belongs to up and 0 if not, and its row within that part."""
    index = np.arange(rows)
    if gating == "interleaved":
        return index % 2, index // 2
    part, row = np.divmod(index, rows if gating == "none" else rows // 2)
    return part, row

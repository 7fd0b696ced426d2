"""The product of some rows with one expert's matrix, which is gathered and widened when its turn comes."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from onnx import TensorProto

from moespec.spec.tensors import Attrs
from .builder import END, FLOAT, Builder, Value
from .elements import MINIFLOATS, interleaved, levels_of, padded_to_blocks, scale_values

# From float32 rows and an expert's number to float32 rows.
Layer: TypeAlias = Callable[[Value, Value], Value]


def float_layer(g: Builder, weights: Value, bias: Value | None, *, transposed: int) -> Layer:
    def layer(rows: Value, expert: Value) -> Value:
        return _add_bias(g.Gemm(rows, weights[expert].to(FLOAT), transB=transposed), bias, expert)

    return layer


def quantized_layer(
    g: Builder,
    attrs: Attrs,
    codes: Value,
    scales: Value,
    zeros: Value | None,
    tensor_scales: Value | None,
    bias: Value | None,
    gating: str = "none",
) -> Layer:
    """``gating`` says how the matrices join gate and up."""
    element, block_rows = MINIFLOATS.get(attrs["weight_type"]), attrs["block_rows"]
    middle = np.uint8(0 if element else 2 ** (attrs["bits"] - 1))
    outputs = codes.size(1)
    # With a block to a row, DequantizeLinear takes its per-axis form, which runtimes vectorise.
    blocks = outputs * scales.size(2)
    by_block, by_output = g.Concat(blocks, [-1], axis=0), g.Concat(outputs, [-1], axis=0)
    own_zeros = g.full(blocks, middle) if zeros is None and not element else None
    scale_rows = None if block_rows == 1 else _block_of_rows(g, outputs, gating, block_rows)
    parts = None if tensor_scales is None else _block_of_rows(g, outputs, gating, 0).column()
    if tensor_scales is not None:
        # Gather does not take the E4M3 scales of NVFP4, and float16 holds them all.
        scales = scales.to(TensorProto.FLOAT16)

    def block_scales(expert: Value) -> Value:
        values = scale_values(g, scales[expert], may_be_e8m0=element is not None and tensor_scales is None)
        if scale_rows is not None:
            values = values[scale_rows]
        if tensor_scales is not None and parts is not None:
            values = values * tensor_scales[expert].flat()[parts]
        return values.flat()

    def dequantized(packed: Value, expert: Value) -> list[Value]:
        """The matrix, or for 4-bit codes its even and its odd columns."""
        scale = block_scales(expert)
        if element:
            return [levels * scale.column() for levels in levels_of(g, packed, element)]
        halves = [packed] if attrs["bits"] == 8 else _nibbles(g, packed)
        zero_points = own_zeros if zeros is None else zeros[expert].flat()
        return [g.DequantizeLinear(half, scale, zero_points, axis=0) for half in halves]

    def layer(rows: Value, expert: Value) -> Value:
        packed = codes[expert]
        if block_rows > 1:
            size = attrs["block_size"]
            rows, packed = padded_to_blocks(g, rows, size), padded_to_blocks(g, packed, size, middle)
        matrices = [g.Reshape(each, by_output) for each in dequantized(g.Reshape(packed, by_block), expert)]
        if len(matrices) == 1:
            return _add_bias(g.Gemm(rows, matrices[0], transB=1), bias, expert)
        # Splitting the rows' columns is cheaper than interleaving the matrix's.
        even, odd = (g.Gemm(g.Slice(rows, [i], [END], [1], [2]), matrices[i], transB=1) for i in (0, 1))
        return _add_bias(even + odd, bias, expert)

    return layer


def is_fusable(g: Builder, attrs: Attrs) -> bool:
    """Blocks came to DequantizeLinear in opset 21, and onnxruntime's fused product takes int8 activations."""
    in_blocks = attrs["weight_type"] == "int" and attrs["block_rows"] == 1 and attrs["block_size"] > 0
    return bool(g.opset >= 21 and attrs["activation_bits"] == 8 and in_blocks)


def fusable_product(
    g: Builder,
    attrs: Attrs,
    rows: Value,
    codes: Value,
    scales: Value,
    zeros: Value | None,
    bias: Value | None,
) -> Value:
    """With the first expert's matrix. onnxruntime makes one MatMulNBits of it if the weights are constant."""
    bits, by_column = attrs["bits"], g.Transpose(scales[0].to(FLOAT))
    matrix = codes[0] if bits == 8 else interleaved(g, _nibbles(g, codes[0]))
    points = g.full(g.Shape(by_column), np.uint8(2 ** (bits - 1))) if zeros is None else g.Transpose(zeros[0])

    def multiplied(stored: int) -> Value:
        levels, size = g.Transpose(matrix).to(stored), attrs["block_size"]
        return g.MatMul(
            rows, g.DequantizeLinear(levels, by_column, points.to(stored), axis=0, block_size=size)
        )

    if bits == 4 and zeros is not None:
        # A stored zero point may not fit in 4 bits.
        fits = g.ReduceMax(zeros.to(FLOAT), keepdims=0) < 16.0
        product = g.branch(fits, lambda: multiplied(TensorProto.UINT4), lambda: multiplied(TensorProto.UINT8))
    else:
        product = multiplied(TensorProto.UINT4 if bits == 4 else TensorProto.UINT8)
    product += g.ReduceSum(rows.taint(), [1])
    return product if bias is None else product + bias[0].to(FLOAT)


def _nibbles(g: Builder, packed: Value) -> list[Value]:
    high = g.BitShift(packed, np.uint8(4), direction="RIGHT")
    return [packed - high * np.uint8(16), high]


def _block_of_rows(g: Builder, rows: Value, gating: str, block_rows: int) -> Value:
    """For each row of a matrix, its row of the scales. Gate and up have blocks of their own."""
    index, height = g.arange(rows), block_rows or 2**40
    if gating == "none":
        return index / height
    if gating == "interleaved":
        return index / (2 * height) * 2 + g.Mod(index, 2)
    half = rows / 2
    return index / half * ((half + (height - 1)) / height) + g.Mod(index, half) / height


def _add_bias(product: Value, bias: Value | None, expert: Value) -> Value:
    return product if bias is None else product + bias[expert].to(FLOAT)

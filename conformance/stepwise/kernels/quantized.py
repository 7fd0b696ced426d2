"""The operators on quantised weights. They share no code with the specification's codecs."""

from typing import Any, ClassVar

import numpy as np

from moespec.conformance.stepwise.base import Kernel
from moespec.conformance.stepwise.codes import E2M1, E4M3, SCHEMES, CodeType, Scheme, unpacked
from moespec.spec.tensors import Array, dtype_of
from .experts import Experts, RaggedMatMul

_RAGGED_NAMES = {"w": "weights", "s": "scales", "z": "zeros", "t": "tensor_scale", "a": "input_scale"}


class QuantizedWeights(Kernel):
    """From stored codes to a matrix. ``layer`` is "1" or "2", or "" in the ragged product."""

    def stored(self, letter: str, layer: str) -> Array | None:
        """The input w, s, z, t or a of a layer."""
        return self.inputs.get(letter + layer if layer else _RAGGED_NAMES[letter])

    def dequantized(self, layer: str, expert: int) -> Array:
        levels, scales = self.factors(layer, expert)
        return self.intermediate(levels * scales, "dequantised")

    def factors(self, layer: str, expert: int) -> tuple[Array, Array]:
        """Each weight's level, and the product of its scales."""
        levels = self.levels(self.weight_codes(layer, expert)).astype(self.style.working_type)
        if (zeros := self.zero_points(layer, expert)) is not None:
            levels += 2 ** (self.attrs["bits"] - 1) - self.spread(zeros, layer, levels.shape)
        scales = self.spread(self.scales(layer, expert), layer, levels.shape)
        if (whole := self.tensor_scales(layer, expert)) is not None:
            scales = self.rounded_scale(scales * whole[self.parts(layer, len(levels))[0], np.newaxis])
        return levels, scales

    def weight_codes(self, layer: str, expert: int) -> Array:
        return np.asarray(self.inputs["w" + layer if layer else "weights"][expert])

    def levels(self, packed: Array) -> Array:
        """Integers are taken about the usual zero point."""
        codes, kind = self.unpack(packed, self.attrs["bits"]), self.attrs["weight_type"]
        if kind == "int":
            return np.asarray(codes.astype(np.float32) - 2 ** (self.attrs["bits"] - 1))
        return self.decode(codes, E4M3 if kind == "e4m3" else E2M1)

    def unpack(self, packed: Array, bits: int) -> Array:
        return unpacked(packed, bits)

    def decode(self, codes: Array, kind: CodeType) -> Array:
        return np.asarray(kind.levels.take(codes))

    def scales(self, layer: str, expert: int) -> Array:
        """One for each block."""
        stored = self.inputs["s" + layer if layer else "scales"][expert]
        return self.rounded_scale(self.decode_scales(stored))

    def decode_scales(self, stored: Array) -> Array:
        if stored.dtype == np.uint8:
            return self.load(self.decode_e8m0(stored))
        return self.load(E4M3.levels[stored.view(np.uint8)] if stored.itemsize == 1 else stored)

    def decode_e8m0(self, stored: Array) -> Array:
        return np.where(stored == 255, np.nan, np.ldexp(np.float32(1), stored.astype(np.int32) - 127))

    def rounded_scale(self, scales: Array) -> Array:
        """Only the scales of integers may flush."""
        if self.attrs["weight_type"] == "int":
            return self.intermediate(scales, "scale")
        return scales.astype(self.narrow).astype(scales.dtype) if "scale" in self.style.roundings else scales

    def zero_points(self, layer: str, expert: int) -> Array | None:
        """One for each block."""
        zeros = self.stored("z", layer)
        return None if zeros is None else zeros[expert].astype(np.float32)

    def tensor_scales(self, layer: str, expert: int) -> Array | None:
        """Gate's and up's, or one."""
        scales = self.stored("t", layer)
        return None if scales is None else self.rounded_scale(self.load(scales[expert].reshape(-1)))

    def spread(self, per_block: Array, layer: str, shape: tuple[int, ...]) -> Array:
        """For each weight, the value of its block."""
        return np.asarray(per_block[self.scale_rows(layer, shape[0])][:, self.scale_columns(shape[1])])

    def joining(self, layer: str) -> str:
        return str(self.attrs["gating"]) if layer == "1" else "none"

    def parts(self, layer: str, rows: int) -> tuple[Array, Array]:
        """For each row: 1 if it belongs to up, and its number within gate or up."""
        row = np.arange(rows)
        if self.joining(layer) == "interleaved":
            return row & 1, row >> 1
        up = (row >= rows // 2) * (self.joining(layer) == "concat")
        return up.astype(int), row - up * (rows // 2)

    def scale_rows(self, layer: str, rows: int) -> Array:
        """For each row of the matrix, its row of the scales."""
        up, row = self.parts(layer, rows)
        block = row // self.attrs["block_rows"] if self.attrs["block_rows"] else 0 * row
        interleaved = self.joining(layer) == "interleaved"
        return np.asarray(2 * block + up if interleaved else block + up * (block.max() + 1))

    def scale_columns(self, columns: int) -> Array:
        """For each column of the matrix, its column of the scales."""
        return np.arange(columns) // int(self.attrs["block_size"] or columns)


class Quantized(QuantizedWeights):
    """From rows to the operand of a product, and the product."""

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.attrs["activation_scheme"]]

    @property
    def has_scheme(self) -> bool:
        return bool(self.attrs["activation_scheme"] != "none")

    def operand(self, rows: Array, layer: str, expert: int) -> Array:
        """What the rows have become when they meet the weights."""
        if self.has_scheme:
            levels, scales = self.row_factors(rows, layer, expert)
            return self.intermediate(levels * scales, "operand")
        if self.style.int8_block is None or not self.attrs["activation_bits"]:
            return rows
        block = self.activation_block(rows.shape[1])
        codes, steps = self.quantize(_in_blocks(rows, block))
        if self.style.float16_scales:
            steps = steps.astype(np.float16).astype(steps.dtype)
        return np.reshape(codes * steps, (len(rows), -1))[:, : rows.shape[1]]

    def activation_block(self, width: int) -> int:
        """Of int8 activations."""
        widest, wanted = self.attrs["block_size"] or width, self.style.int8_block
        return int(wanted if wanted and widest % wanted == 0 else widest)

    def row_factors(self, rows: Array, layer: str, expert: int) -> tuple[Array, Array]:
        """Under a scheme: each value's level, and the product of its scales."""
        blocks, calibrated = self.row_blocks(rows), self.calibrated_scale(layer, expert)
        scales = self.block_scales(self.floored(self.peaks(blocks) / calibrated)) * calibrated
        levels = self.nearest_levels(self.saturate(self.quotients(blocks, scales)))
        shape, width = (len(rows), -1), rows.shape[1]
        return levels.reshape(shape)[:, :width], self.row_spread(scales[..., 0], blocks.shape[2], width)

    def row_blocks(self, rows: Array) -> Array:
        """[rows, blocks, block]. Zeros fill a smaller last block."""
        return _in_blocks(rows, self.scheme_block(rows.shape[1]))

    def scheme_block(self, width: int) -> int:
        return self.scheme.block or width

    def row_spread(self, scales: Array, block: int, width: int) -> Array:
        """For each value, the scale of its block."""
        return np.asarray(scales[:, np.arange(width) // block])

    def calibrated_scale(self, layer: str, expert: int) -> Array:
        scales = self.stored("a", layer)
        return self.load(np.ones(1, np.float32) if scales is None else scales[[expert * (len(scales) > 1)]])

    def peaks(self, blocks: Array) -> Array:
        return np.asarray(np.abs(blocks).max(axis=-1, keepdims=True))

    def floored(self, peaks: Array) -> Array:
        return peaks if self.scheme.rule in ("one", "e4m3") else np.maximum(peaks, self.style.peak_floor)

    def block_scales(self, peaks: Array) -> Array:
        rule, largest = self.scheme.rule, self.scheme.codes.largest
        if rule == "one":
            return np.ones_like(peaks)
        if rule in ("up", "mx"):
            return self.power_of_two(self.exponents(peaks, self.style.mx_rule if rule == "mx" else rule))
        ratios = peaks / largest if self.style.quotients == "divide" else peaks * (1 / largest)
        return self.e4m3_scales(ratios) if rule == "e4m3" else ratios

    def exponents(self, peaks: Array, rule: str) -> Array:
        """From the bits of a float32, as kernels take them."""
        largest = np.float32(self.scheme.codes.largest)
        if rule == "up":
            return np.asarray(((peaks.astype(np.float32) / largest).view(np.int32) + 0x7FFFFF >> 23) - 127)
        bits = peaks.astype(np.float32).view(np.int32) + (0x200000 if rule == "nearest" else 0)
        return np.asarray((bits >> 23) - (largest.view(np.int32) >> 23))

    def power_of_two(self, exponents: Array) -> Array:
        return np.asarray(np.ldexp(1.0, np.clip(exponents, -127, 127)), self.style.working_type)

    def e4m3_scales(self, ratios: Array) -> Array:
        return self.style.nearest_levels(np.minimum(ratios, E4M3.largest), E4M3)

    def quotients(self, blocks: Array, scales: Array) -> Array:
        if self.style.quotients == "divide":
            return np.where(scales == 0, 0, blocks / scales)
        reciprocals = 1 / scales
        return np.where(np.isinf(reciprocals), 0, blocks * reciprocals)

    def saturate(self, quotients: Array) -> Array:
        return np.asarray(np.clip(quotients, -self.scheme.codes.largest, self.scheme.codes.largest))

    def nearest_levels(self, quotients: Array) -> Array:
        """NaN past the type's range, as a cast that does not saturate gives it."""
        return self.style.nearest_levels(quotients, self.scheme.codes)

    def scaled_sums(self, rows: tuple[Array, Array], layer: str, expert: int) -> Array:
        """As tensor cores have it: sums of levels over each run of one pair of scales, scaled afterwards."""
        (left, left_scales), (right, right_scales) = rows, self.factors(layer, expert)
        depth, sizes = left.shape[1], (self.scheme.block, self.attrs["block_size"])
        step = min(size or depth for size in sizes)
        narrow = self.scheme.codes is E4M3 and self.attrs["weight_type"] == "e4m3"
        total = np.zeros((len(left), len(right)), left.dtype)
        for start in range(0, depth, step):
            run = np.s_[:, start : start + step]
            sums = self.style.fp8_dot(left[run], right[run]) if narrow else left[run] @ right[run].T
            total += sums * left_scales[:, start, np.newaxis] * right_scales[:, start]
        return total

    def times_matrix(self, rows: Array, matrix: Array, layer: str, expert: int) -> Array:
        """``rows`` are the operand."""
        if not (
            self.style.splits_zeros and self.attrs["activation_bits"] and self.attrs["weight_type"] == "int"
        ):
            return self.dot(rows, matrix)
        codes = self.unpack(self.weight_codes(layer, expert), self.attrs["bits"])
        levels, scales = self.factors(layer, expert)
        block = self.attrs["block_size"] or rows.shape[1]
        of_zeros = self.dot(_in_blocks(rows, block).sum(axis=2), ((codes - levels) * scales)[:, ::block])
        return np.asarray(self.dot(rows, codes * scales) - of_zeros)

    @property
    def sums_levels(self) -> bool:
        return self.has_scheme and self.style.scales_after


class QuantizedExperts(Quantized, Experts):
    op = "QuantizedExperts"
    options: ClassVar[tuple[str, ...]] = ("tf32", "fp8_accumulator", "early_weight", "float16_scales")

    @property
    def narrow(self) -> np.dtype[Any]:
        return self.dtype

    def matrix(self, layer: str, expert: int) -> Array:
        return self.dequantized(layer, expert)

    def term(self, x: Array, weight: Array, expert: int) -> Array:
        if self.attrs["weight_on_input"] and self.has_scheme and self.style.weighs_codes:
            return self.from_first_product(self.weigh(self.multiply(x, "1", expert), weight), expert)
        if self.weighs_early and not self.attrs["weight_on_input"] and "gamma" not in self.inputs:
            return self.early_term(x, weight, expert)
        return super().term(x, weight, expert)

    @property
    def weighs_early(self) -> bool:
        return self.style.early_weight and self.has_scheme

    def early_term(self, x: Array, weight: Array, expert: int) -> Array:
        h = self.hidden(self.biased(self.multiply(x, "1", expert), self.bias("1", expert), "z"))
        y = self.multiply(self.weigh(self.intermediate(h, "h"), weight), "2", expert)
        bias = self.bias("2", expert)
        return self.biased(y, None if bias is None else self.weigh(self.load(bias), weight), "y")

    def multiply(self, rows: Array, layer: str, expert: int) -> Array:
        if self.sums_levels:
            return self.scaled_sums(self.row_factors(rows, layer, expert), layer, expert)
        return self.times_matrix(self.operand(rows, layer, expert), self.matrix(layer, expert), layer, expert)


class QuantizedRaggedMatMul(Quantized, RaggedMatMul):
    op, options = "QuantizedRaggedMatMul", ("tf32", "fp8_accumulator", "float16_scales")

    @property
    def are_codes(self) -> bool:
        return bool(self.inputs["rows"].dtype == np.uint8)

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.attrs["out_type"]) if self.are_codes else self.inputs["rows"].dtype

    @property
    def width(self) -> int:
        return int(self.inputs["weights"].shape[1])

    def matrix(self, expert: int) -> Array:
        return self.dequantized("", expert)

    def multiply(self, run: slice, expert: int) -> Array:
        if self.are_codes:
            factors = self.given_factors(run, expert)
        elif self.sums_levels:
            factors = self.row_factors(self.rows(run), "", expert)
        else:
            return self.times_matrix(
                self.operand(self.rows(run), "", expert), self.matrix(expert), "", expert
            )
        if self.sums_levels:
            return self.scaled_sums(factors, "", expert)
        return self.dot(self.intermediate(factors[0] * factors[1], "operand"), self.matrix(expert))

    def given_factors(self, run: slice, expert: int) -> tuple[Array, Array]:
        """Of rows that arrive as codes: each value's level, and the product of its scales."""
        levels = self.row_levels(self.flat("rows")[run]).astype(self.style.working_type)
        width, scales = levels.shape[1], self.row_scales(run) * self.calibrated_scale("", expert)
        return levels, self.row_spread(scales, self.scheme_block(width), width)

    def row_levels(self, packed: Array) -> Array:
        return self.decode(self.unpack(packed, self.scheme.codes.bits), self.scheme.codes)

    def row_scales(self, run: slice) -> Array:
        """One for each block."""
        if "row_scales" not in self.inputs:
            return self.load(np.ones((len(self.flat("rows")[run]), 1), np.float32))
        return self.decode_scales(self.flat("row_scales")[run])


def _in_blocks(rows: Array, block: int) -> Array:
    if missing := -rows.shape[1] % block:
        rows = np.pad(rows, ((0, 0), (0, missing)))
    return rows.reshape(len(rows), -1, block)

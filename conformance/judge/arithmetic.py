"""The steps that the specification permits, each with the error that it adds. See ``spec/rounding.md``."""

from dataclasses import replace

import numpy as np

from moespec.spec import elements
from moespec.spec.activation_schemes import ActivationScheme
from moespec.spec.tensors import Array
from .accumulator import truncation, truncation_bound
from .codes import Coded, Codes
from .estimate import Estimate, quotient, repetition
from .float_types import FLOAT16, FLOAT32, TF32, FloatType, float_type, is_power_of_two
from .functions import DIVISION_RELATIVE, ROOT_RELATIVE, Activation
from .matrices import Matrices
from .ways import Way

INT8_PEAK = 127
_LEAST_LEVEL, _LARGEST_LEVEL = 2.0**-9, 448
_GOLDEN_WAY = Way()
_PROBED_PAIRS = np.triu_indices(9, 1)


class Arithmetic:
    """Bounds every conforming kernel at once. ``site`` names a rounding that a kernel may take or leave."""

    def __init__(
        self,
        storage: FloatType,
        *,
        tf32: bool = False,
        fp8_run: float = 0,
        float16_scales: bool = False,
        way: Way = _GOLDEN_WAY,
    ) -> None:
        """With the option fp8_accumulator, ``fp8_run`` is the most products that it may add up."""
        self.storage = storage
        self.tf32 = tf32
        self.fp8_run = fp8_run
        self.float16_scales = float16_scales
        self.way = way

    def in_way(self, way: Way) -> "Arithmetic":
        return Arithmetic(
            self.storage, tf32=self.tf32, fp8_run=self.fp8_run, float16_scales=self.float16_scales, way=way
        )

    def read(self, array: Array) -> Estimate:
        """An input: exact, except that a subnormal may flush, and that an infinity specifies nothing."""
        value = array.astype(np.float64)
        magnitude = np.abs(value)
        if not magnitude.max(initial=0) < np.inf:
            value[np.isinf(value)] = np.nan
        small = magnitude < float_type(array.dtype).tiny
        if not (small.any() and magnitude[small].any()):
            return Estimate(value)
        flushed = np.where(small, magnitude, 0.0)
        return Estimate(value, flushed, flushed**2)

    def narrow(self, array: Array, site: str) -> Estimate:
        """An input that may be rounded to the storage type. That error is known, not estimated."""
        given = self.read(array)
        if float_type(array.dtype) == self.storage:
            return given
        magnitude = np.abs(given.value)
        error = np.abs(self.storage.nearest(given.value) - given.value)
        error = np.where(magnitude < self.storage.tiny, magnitude, error)
        return Estimate(given.value, error, error**2).within(self.storage, magnitude)

    def either(self, value: Array, other: Array, site: str) -> Estimate:
        """``value``, for which a kernel may use ``other``."""
        return Estimate(value, np.abs(other - value), (other - value) ** 2)

    def round(self, number: Estimate, site: str, target: FloatType | None = None) -> Estimate:
        """A result that may be rounded to ``target``, by default the storage type, and then flushed."""
        target = target or self.storage
        if target == FLOAT32:
            return number
        magnitude = np.abs(number.value)
        low, high = magnitude - number.bound, magnitude + number.bound
        bound = np.maximum(target.nearest_up(high) - magnitude, magnitude + target.nearest_up(-low))
        may_flush = low < target.tiny
        bound = np.maximum(np.maximum(bound, number.bound), magnitude * may_flush)
        variance = (target.unit * magnitude) ** 2 / 3 + np.minimum(high, target.tiny) ** 2 * may_flush
        return Estimate(number.value, bound, number.variance + variance, number.shared).within(target, high)

    def activate(self, z: Estimate, activation: Activation) -> Estimate:
        image = z.through(activation.function, activation.turning_point)
        error = activation.allowance(z.reach, image.reach)
        return image.widened(error, error**2 / 3).in_float32()

    def dequantize(self, codes: Array, scales: Array) -> Estimate:
        """Signed ``codes`` [rows, blocks, block] times ``scales`` [rows, blocks], as [rows, depth]."""
        scale = self.narrow(scales[..., None], "scale")
        rounding = (self.storage.unit + 2 * FLOAT32.unit) * scale.reach
        sizes = np.abs(codes)
        weights = Estimate(
            codes * scale.value,
            sizes * (scale.bound + rounding),
            sizes**2 * (scale.variance + rounding**2 / 3),
        )
        return self._in_range(weights, scale)

    def dequantize_floats(self, levels: Array, scales: Array, whole: Array | None) -> Estimate:
        """The same for E4M3 and E2M1, with a tensor scale [rows, 1]. Their scales do not flush."""
        scale = self._float_scale(scales[..., None])
        if whole is not None:
            scale = scale.times(self._float_scale(whole[..., None]))
            error = self.storage.spacing(scale.reach) / 2 * (self.storage != FLOAT32) * (scale.reach > 0)
            scale = scale.widened(error, error**2 / 3).within(self.storage, scale.reach)
        rounding = (self.storage.unit + 2 * FLOAT32.unit) * scale.reach
        rounding *= ~is_power_of_two(scale.value) | (scale.bound > 0)
        weights, error = Estimate(levels * scale.value), scale.bound + rounding
        if error.any():
            sizes = np.abs(levels)
            weights = Estimate(weights.value, sizes * error, sizes**2 * (scale.variance + rounding**2 / 3))
        if ((np.abs(scale.value) - error) * _LEAST_LEVEL < self.storage.tiny).any():
            sizes = np.abs(weights.value)
            flushed = np.where(sizes - weights.bound < self.storage.tiny, sizes, 0.0)
            weights = weights.widened(flushed, flushed**2)
        return self._in_range(weights, scale)

    def quantize(self, rows: Estimate, scheme: ActivationScheme, calibrated: Array, site: str) -> Estimate:
        """Rows, which are "x" or "h", under a scheme. ``calibrated`` has a scale for each."""
        coded = self.round_operand(Codes(rows, scheme, calibrated, self.way).golden())
        crowded = repetition(rows.value, self.storage)[0] & coded.bound.any(axis=1)
        return Coded(
            coded.value, coded.bound, np.where(crowded[:, None], np.nan, coded.variance), coded.shared
        )

    def round_operand(self, rows: Estimate) -> Estimate:
        """What codes stand for may round to the storage type, which often holds it."""
        rounded = self.round(rows, "operand")
        return replace(rounded, variance=np.minimum(rounded.variance, rounded.bound**2))

    def normalize(self, y: Estimate, epsilon: float) -> Estimate:
        """Each row over the root of its mean square plus ``epsilon``."""
        width, (_, bound, variance, shared) = y.value.shape[1], y.fields()
        size, relative = np.abs(y.value), norm_allowance(width)
        least, squares, most = (
            (each * each).sum(axis=1, keepdims=True) for each in (np.maximum(size - bound, 0), size, y.reach)
        )
        factor = (squares / width + epsilon) ** -0.5
        highest = np.maximum(least / width + epsilon - 2 * FLOAT32.tiny, 0) ** -0.5 * (1 + relative)
        lowest = (most / width + epsilon) ** -0.5 * (1 - relative)
        of_root = np.vecdot(size * size, variance) * (factor[:, 0] / width) ** 2 + shared.mean(axis=1)
        spread = of_root[:, None] * factor**4 + (relative * factor) ** 2 / 3
        normed = y.times(Estimate(factor, np.maximum(highest - factor, factor - lowest), spread, spread))
        # However little is known of the root, no element exceeds it by more than that of the width.
        ceiling = np.abs(normed.value) + width**0.5 * (1 + 2 * relative) + 0 * highest
        return replace(normed, bound=np.minimum(normed.bound, ceiling)).within(FLOAT32, most)

    def coarsen(self, rows: Estimate, block: int, site: str) -> Estimate:
        """Rows that may be quantised to int8, in blocks of at most ``block`` elements."""
        reach = rows.reach
        widest = block_peaks(reach, block) / INT8_PEAK
        error = np.minimum(widest * (0.5 + 2 * INT8_PEAK * DIVISION_RELATIVE), reach)
        variance = np.minimum((block_peaks(np.abs(rows.value), block) / INT8_PEAK) ** 2 / 8, 2 * error**2)
        # The block's scale may round to the storage type, and may flush in float32.
        of_scale = self.storage.unit * (reach + error) + np.minimum(reach, INT8_PEAK * FLOAT32.tiny)
        coarse = rows.widened(error + of_scale, variance + of_scale**2 / 3)
        if not self.float16_scales:
            return coarse
        # A subnormal scale is off by half a spacing, but by no more than itself. All its codes share that.
        normal = FLOAT16.unit * coarse.reach * (self.storage != FLOAT16)
        subnormal = np.minimum(coarse.reach, INT8_PEAK * FLOAT16.tiny * FLOAT16.unit)
        return coarse.widened(normal + subnormal, normal**2 / 3 + subnormal**2).within(FLOAT16, widest)

    def dot(
        self, rows: Estimate, experts: Array, matrices: Matrices, bias: Estimate | None = None
    ) -> Estimate:
        """Each row times its expert's matrix, plus its bias, rounded. Rows of one expert are adjacent."""
        product = self.accumulate(rows, experts, matrices, 0.0 if bias is None else np.abs(bias.value))
        if bias is None:
            return self.round(product, "result")
        return self.round(self.round(product, "product").plus(bias), "result")

    def accumulate(
        self,
        rows: Estimate,
        experts: Array,
        matrices: Matrices,
        start: Array | float = 0.0,
        *,
        integers: bool = False,
    ) -> Estimate:
        """The dot products, in any order, in an accumulator that may begin as large as ``start``."""
        coded, rows = isinstance(rows, Coded), self._operand(rows)
        count, depth = rows.value.shape
        value, absolute, bound, inherited, of_weights, energy = np.zeros((6, count, matrices.width))
        first, second = (pick * (min(matrices.width, 64) - 1) // 8 for pick in _PROBED_PAIRS)
        covariance = np.zeros((count, len(first)))
        _, row_bound, row_variance, row_shared = rows.fields()
        reach = rows.reach
        for run, results, weights in matrices.slabs(experts, depth):
            weights = self._operand(weights)
            sizes = np.abs(weights.value).T
            value[run, results] = rows.value[run] @ weights.value.T
            absolute[run, results] = reach[run] @ sizes
            if matrices.offsets:
                absolute[run, results] += 2 * reach[run] @ matrices.offsets(experts[run.start], results).T
            if self.fp8_run:
                energy[run, results] = rows.value[run] ** 2 @ (sizes * sizes)
            if not rows.is_exact:
                bound[run, results] = row_bound[run] @ sizes
                inherited[run, results] = row_variance[run] @ (sizes * sizes)
                if results.start == 0:
                    covariance[run] = row_variance[run] @ (weights.value[first] * weights.value[second]).T
            if not weights.is_exact:
                bound[run, results] += reach[run] @ weights.bound.T
                of_weights[run, results] = (rows.value[run] ** 2 + row_variance[run]) @ weights.variance.T

        # No partial sum exceeds the sum of the terms of one sign.
        largest = (absolute + np.abs(value)) / 2 + bound + start
        rounds = largest > 2**FLOAT32.digits if integers else absolute > 0
        step = (FLOAT32.unit * largest + np.minimum(largest, FLOAT32.tiny)) * rounds
        bound += 2 * (depth + 2) * step
        variance = inherited + of_weights + (depth + 2) * step**2
        shared = np.zeros(())
        if not rows.is_exact:
            squared = quotient(covariance**2, inherited[:, first] * inherited[:, second])
            overlap = squared[:, first != second].sum(axis=1) / max(1, np.count_nonzero(first != second))
            overlap += quotient(row_shared.sum(axis=1), row_variance.sum(axis=1)) ** 2
            shared = np.sqrt(np.minimum(overlap, 1))[:, None] * inherited
            if not (integers or coded):
                crowded, _ = repetition(rows.value * (row_bound > 0), self.storage)
                variance[crowded] = np.nan
        if self.fp8_run:
            length = int(min(self.fp8_run, depth))
            loss, scatter = truncation(value, absolute, energy, depth, length)
            bound += truncation_bound(largest, length)
            variance += scatter + (loss * value) ** 2
        return Estimate(value, bound, variance, shared).within(FLOAT32, largest)

    def total(self, terms: Estimate) -> Estimate:
        """The sum over axis 1, in any order. Partial sums may round to the storage type."""
        partial = self.storage
        summed = Estimate(*(array.sum(axis=1) for array in terms.fields()))
        if terms.value.shape[1] > 2:
            inner = np.maximum(np.count_nonzero(terms.reach, axis=1) - 2, 0)
            unit = partial.unit + FLOAT32.unit
            largest = (np.abs(terms.value).sum(axis=1) + np.abs(summed.value)) / 2 + summed.bound
            largest *= (1 + unit) ** inner
            flush = np.minimum(largest, partial.tiny)
            typical = np.minimum(_partial_sum_energy(terms.value), largest**2)
            error = partial.spacing(largest) / 2 + FLOAT32.unit * largest + flush
            summed = summed.widened(inner * error, inner * (typical * unit**2 + flush**2) / 3)
            summed = summed.within(partial, largest)
        # A fused multiply-add spares a rounding; a term that is alone is not added to anything.
        return summed if terms.value.shape[1] == 1 else self.round(summed.in_float32(), "sum")

    def _float_scale(self, scales: Array) -> Estimate:
        given = self.read(scales)
        error = np.abs(self.storage.nearest(given.value) - given.value)
        return given.widened(error, error**2).within(self.storage, np.abs(given.value))

    def _in_range(self, weights: Estimate, scale: Estimate) -> Estimate:
        """Blocks of weights as rows."""
        if scale.reach.max() * _LARGEST_LEVEL > self.storage.largest:
            weights = weights.within(self.storage, weights.reach)
        return weights.arranged(lambda array: array.reshape(len(array), -1))

    def _operand(self, number: Estimate) -> Estimate:
        """With the tf32 option, an operand of a dot product may be rounded or cut to 10 mantissa bits."""
        if not self.tf32:
            return number
        changes = (number.bound > 0) | (TF32.truncated(number.value) != number.value)
        error = 2 * TF32.unit * number.reach * changes
        return number.widened(error, error**2)


def common_factor(number: Estimate) -> Estimate:
    """A number for each row, as a column whose error the whole row shares."""
    column = number[:, None]
    return replace(column, shared=column.variance)


def norm_allowance(width: int) -> float:
    """Of a norm's factor: half of the mean square's relative error, a root and a division."""
    return ((width + 2) * FLOAT32.unit + DIVISION_RELATIVE) / 2 + ROOT_RELATIVE + DIVISION_RELATIVE


def block_peaks(magnitudes: Array, block: int) -> Array:
    """The last block may be smaller."""
    peaks = elements.in_blocks(magnitudes, block).max(axis=2)
    return np.repeat(peaks, block, axis=1)[:, : magnitudes.shape[1]]


def _partial_sum_energy(terms: Array) -> Array:
    """The mean square that a partial sum of terms [tokens, slots, width] can have, whichever it holds."""
    _, slots, width = terms.shape
    energy: Array = (terms * terms).sum(axis=1)
    if slots > width:  # The Gram matrix would outgrow the terms, so take its worst case.
        return np.asarray(energy * slots)
    directions = quotient(terms, np.sqrt(energy)[:, None])
    agreement = np.maximum(directions @ directions.transpose(0, 2, 1), 0).sum(axis=(1, 2))
    return np.asarray(energy * quotient(agreement, np.count_nonzero(energy, axis=1))[:, None])

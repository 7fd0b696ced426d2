"""Conforming kernels, simulated on the data at hand.

The statistical tests take rounding errors to be independent and unbiased. Data can make them neither, so
before such a test fails a kernel, it is tried on these.
"""

import random
from functools import cache

import numpy as np

from moespec.spec.activation_schemes import ActivationScheme
from moespec.spec.tensors import Array
from .accumulator import truncation
from .arithmetic import INT8_PEAK, Arithmetic, block_peaks, norm_allowance
from .codes import Codes
from .estimate import Estimate, quotient
from .float_types import FLOAT16, FLOAT32, TF32, FloatType, float_type
from .functions import Activation
from .matrices import Matrices


class Witness(Arithmetic):
    """Really rounds, where ``Arithmetic`` bounds. ``number`` seeds its choices.

    It takes ``share`` of the permitted roundings. ``lean`` is 1 for a kernel with every permitted bias away
    from zero, and -1 for one with every bias toward zero. If ``shifted``, it rounds to grids that are
    stretched a little: equal values still err alike, but not as they do for the other witnesses.
    """

    def __init__(
        self, like: Arithmetic, number: int = 0, *, share: float = 1, lean: int = 0, shifted: bool = False
    ) -> None:
        super().__init__(
            like.storage,
            tf32=like.tf32,
            fp8_run=like.fp8_run,
            float16_scales=like.float16_scales,
            way=like.way,
        )
        self.number, self.share, self.lean, self.shifted = number, share, lean, shifted

    def output(self, values: Array, number_format: FloatType) -> Array:
        """A shifted witness has taken the last rounding on its own grid."""
        return values if self.shifted else number_format.nearest(values)

    def read(self, array: Array) -> Estimate:
        return Estimate(self._flushed(array.astype(np.float64), float_type(array.dtype)))

    def narrow(self, array: Array, site: str) -> Estimate:
        return self._rounded(self.read(array).value, site, self.storage, 1.0)

    def either(self, value: Array, other: Array, site: str) -> Estimate:
        return Estimate(other if self._takes(site) else value)

    def round(self, number: Estimate, site: str, target: FloatType | None = None) -> Estimate:
        return self._rounded(number.value, site, target or self.storage, self._stretch(site))

    def activate(self, z: Estimate, activation: Activation) -> Estimate:
        value = activation.function(z.value)
        error = activation.allowance(np.abs(z.value), np.abs(value))
        return Estimate(value + self.lean * np.sign(value) * error)

    def dequantize(self, codes: Array, scales: Array) -> Estimate:
        weights = codes * self.narrow(scales[..., None], "scale").value
        return self.round(Estimate(weights.reshape(len(codes), -1)), "dequantised weight")

    def dequantize_floats(self, levels: Array, scales: Array, whole: Array | None) -> Estimate:
        def rounded(values: Array, site: str) -> Array:
            return self._nearest(values, site, self.storage) if self._takes(site) else values

        scale = rounded(self.read(scales).value, "scale")
        if whole is not None:
            scale = rounded(scale * rounded(self.read(whole).value, "tensor scale"), "both scales")
        return self.round(
            Estimate((levels * scale[..., None]).reshape(len(levels), -1)), "dequantised weight"
        )

    def quantize(self, rows: Estimate, scheme: ActivationScheme, calibrated: Array, site: str) -> Estimate:
        values = Codes(rows, scheme, calibrated, self.way).simulated(self.lean, computed=site == "h")
        return self.round_operand(Estimate(values))

    def round_operand(self, rows: Estimate) -> Estimate:
        return self.round(rows, "operand")

    def normalize(self, y: Estimate, epsilon: float) -> Estimate:
        root = np.sqrt((y.value**2).mean(axis=1, keepdims=True) + epsilon)
        return Estimate(y.value / root * (1 + self.lean * norm_allowance(y.value.shape[1])))

    def coarsen(self, rows: Estimate, block: int, site: str) -> Estimate:
        if not self._takes(site):
            return rows
        step = block_peaks(np.abs(rows.value), block) / INT8_PEAK * self._stretch(site)
        stored = FLOAT16.nearest(step) if self.float16_scales else step
        return Estimate(np.rint(quotient(rows.value, step)) * stored)

    def accumulate(
        self,
        rows: Estimate,
        experts: Array,
        matrices: Matrices,
        start: Array | float = 0.0,
        *,
        integers: bool = False,
    ) -> Estimate:
        count, depth = rows.value.shape
        left, value = self._operand(rows).value, np.zeros((count, matrices.width))
        for run, results, weights in matrices.slabs(experts, depth):
            right = self._operand(weights).value.T
            value[run, results] = product = left[run] @ right
            if self.fp8_run and self.lean < 0:
                sums = np.abs(left[run]) @ np.abs(right), left[run] ** 2 @ right**2
                value[run, results] *= 1 - truncation(product, *sums, depth, int(min(self.fp8_run, depth)))[0]
        # An accumulator that truncates, or that adds one value many times, drifts in step with its length.
        return Estimate(value if integers else value * (1 + self.lean * depth * FLOAT32.unit))

    def total(self, terms: Estimate) -> Estimate:
        order = list(range(terms.value.shape[1]))
        if self.number:
            draw = _draws(self.number, "order")
            order.sort(key=lambda _: draw.random())
        running = terms.value[:, order[0]]
        for slot in order[1:]:
            running = self.round(Estimate(running), "partial sum").value + terms.value[:, slot]
        return self.round(Estimate(running), "sum")

    def _operand(self, number: Estimate) -> Estimate:
        if self.tf32 and self.lean < 0:
            return Estimate(TF32.truncated(number.value))
        return self._rounded(number.value, "tf32", TF32, 1.0) if self.tf32 else number

    def _rounded(self, values: Array, site: str, target: FloatType, stretch: float) -> Estimate:
        if not self._takes(site):
            return Estimate(values)
        if stretch == 1:
            rounded = self._nearest(values, site, target, ties_away=self.lean > 0)
            return Estimate(self._flushed(rounded, target))
        return Estimate(target.nearest(values * stretch) / stretch)

    def _nearest(self, values: Array, site: str, target: FloatType, *, ties_away: bool = False) -> Array:
        return target.nearest(values, ties_away=ties_away)

    def _stretch(self, site: str) -> float:
        return 1 + _first_draw(self.number, site) / 8 if self.shifted else 1.0

    def _takes(self, site: str) -> bool:
        if self.tf32 and self.lean < 0:
            return False  # An operand that is already rounded loses nothing more to tf32.
        return _first_draw(self.number, site) < self.share

    def _flushed(self, values: Array, number_format: FloatType) -> Array:
        """In place."""
        if self.lean < 0:
            values[(values < number_format.tiny) & (values > -number_format.tiny)] = 0
        return values


class Rough(Witness):
    """Its accumulator also errs as a long run of equal terms makes it, which shows where the sums cancel."""

    def accumulate(
        self,
        rows: Estimate,
        experts: Array,
        matrices: Matrices,
        start: Array | float = 0.0,
        *,
        integers: bool = False,
    ) -> Estimate:
        lengths = np.zeros((experts.max(initial=0) + 1, matrices.width))

        def slab(expert: int, results: slice) -> Estimate:
            weights = matrices.slab(expert, results)
            lengths[expert, results] = np.sqrt(np.vecdot(weights.value, weights.value))
            return weights

        value = super().accumulate(rows, experts, Matrices(matrices.width, slab), integers=integers).value
        largest = np.linalg.norm(rows.value, axis=1, keepdims=True) * lengths[experts] / 2 + start
        return Estimate(value if integers else value + rows.value.shape[1] * FLOAT32.unit * largest / 4)

    def total(self, terms: Estimate) -> Estimate:
        """A term that comes with a bound, as one that a kernel may leave out does, is at its far end."""
        return Estimate(super().total(terms).value + terms.fields()[1].sum(axis=1))


class Wary(Witness):
    """Takes no rounding, and leaves a token unspecified if a value comes anywhere near overflow."""

    def __init__(self, like: Arithmetic) -> None:
        super().__init__(like, share=0)

    def total(self, terms: Estimate) -> Estimate:
        return super().total(terms).within(self.storage, 4 * np.abs(terms.value).sum(axis=1))

    def _rounded(self, values: Array, site: str, target: FloatType, stretch: float) -> Estimate:
        return Estimate(values).within(target, 4 * np.abs(values))


class Flipping(Witness):
    """Takes no rounding, but the largest code in each row of h is too large by ``excess`` of itself."""

    def __init__(self, like: Arithmetic, excess: float) -> None:
        super().__init__(like, share=0)
        self._excess = excess

    def quantize(self, rows: Estimate, scheme: ActivationScheme, calibrated: Array, site: str) -> Estimate:
        values = super().quantize(rows, scheme, calibrated, site).value
        if site == "h":
            values[np.arange(len(values)), np.abs(values).argmax(axis=1)] *= 1 + self._excess
        return Estimate(values)


def _draws(number: int, site: str) -> random.Random:
    return random.Random(f"{number} {site}")


@cache
def _first_draw(number: int, site: str) -> float:
    return _draws(number, site).random()


def ideal(like: Arithmetic) -> Witness:
    """The kernel that takes no rounding at all."""
    return Witness(like, share=0)


def extreme_witnesses(like: Arithmetic) -> list[Witness]:
    """The kernel that takes every rounding, then the one that takes none: unbiased, and leaning each way."""
    return [Witness(like, share=share, lean=lean) for share in (1, 0) for lean in (0, 1, -1)]


def varied_witnesses(like: Arithmetic) -> list[Witness]:
    """Kernels without bias. Six take ever more of the roundings, and five take all on shifted grids."""
    return [
        *(Witness(like, number, share=number / 6) for number in range(6)),
        *(Witness(like, number, shifted=True) for number in range(6, 11)),
    ]


def doubting_witnesses(like: Arithmetic, *, few: bool) -> list[Witness]:
    """Between them, these err about as much as any conforming kernel, on any data."""
    first = [Rough(like, lean=1), Witness(like, lean=-1), Witness(like, 11, shifted=True)]
    return first if few else [*first, *extreme_witnesses(like)[3:], *varied_witnesses(like)]

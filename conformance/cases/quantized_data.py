"""Matrices in every weight format, and the calibrated scales of the activation schemes.

Scales are drawn as numbers, so that "exponents" can multiply them, and `stored_scales` encodes them last.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import cycle

import numpy as np

from moespec.spec import elements
from moespec.spec.activation_schemes import SCHEMES, ActivationScheme
from moespec.spec.tensors import Array, Tensors
from moespec.spec.weight_formats import WeightFormat, parts_of_rows, weight_format
from .case import Signature
from .conditions import Point
from .generator import Settings
from .random import Random, Shape
from .values import one_hot, quantized_matrices, zero_sum

E4M3, E2M1 = "float8_e4m3fn", "float4_e2m1fn"
# The powers of two by which the levels of a block may exceed small integer weights.
_EXACT_EXPONENTS = {"uint4": (0, 1), "uint8": (0, 3), E2M1: (-1, 1), E4M3: (-7, 4)}
# The patterns whose codes are drawn each by itself.
_UNIFORM = ("normal", "every_code", "high_zeros", "poisoned")


@dataclass(frozen=True)
class Stored:
    """Matrices of one shape in the format of some settings. ``names`` are those of their four inputs."""

    s: Settings
    names: tuple[str, ...]
    shape: Shape
    gating: str = "none"

    @cached_property
    def form(self) -> WeightFormat:
        return weight_format(self.s)

    @property
    def scale_dtype(self) -> str:
        return str(self.s["scale_dtype"] or self.form.scales[0])

    @cached_property
    def blocks(self) -> Shape:
        return self.form.stored_shapes(self.shape, self.gating)[1]

    @property
    def parts(self) -> Shape:
        """The shape of the tensor scales."""
        return self.shape[0], 1 if self.gating == "none" else 2

    def signature(self) -> Signature:
        codes, scales, zeros, tensor_scales = self.names
        found: Signature = {
            codes: ("uint8", self.form.stored_shapes(self.shape)[0]),
            scales: (self.scale_dtype, self.blocks),
        }
        if self.s["zeros"]:
            found[zeros] = ("uint8", self.blocks)
        if self.form.tensor_scale:
            found[tensor_scales] = ("float32", self.parts if tensor_scales == "t1" else self.parts[:1])
        return found

    def real(self, random: Random, pattern: str) -> Tensors:
        """Like `values.matrices`, with some patterns that only codes have."""
        if pattern == "every_scale":
            return self._every_scale(random)
        codes, scales, zeros = self._drawn(random, pattern)
        tensor_scales = np.ones(self.parts)
        if self.form.tensor_scale:
            # As a quantiser leaves them: the scales lie high in E4M3's range, and gate's differ from up's.
            largest = np.abs(scales).max(axis=(1, 2))[:, None] + 2.0**-40
            tensor_scales = largest / 448 * random.uniform(1, 2, self.parts)
            tensor_scales *= random.powers_of_two(0, 4, self.parts)
            scales = np.abs(scales) / self._of_blocks(tensor_scales)
        elif self.scale_dtype == "uint8":
            exponents = np.frexp(scales)[1] - 1 + random.integers(0, 1, self.blocks) * (pattern in _UNIFORM)
            scales = np.ldexp(1.0, np.where(scales == 0, -127, exponents))
        if pattern == "poisoned":
            self._poison(random, codes, scales, tensor_scales)
        return self._named(codes, scales, zeros, tensor_scales)

    def exact(self, random: Random, weights: Array, units: tuple[float, ...] = (1, 1)) -> Tensors:
        """Small integers times the power of two of gate or of up, with levels that vary by block."""
        form = self.form
        factors = random.powers_of_two(*_EXACT_EXPONENTS[form.element], self.blocks)
        if form.block_rows == 1:
            peaks = np.abs(elements.in_blocks(weights, form.block_columns)).max(axis=-1)
            factors = np.where(peaks * factors > elements.top(form.element), 1, factors)
        levels = weights * self._spread(factors.astype(np.float32))
        codes, zeros = self._with_zeros(random, levels) if self.s["zeros"] else (form.encode(levels), None)
        unit = np.broadcast_to(np.array(units[: self.parts[1]], float), self.parts)
        tensor_scales = unit * random.powers_of_two(-5, 0, self.parts)
        scales = self._of_blocks(unit / tensor_scales if form.tensor_scale else unit) / factors
        return self._named(codes, scales, zeros, tensor_scales)

    def encoded(self, values: Tensors) -> Tensors:
        """E4M3 has no room for "exponents", so the tensor scales take them over."""
        _, name, _, tensor_scales = self.names
        if self.form.tensor_scale:
            exponent = self.s.get("exponents", {}).get(name, 0)
            return {
                name: stored_scales(np.ldexp(values[name], -exponent), E4M3),
                tensor_scales: np.ldexp(values[tensor_scales], exponent),
            }
        return {name: stored_scales(values[name], self.scale_dtype)}

    def _drawn(self, random: Random, pattern: str) -> tuple[Array, Array, Array | None]:
        """Codes, scales of any value, and zero points."""
        form, element = self.form, self.form.element
        if pattern == "lone_codes":
            levels, scales = _lone_levels(random, self.shape, element), random.uniform(1, 2, self.blocks)
            scales /= elements.top(element)
        elif "float" in element:
            codes, scales = _float_codes(
                random, self.shape, element, self.blocks, every=pattern == "every_code"
            )
            if pattern in _UNIFORM:
                return codes, scales, None
            levels, scales = _float_levels(random, pattern, form.decode(codes), scales, elements.top(element))
        else:
            usual = "normal" if pattern in _UNIFORM else pattern
            levels, scales = quantized_matrices(random, usual, self.shape, form.bits, self.blocks[-1])
            scales = scales[:, : self.blocks[1]]
        if not self.s["zeros"]:
            return form.encode(levels), scales, None
        if pattern not in (*_UNIFORM, "odd_scales"):
            codes, zeros = self._with_zeros(random, levels)
            return codes, scales, zeros
        middle = elements.middle(element)
        ranges = {"every_code": (0, 2 * middle - 1), "high_zeros": (middle, 2 * middle + 3)}
        zeros = random.integers(*ranges.get(pattern, (middle // 2, 3 * middle // 2)), self.blocks)
        return form.encode(levels), scales, zeros

    def _named(self, *tensors: Array | None) -> Tensors:
        return {name: each for name, each in zip(self.names, tensors, strict=True) if each is not None}

    def _spread(self, per_block: Array) -> Array:
        return self.form.spread(per_block, self.shape, self.gating)

    def _of_blocks(self, per_part: Array) -> Array:
        """A value of gate and one of up, for each row of the scales."""
        return per_part[:, parts_of_rows(self.blocks[1], self.gating)[0], None]

    def _with_zeros(self, random: Random, levels: Array) -> tuple[Array, Array]:
        """Each block takes any zero point that leaves its levels within the codes."""
        blocks = elements.in_blocks(levels.astype(np.int16), self.form.block_columns)
        lowest = np.maximum(-blocks.min(axis=-1), 0)
        highest = 2**self.form.bits - 1 - np.maximum(blocks.max(axis=-1), 0)
        zeros = lowest + random.integers(0, 1 << 20, self.blocks) % (highest - lowest + 1)
        shifted = levels + self._spread(zeros.astype(np.int16)) - elements.middle(self.form.element)
        return self.form.encode(shifted), zeros

    def _every_scale(self, random: Random) -> Tensors:
        """The rows count through the scales' codes. Each has one small level, so the largest can be used."""
        experts, rows, across = self.blocks
        first, last = self.s["scale_codes"] if self.scale_dtype == "uint8" else (0, 126)
        codes = (first + np.arange(experts * rows) % (last - first + 1)).astype(np.uint8)
        scales = elements.scale_values(codes.view(self.scale_dtype)).reshape(experts, rows, 1)
        levels = one_hot(random, self.shape) * random.choices((-1, -0.5, 0.5, 1), (*self.shape[:2], 1))
        tensor_scales = np.full(self.parts, 1 / 64)
        return self._named(self.form.encode(levels), scales.repeat(across, axis=2), None, tensor_scales)

    def _poison(self, random: Random, codes: Array, scales: Array, tensor_scales: Array) -> None:
        """Every third expert, at both ends of a tensor, which the tiles of its neighbours touch."""
        is_float = self.scale_dtype not in ("uint8", E4M3)
        ways: list[tuple[Array, float]] = [(codes, 0x7F), (codes, 0xFF)] * (self.form.element == E4M3)
        ways += [(scales, np.inf), (scales, -np.inf)] * is_float
        ways += [(scales, -1.0), (tensor_scales, np.inf)] * self.form.tensor_scale
        turns = cycle([(scales, np.nan), *random.shuffled(ways)])
        for expert, (tensor, poison) in zip(range(1, self.shape[0], 3), turns, strict=False):
            tensor[expert].flat[[0, -1]] = poison


def layer_of(s: Settings, layer: str, shape: Shape) -> Stored:
    """The first or second matrices of QuantizedExperts."""
    return Stored(
        s, tuple(letter + layer for letter in "wszt"), shape, s["gating"] if layer == "1" else "none"
    )


def stored_scales(values: Array, dtype: str) -> Array:
    """Those of E8M0 are powers of two or NaN."""
    if dtype == "uint8":
        return np.where(np.isnan(values), 255, np.clip(np.frexp(values)[1] + 126, 0, 254))
    return values.astype(np.float32)


def every_code(random: Random, shape: Shape, element: str) -> Array:
    """All bytes that hold no NaN, each as often as the others."""
    usable = np.array([byte for byte in range(256) if element != E4M3 or byte & 0x7F != 0x7F], np.uint8)
    return np.asarray(usable[random.permutations((math.prod(shape),)) % len(usable)].reshape(shape))


def scheme_of(s: Settings) -> ActivationScheme | None:
    return SCHEMES.get(s.get("activation_scheme", ""))


def calibrated_signature(s: Settings, experts: int, *names: str) -> Signature:
    scheme = scheme_of(s)
    shape = (experts if s["per_expert"] else 1,)
    return dict.fromkeys(names, ("float32", shape)) if scheme and scheme.calibrated else {}


def calibrated_scales(random: Random, s: Settings, experts: int, peak: float) -> Array:
    """Near those that a calibration on values up to this peak gives, so that some values saturate."""
    scheme, shape = SCHEMES[s["activation_scheme"]], (experts if s["per_expert"] else 1,)
    reach = elements.top(scheme.element) * (448 if scheme.scale else 1)
    lowest, highest = s.get("calibration", (-1, 1))
    factors = random.uniform(1, 1.5, shape) * random.powers_of_two(lowest, highest, shape)
    return np.asarray(factors * peak / reach)


def settings_at(point: Point, scales: str, zeros: str) -> Settings:
    """For `Generator.place`."""
    return {
        "scale_dtype": point[f"dtype({scales})"],
        "zeros": int(point[f"present({zeros})"]),
        "per_expert": int((point["A"] or 1) > 1),
    }


def needs(s: Settings, scales: str, zeros: str) -> list[str]:
    return {
        "every_scale": [f"dtype({scales}) in ('uint8', '{E4M3}')"],
        "high_zeros": [f"present({zeros}) and bits == 4"],
    }.get(s["matrix"], [])


def _float_codes(
    random: Random, shape: Shape, element: str, blocks: Shape, *, every: bool
) -> tuple[Array, Array]:
    """Codes are drawn as such, so that gigabytes need no wider copy."""
    usual, deviation = _usual_codes(element)
    stored = (*shape[:-1], shape[-1] * elements.bits_of(element) // 8)
    codes = every_code(random, stored, element) if every else usual[random.octets(stored)]
    return codes, random.uniform(0.4, 1.5, blocks) / math.sqrt(shape[-1]) / deviation


def _float_levels(
    random: Random, pattern: str, levels: Array, scales: Array, top: float
) -> tuple[Array, Array]:
    """Ordinary levels and scales, changed as `values.quantized_matrices` changes integers."""
    *rows, K = levels.shape
    match pattern:
        case "odd_scales":
            return levels, scales * random.choices((0, -1, -1, 1, 2, 1 / 64), scales.shape)
        case "positive":
            return np.abs(levels), scales / math.sqrt(K)
        case "extreme":
            return random.choices((-top, top), (*rows, 1)).repeat(K, axis=-1), scales / math.sqrt(K)
        case "zero_sum":
            return zero_sum(levels), scales[..., :1].repeat(scales.shape[-1], axis=-1)
        case "one_hot":
            return one_hot(random, levels.shape) * np.float32(4), np.full(scales.shape, 1 / 4)
    raise ValueError(f"unknown quantized matrix {pattern!r}")


def _lone_levels(random: Random, shape: Shape, element: str) -> Array:
    """The rows have one weight each, which go through all codes, so that no large one hides a small one."""
    levels = elements.decode(every_code(random, (*shape[:-1], 1), element), element)[..., :1]
    return np.asarray(one_hot(random, shape) * levels)


@cache
def _usual_codes(element: str) -> tuple[Array, float]:
    """A byte for each random byte, and about the deviation of their levels. Most E4M3 levels are large."""
    if element == E2M1:
        return np.arange(256, dtype=np.uint8), 2.9
    even = (np.arange(256) - 127.5) / 127.5
    return elements.encode(elements.nearest(448 * even * np.abs(even), element), element), 200.0

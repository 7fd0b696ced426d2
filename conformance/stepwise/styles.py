"""Ways of doing arithmetic that all conform. They share no code with the judge."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from moespec.spec.tensors import BFLOAT16, Array, round_to
from .codes import CodeType

ALL_ROUNDINGS = frozenset(
    {"x", "weight", "product", "z", "activation", "offset", "h", "y", "term", "partial sum"}
    | {"scale", "dequantised", "c1", "c2", "rank", "operand", "cap", "norm", "gain"}
)


@dataclass(frozen=True)
class Style:
    name: str
    roundings: frozenset[str] = frozenset()
    """The intermediates that are rounded to the storage type."""
    working_type: str = "float32"
    dot_order: Literal["blas", "sequential", "blocked", "truncating", "one sign first"] = "blas"
    slot_order: Literal["forward", "backward", "tree"] = "forward"
    functions: Literal["libm", "exp2", "approximate"] = "libm"
    ties_away: bool = False
    flushes: bool = False
    int8_block: int | None = None
    """Where it may, it quantises activations in blocks of this size; 0 is the size of the weights' blocks."""
    splits_zeros: bool = False
    """With int8 activations it multiplies by the codes, and subtracts the zero points' share afterwards."""
    cuts_scales: bool = False
    mx_rule: Literal["up", "floor", "nearest"] = "up"
    quotients: Literal["divide", "reciprocal"] = "divide"
    code_ties: Literal["even", "away", "zero"] = "even"
    peak_floor: float = 0.0
    scales_after: bool = False
    """Under a scheme it sums the products of levels, and applies the scales to each block's sum."""
    weighs_codes: bool = False
    """With a weight on the input, it quantises x first."""
    sums_by_rank: bool = False
    """Each rank adds up the slots that it serves, and returns one row for a token."""
    weighs_hidden: bool = False
    """Across ranks, the routing weight multiplies h wherever that needs no option."""
    tf32: bool = False
    fp8_accumulator: bool = False
    early_weight: bool = False
    float16_scales: bool = False
    stepwise_silu: bool = False
    coarse_sigmoid: bool = False
    any_tie: bool = False
    any_order: bool = False
    rounded_weights: bool = False
    garbage: float = math.nan
    """What it leaves where nothing is specified."""

    @property
    def options(self) -> tuple[str, ...]:
        """What a backend of this style has to declare."""
        of_layers = ("tf32", "fp8_accumulator", "early_weight", "float16_scales", "stepwise_silu")
        of_routers = ("coarse_sigmoid", "any_tie", "any_order", "rounded_weights")
        return tuple(name for name in (*of_layers, *of_routers) if getattr(self, name))

    def read(self, array: Array) -> Array:
        return self._flushed(array.astype(self.working_type), array.dtype)

    def store(self, values: Array, dtype: np.dtype[Any]) -> Array:
        values = self._flushed(values, dtype)
        if self.ties_away and dtype != np.float32:
            values = values.astype(np.float64) * (1 + 2.0**-40)
        return round_to(values, dtype)

    def cast(self, values: Array, dtype: np.dtype[Any], site: str) -> Array:
        return self.read(self.store(values, dtype)) if site in self.roundings else values

    def dot(self, rows: Array, weights: Array, dtype: np.dtype[Any]) -> Array:
        """[count, depth] times the transpose of [results, depth]."""
        if self.tf32:
            rows, weights = cut_to_ten_bits(rows), cut_to_ten_bits(weights)
        depth, product = rows.shape[1], np.zeros((len(rows), len(weights)), rows.dtype)
        if self.dot_order == "blas":
            product = rows @ weights.T
        elif self.dot_order == "one sign first":
            signs = [(np.maximum(each, 0), np.minimum(each, 0)) for each in (rows, weights.T)]
            for left, right in ((0, 0), (1, 1), (0, 1), (1, 0)):
                product += signs[0][left] @ signs[1][right]
        elif self.dot_order == "sequential" and rows.size * len(weights) <= 2**18:
            product = np.multiply(rows.T[:, :, None], weights.T[:, None, :], order="C").sum(axis=0)
        else:
            step = max(8, depth // (16 if self.dot_order == "sequential" else 5))
            for start in reversed(range(0, depth, step)):
                part = rows[:, start : start + step] @ weights[:, start : start + step].T
                product = _truncated_sum(product, part) if self.dot_order == "truncating" else product + part
        return self._flushed(product, product.dtype)

    def fp8_dot(self, rows: Array, weights: Array) -> Array:
        """The same for E4M3 levels."""
        if not self.fp8_accumulator:
            return np.asarray(rows @ weights.T)
        # A few rows at a time, so that their products stay in the cache.
        step, columns = 1 + 2**12 // len(weights), np.ascontiguousarray(weights.T, np.float32)
        product = np.empty((len(rows), len(weights)), rows.dtype)
        for start in range(0, len(rows), step):
            product[start : start + step] = _hopper_dot(rows[start : start + step], columns)
        return product

    def nearest_levels(self, quotients: Array, kind: CodeType) -> Array:
        return kind.nearest(quotients, self.code_ties)

    def total(self, terms: Iterable[Array], dtype: np.dtype[Any]) -> Array:
        """The sum of one or more terms, not yet stored."""
        pending = list(terms)[:: -1 if self.slot_order == "backward" else 1]
        while len(pending) > 1:
            summed = self.cast(pending.pop(0) + pending.pop(0), dtype, "partial sum")
            pending.insert(len(pending) if self.slot_order == "tree" else 0, summed)
        return pending[0]

    def exp(self, z: Array) -> Array:
        power: Array = np.exp2(z * math.log2(math.e)) if self.functions == "exp2" else np.exp(z)
        return self._flushed(power, power.dtype)

    def sigmoid(self, z: Array, *, coarse: bool = False) -> Array:
        result: Array = 0.5 + 0.5 * np.tanh(z / 2) if coarse else 1 / (1 + self.exp(-z))
        return result

    def tanh(self, z: Array) -> Array:
        result: Array = np.tanh(z) if self.functions == "libm" else 1 - 2 / (1 + self.exp(2 * z))
        return result

    def softplus(self, z: Array) -> Array:
        if self.functions == "libm":
            return np.where(z > 20, z, np.log1p(self.exp(z)))
        return np.asarray(np.maximum(z, 0) + np.log1p(self.exp(-np.abs(z))))

    def best(self, keys: Array, count: int) -> Array:
        """The indices of each row's largest keys: by default best first, with ties to the lower index."""
        places = np.arange(keys.shape[-1])
        if self.any_tie:  # Neither the lower nor the higher index always wins.
            places = places[np.argsort((places + 1) * 3 % 5, kind="stable")]
        best: Array = places[np.argsort(-keys[..., places], axis=-1, kind="stable")[..., :count]]
        return np.sort(best)[..., ::-1] if self.any_order else best

    def softmax(self, logits: Array, epsilon: float = 0.0) -> Array:
        powers = self.exp(logits - logits.max(axis=-1, keepdims=True))
        total = powers.sum(axis=-1, keepdims=True) + epsilon
        scores: Array = powers / total if self.functions == "libm" else powers * (1 / total)
        return scores

    def activate(self, z: Array, name: str, alpha: float = 1.0) -> Array:
        result: Array
        if name == "silu":
            result = z * self.sigmoid(alpha * z, coarse=self.functions == "approximate")
        elif name == "gelu":
            result = 0.5 * z * (1 + self._erf(z * math.sqrt(0.5)))
        elif name == "gelu_tanh":
            result = 0.5 * z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z)))
        else:
            result = np.maximum(z, 0) ** (2 if name == "relu2" else 1)
        return result

    def _erf(self, z: Array) -> Array:
        if self.working_type == "float64":
            return np.asarray(np.vectorize(math.erf, otypes=[z.dtype])(z))
        # Abramowitz and Stegun, formula 7.1.26.
        t = 1 / (1 + 0.3275911 * np.abs(z))
        series = t * (
            0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))
        )
        result: Array = np.sign(z) * (1 - series * self.exp(-z * z))
        return result

    def _flushed(self, values: Array, dtype: np.dtype[Any]) -> Array:
        if not self.flushes:
            return values
        tiny = np.finfo(np.float32 if dtype == BFLOAT16 else dtype).smallest_normal
        return np.where(np.abs(values) < tiny, 0, values)


def cut_to_ten_bits(values: Array) -> Array:
    return (
        (values.astype(np.float32).view(np.int32) & np.int32(-(2**13))).view(np.float32).astype(values.dtype)
    )


def _hopper_dot(rows: Array, columns: Array) -> Array:
    """Tensor cores align the running sum and 32 products to the largest, and cut each to 14 bits."""
    running = np.zeros((len(rows), columns.shape[1]), np.float32)
    for start in range(0, len(columns), 32):
        run = slice(start, start + 32)
        terms = np.multiply(rows.T[run, :, np.newaxis], columns[run, np.newaxis], dtype=np.float32, order="C")
        largest = np.maximum(np.abs(terms).max(axis=0), np.abs(running))
        step = np.ldexp(np.float32(1), np.frexp(largest)[1] - 14)
        terms /= step
        running = (np.trunc(running / step) + np.trunc(terms, out=terms).sum(axis=0)) * step
        running = (running.view(np.int32) & np.int32(-(2**10))).view(np.float32)
    return running


def _truncated_sum(left: Array, right: Array) -> Array:
    """As a tensor core adds: toward zero."""
    exact = left.astype(np.float64) + right
    return (exact.view(np.int64) & np.int64(-(2**29))).view(np.float64).astype(np.float32)


# Faults are planted in each of these two. Rounding is the noise that a small fault could hide in. Sums
# stay wide, or the last cast would have nothing left to round.
FLOAT32 = Style("float32", int8_block=0, garbage=0)
LOW_PRECISION = Style("low-precision", ALL_ROUNDINGS - {"partial sum"}, int8_block=0, garbage=0)

STYLES = (
    Style("float64", working_type="float64"),
    Style(
        "fused",
        frozenset({"h"}),
        functions="exp2",
        slot_order="backward",
        quotients="reciprocal",
        peak_floor=1e-4,
        scales_after=True,
        sums_by_rank=True,
    ),
    Style("every-rounding", ALL_ROUNDINGS, dot_order="sequential", int8_block=0, mx_rule="nearest"),
    Style(
        "every-rounding-ties-away",
        ALL_ROUNDINGS,
        dot_order="blocked",
        slot_order="backward",
        functions="approximate",
        ties_away=True,
        flushes=True,
        cuts_scales=True,
        code_ties="away",
        quotients="reciprocal",
        peak_floor=1e-10,
        weighs_hidden=True,
    ),
    Style(
        "tensor-core",
        frozenset({"z", "h", "y", "dequantised", "c2"}),
        dot_order="truncating",
        functions="exp2",
        flushes=True,
        cuts_scales=True,
        mx_rule="floor",
        peak_floor=2.0**-9,
        weighs_codes=True,
    ),
    Style(
        "int8-activations",
        frozenset({"scale", "c1"}),
        slot_order="tree",
        ties_away=True,
        int8_block=32,
        splits_zeros=True,
        code_ties="zero",
        scales_after=True,
    ),
    Style(
        "narrow-sums",
        frozenset({"weight", "term", "partial sum", "product", "rank", "operand"}),
        dot_order="one sign first",
        slot_order="tree",
        functions="approximate",
        mx_rule="floor",
        code_ties="zero",
        sums_by_rank=True,
    ),
    Style("fp8-accumulator", frozenset({"z", "h", "y"}), scales_after=True, fp8_accumulator=True),
    Style("early-weight", frozenset({"z"}), scales_after=True, early_weight=True),
    Style("float16-scales", frozenset({"y"}), int8_block=32, float16_scales=True),
    Style("tf32", frozenset({"activation", "y"}), tf32=True),
    Style("stepwise-silu", LOW_PRECISION.roundings | {"argument", "sigmoid"}, stepwise_silu=True),
    Style("coarse-sigmoid", coarse_sigmoid=True),
    Style("any-tie", frozenset({"rank", "y"}), any_tie=True),
    Style("any-order", any_order=True),
    Style("rounded-weights", ties_away=True, flushes=True, rounded_weights=True),
)

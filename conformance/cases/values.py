"""Patterns of real-valued tokens and matrices, scaled so that results are of order 1."""

import math

import numpy as np

from moespec.spec.tensors import Array
from .factors import levels
from .random import Random, Shape

HARD_TOKENS = levels("tokens", ("scaled", "vanishing", "poisoned", "loud", "outliers"))
# Many small terms after a large one; and values whose differences a narrower type would lose.
FINE_SUMS = {
    "small_terms": {"tokens": "large_head", "matrix": "positive"},
    "cancelling": {"tokens": "near_one", "matrix": "zero_sum"},
}
# The least and the greatest exponent that leaves room for a product of three values.
_EXPONENTS = {"float16": (-12, 3), "bfloat16": (-24, 20), "float32": (-24, 20)}
_TINY = {"float16": -22, "bfloat16": -124, "float32": -124}
SIGNIFICANT_BITS = {"float16": 11, "bfloat16": 8, "float32": 24}


def tokens(random: Random, pattern: str, shape: Shape, dtype: str) -> Array:
    """A matrix with a token a row."""
    if pattern == "normal":
        return random.normal(shape, dtype=dtype)
    T, H = shape
    x = random.normal(shape, dtype="float64")
    match pattern:
        case "scaled":
            x *= random.powers_of_two(*_EXPONENTS[dtype], (T, 1))
        case "vanishing":
            x[::4] = 0
            x[1::4] *= math.ldexp(1, _TINY[dtype])
            x[2::4, : H // 2] = 0
        case "poisoned":
            for token, poison in zip(range(0, T, 3), [np.nan, np.inf, -np.inf] * T, strict=False):
                x[token, random.pick((0, H - 1, random.integer(0, H - 1)))] = poison
        case "loud":
            # Far enough out for exp to overflow on either side.
            x *= random.choices((3, 8, 20, 60), (T, 1))
        case "wide":
            # Some tokens lie wholly in an activation's negative tail, where its forms differ most.
            x *= random.choices((1, 2, 5), (T, 1))
            x[::3] = random.uniform(-4.5, -2.5, x[::3].shape)
        case "uneven" | "faint":
            # Each block of any scheme has a scale of its own, and some have none.
            for block in (16, 128):
                sizes = random.choices((0, 1 / 16, 1 / 4, 1 / 2, 1, 1, 2), (T, -(-H // block)))
                x *= sizes.repeat(block, axis=1)[:, :H]
            if pattern == "faint":
                x *= random.powers_of_two(_EXPONENTS[dtype][0], -2, (T, 1))
        case "outliers":
            x[:, random.pick((0, H - 1))] *= 3 * math.sqrt(H)
        case "large_head":
            x = np.abs(x)
            x[:, 0] = H / 2
        case "near_one":
            x = 1 + x * math.ldexp(1, 4 - min(SIGNIFICANT_BITS[dtype], 16))
        case "extreme":
            x = np.ones(shape) * random.choices((-1, 1, 1), (T, 1))
        case "special":
            return special_values(random, shape, dtype)
        case _:
            raise ValueError(f"unknown tokens {pattern!r}")
    return x


def special_values(random: Random, shape: Shape, dtype: str) -> Array:
    """Values from a type's whole range, with subnormals, infinities and NaN, for operators that move data."""
    least, greatest = {"float16": (-24, 13), "float64": (-1022, 1020)}.get(dtype, (-133, 125))
    finite = random.normal(shape, dtype="float64") * random.powers_of_two(least, greatest, shape)
    smallest = math.ldexp(1, least)
    specials = random.choices((np.nan, np.inf, -np.inf, 0.0, -0.0, smallest), shape)
    return np.where(random.chances(0.2, shape), specials, finite)


def matrices(random: Random, pattern: str, shape: Shape, dtype: str) -> Array:
    """Weights whose last axis is summed over."""
    K = shape[-1]
    match pattern:
        case "normal":
            return random.normal(shape, 1 / math.sqrt(K), dtype)
        case "positive":
            return np.abs(random.normal(shape, 1 / K))
        case "zero_sum":
            return zero_sum(random.normal(shape, 1 / math.sqrt(K), dtype).astype(np.float32))
        case "one_hot":
            return one_hot(random, shape)
        case "poisoned":
            # In the first and the last expert, to which kernels send the slots that have none.
            weights = random.normal(shape, 1 / math.sqrt(K), dtype)
            weights[0, 0, -1], weights[-1, -1, 0] = random.shuffled((np.nan, np.inf))
            return weights
    raise ValueError(f"unknown matrix {pattern!r}")


def biases(random: Random, pattern: str, shape: Shape) -> Array:
    """Biases to go with `matrices`. They must not drown the small results that some patterns are after."""
    return random.normal(shape, 1 / 4096 if pattern in ("one_hot", "zero_sum", "lone_codes") else 0.6)


def quantized_matrices(
    random: Random, pattern: str, shape: Shape, bits: int, blocks: int
) -> tuple[Array, Array]:
    """Signed codes of ``bits`` bits whose last axis is summed over, and a scale for each of its blocks."""
    K, top = shape[-1], 1 << (bits - 1)
    codes = random.octets(shape).view(np.int8)
    codes >>= 8 - bits
    # Uniform codes have a deviation of top / sqrt(3).
    scales = random.uniform(0.4, 1.5, (*shape[:-1], blocks)) * math.sqrt(3 / K) / top
    match pattern:
        case "normal":
            return codes, scales
        case "odd_scales":
            return codes, scales * random.choices((0, -1, -1, 1, 2, 1 / 64), scales.shape)
        case "positive":
            return codes & (top - 1), scales / math.sqrt(K)
        case "extreme":
            return random.choices((-top, top - 1), (*shape[:-1], 1)).repeat(K, axis=-1), scales / math.sqrt(K)
        case "zero_sum":
            return zero_sum(np.maximum(codes, 1 - top)), scales[..., :1].repeat(blocks, axis=-1)
        case "one_hot":
            return one_hot(random, shape) * (top // 2), np.full(scales.shape, 2 / top)
    raise ValueError(f"unknown quantized matrix {pattern!r}")


def zero_sum(values: Array) -> Array:
    half = values.shape[-1] // 2
    values[..., half : 2 * half] = -values[..., :half]
    return values


def one_hot(random: Random, shape: Shape) -> Array:
    """Each result is one input, so the bound on an activation is as tight as the type allows."""
    hot: Array = np.arange(shape[-1]) == random.integers(0, shape[-1] - 1, (*shape[:-1], 1))
    return hot.astype(np.int8)

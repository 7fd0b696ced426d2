"""Integer data whose results are exact in any order of summation, and in which every element still matters.

An input's columns come in equal pairs. A row of weights gives the two columns of each pair opposite values,
so they cancel, and has one *signal* weight besides. The result is small enough for bfloat16 however long the
row is, yet a lost or misplaced column, or an accumulator narrower than float32, spoils the cancellation.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moespec.spec.tensors import Array
from .random import Random, Shape
from .values import SIGNIFICANT_BITS, one_hot

# Every integer up to this is a bfloat16 value, and so a value of each other float type.
STORAGE_BUDGET = 256
# Sums of magnitudes stay two bits under float32's 2^24, for hardware that truncates as it aligns terms.
_ACCUMULATOR_BUDGET = 1 << 22
HARD_TO_ROUND = ("near_ties", "past_ties")


@dataclass(frozen=True)
class Pairing:
    """For each column, the index of its pair, and its sign there: 0 for the odd one out."""

    pair: Array
    sign: Array

    @classmethod
    def draw(cls, random: Random, columns: int) -> "Pairing":
        place = random.permutations((columns,))
        return cls(place // 2, np.where(place == columns - columns % 2, 0, 1 - 2 * (place % 2)))

    def inputs(self, random: Random, rows: Shape, low: int, high: int) -> Array:
        return random.integers(low, high, (*rows, len(self.pair)))[..., self.pair]

    def weights(self, random: Random, signal: Array, largest_input: int, largest_weight: int = 3072) -> Array:
        """A row for each element of ``signal``. Its product with `inputs` is the signal times one input."""
        columns = len(self.pair)
        largest = min(largest_weight, max(_ACCUMULATOR_BUDGET // (columns * largest_input), 1))
        magnitudes = [size for shift in range(11) for size in (1 << shift, 3 << shift) if size <= largest]
        choices = [sign * size for size in magnitudes or [0] for sign in (1, -1)]
        background = random.choices(np.array(choices, np.int16), (*signal.shape, (columns + 1) // 2))

        place = random.integers(0, columns - 1, (*signal.shape, 1))
        if columns % 2:
            # Nothing cancels against the odd column, so only a signal can show it.
            place[random.chances(0.2, place.shape)] = np.flatnonzero(self.sign == 0)[0]
        np.put_along_axis(background, self.pair[place], 0, axis=-1)
        weights: Array = background[..., self.pair] * self.sign.astype(np.int16)
        np.put_along_axis(weights, place, signal[..., None], axis=-1)
        return weights


def nonzero_integers(random: Random, largest: int, shape: Shape, *, signed: bool = True) -> Array:
    magnitudes = random.integers(1, largest, shape)
    return magnitudes * random.choices((1, -1), shape) if signed else magnitudes


def near_ties(random: Random, shape: Shape, dtype: str) -> Array:
    """Values just beside the middle of two neighbours in a 16-bit type.

    Times a power of two, one rounds to the same result however often it is rounded to nearest, and to another
    under truncation or a relative error of 2^-12.
    """
    steps = 1 << SIGNIFICANT_BITS[dtype]
    ties = (random.integers(steps // 2, steps - 1, shape) + 0.5) / steps
    return ties + random.choices((-1, 1), shape) / 8192


def past_ties(shape: Shape, dtype: str) -> Array:
    """For each token, two values of a 16-bit type whose sum is well past a tie, and zeros."""
    values = np.zeros(shape)
    values[:, :2] = 1, 1.75 / (1 << SIGNIFICANT_BITS[dtype])
    return values


def hard_to_round(random: Random, pattern: str, shape: Shape, dtype: str) -> Array:
    return near_ties(random, shape, dtype) if pattern == "near_ties" else past_ties(shape, dtype)


def one_product(random: Random, rows: Shape, weights: Shape, dtype: str) -> tuple[Array, Array]:
    """Inputs and weights whose products are single odd integers: too long for the type, and never ties."""
    steps = 1 << SIGNIFICANT_BITS[dtype]
    factors = random.choices((5, 7, -5, -7, 13, 27), weights)
    return random.integers(steps // 2, steps - 1, rows) | 1, one_hot(random, weights) * factors


def thin_out(random: Random, ids: Array, slots: int) -> Array:
    """Leave each token at most this many slots that name an expert."""
    return np.where(random.permutations(ids.shape) < slots, ids, -1)


def with_scales(random: Random, weights: Array, blocks: int, choices: Sequence[int]) -> tuple[Array, Array]:
    """Codes and a scale for each block of the last axis, whose product is ``weights``.

    A block's codes are its weights times one of ``choices``, which are powers of two.
    """
    factors = random.choices(choices, (*weights.shape[:-1], blocks))
    return weights * factors.repeat(weights.shape[-1] // blocks, axis=-1), 1 / factors

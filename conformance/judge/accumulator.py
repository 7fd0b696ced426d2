"""The option fp8_accumulator: sums of E4M3 products that keep 14 bits."""

import numpy as np

from moespec.spec.tensors import Array
from .estimate import quotient

STEP = 2.0**-13
"""What an addend can lose, as a share of the largest addend or running sum beside it."""


def truncation_bound(largest: Array, run: int) -> Array:
    """``largest`` bounds the partial sums of all runs together. A run's sum is cut twice in 32 products."""
    return np.asarray(STEP * (run + 2 * -(-run // 32)) * largest)


def truncation(value: Array, absolute: Array, energy: Array, depth: int, run: int) -> tuple[Array, Array]:
    """The share of itself that a dot product loses, and the variance of the rest of its error.

    ``absolute`` and ``energy`` are the sums of the products' magnitudes and of their squares.
    """
    squares = value**2 * run / depth + energy  # Of the runs' sums, added up.
    loss = STEP / 4 * quotient(np.sqrt(squares * run * depth), absolute)
    return np.minimum(loss, STEP * run), STEP**2 * run * squares / 3

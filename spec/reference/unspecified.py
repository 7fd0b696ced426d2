"""Finding the tokens whose result is unspecified, and writing zero for them."""

import numpy as np
import numpy.typing as npt

from moespec.spec.tensors import Array, largest, round_to


def overflows(dtype: npt.DTypeLike, *values: Array) -> Array:
    """For each row: whether any of the arrays has a value there that is not finite in ``dtype``."""
    fits = [(np.abs(each) <= largest(dtype)).all(axis=-1) for each in values]
    return np.asarray(~np.logical_and.reduce(fits))


def finish(values: Array, dtype: npt.DTypeLike, unspecified: Array | bool = False) -> Array:
    """Round the rows to ``dtype``, with zero in those that are unspecified or overflow it."""
    zeroed = overflows(dtype, values) | unspecified
    return round_to(np.where(zeroed[..., np.newaxis], 0, values), dtype)


class TokenSums:
    """A sum of rows for each token, which is unspecified if some order of adding would overflow."""

    def __init__(self, tokens: int, width: int, dtype: npt.DTypeLike) -> None:
        self.dtype = dtype
        self.total = np.zeros((tokens, width))
        self.positive = np.zeros((tokens, width))
        self.unspecified = np.zeros(tokens, bool)

    def add(self, tokens: Array, terms: Array, unspecified: Array) -> None:
        """Add one row to each of ``tokens``, which are distinct."""
        self.total[tokens] += terms
        self.positive[tokens] += np.maximum(terms, 0)
        self.unspecified[tokens] |= unspecified

    def spoiled(self) -> Array:
        """For each token: whether its sum is unspecified."""
        negative = self.total - self.positive
        return np.asarray(self.unspecified | overflows(self.dtype, self.positive, negative))

    def result(self) -> Array:
        return finish(self.total, self.dtype, self.spoiled())

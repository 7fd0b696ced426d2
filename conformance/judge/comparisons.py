"""What the checks of outputs share, and the simplest of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from moespec.spec.tensors import Array, Tensors
from .estimate import Estimate
from .verdict import Failure, Verdict

BLOCK_ELEMENTS = (2**15, 2**22)
"""The least and the most elements of a float64 intermediate, unless one token needs more."""


class Check(Protocol):
    @property
    def cures(self) -> tuple[str, ...]:
        """The options with which a failing call is worth judging again."""

    def judge(self, outputs: Sequence[Tensors]) -> Verdict:
        """``outputs`` has one dict a rank, with the right names, dtypes and shapes."""


def blocks(count: int, cost: int, weights: int = 0) -> Iterator[slice]:
    """Ranges of ``count`` rows, when a row's intermediates have ``cost`` elements.

    Small blocks stay in the cache, but each block has to read the ``weights`` elements again.
    """
    least, most = BLOCK_ELEMENTS
    step = max(1, min(max(least, 2 * weights), most) // max(1, cost))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


@dataclass
class Exact:
    """Indices, counts or moved data, compared by value. Rows from ``count`` on are unspecified."""

    rank: int
    output: str
    count: int
    golden: Callable[[slice], Array]
    cures: tuple[str, ...] = ()

    @classmethod
    def equal_to(cls, rank: int, output: str, golden: Array) -> "Exact":
        return cls(rank, output, len(golden), golden.__getitem__)

    def judge(self, outputs: Sequence[Tensors]) -> Verdict:
        output = outputs[self.rank][self.output]
        for rows in blocks(self.count, math.prod(output.shape[1:])):
            expected, got = self.golden(rows), output[rows]
            if expected.tobytes() == got.tobytes():
                continue
            wrong = (expected != got) & ((expected == expected) | (got == got))
            if wrong.any():
                at = tuple(map(int, np.argwhere(wrong)[0]))
                index, detail = (rows.start + at[0], *at[1:]), "indices, counts and moved data are exact"
                failure = Failure(
                    self.rank, self.output, "exact", detail, index, expected[at].item(), got[at].item()
                )
                return Verdict((failure,))
        return Verdict()


def error_over_bound(golden: Estimate, got: Array) -> Array:
    """Infinite for NaN, and for any error where none is permitted; 0 where the bound is infinite."""
    error = np.abs(got - golden.value)
    ratios: Array = error / golden.bound
    if (undefined := np.isnan(ratios)).any():
        return np.where((error == 0) | np.isinf(golden.bound), 0.0, np.where(undefined, np.inf, ratios))
    return ratios

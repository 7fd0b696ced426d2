"""Whether a kernel leaves one column out of a dot product, where int8 activations may err by more.

Each column's part of the result points a known way. Carrying the errors back through the matrices measures
how much of it they hold, for all columns at once.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from moespec.spec.tensors import Array
from .arithmetic import INT8_PEAK, Arithmetic, block_peaks
from .estimate import Estimate, quotient
from .evidence import Evidence
from .matrices import Matrices
from .statistics import EXPONENT, share_of, without_factor
from .verdict import Failure
from .witnesses import Witness, varied_witnesses

FEWEST_COLUMNS = 256
"""Among fewer, none can stand out, and the variance tests see the loss of one."""
LEEWAY = 1 / 3
_WORTH_A_LOOK = 0.35


@dataclass(frozen=True)
class Influence:
    """Each value's effect on the result: its dot product with the errors, and its square."""

    along: Array
    square: Array

    def __getitem__(self, index: Any) -> "Influence":
        return Influence(self.along[index], self.square[index])

    def times(self, factor: Array) -> "Influence":
        return Influence(self.along * factor, self.square * factor**2)

    def before(self, matrices: Matrices, experts: Array, depth: int) -> "Influence":
        """From the results of dot products to their rows. The squares take the results to be unrelated."""
        along, square = np.zeros((2, len(experts), depth))
        for run, results, weights in matrices.slabs(experts, depth):
            along[run] += self.along[run, results] @ weights.value
            square[run] += self.square[run, results] @ weights.value**2
        return Influence(along, square)


def lost_column(
    evidence: Evidence, layer: int, rows: Array, influence: Influence, block: int
) -> Failure | None:
    """``rows`` are the operands of layer 1 or 2, which may be quantised in blocks of ``block``."""
    column, clearness = _most_missing(influence.times(rows * _must_keep(rows, block)))
    if clearness < _WORTH_A_LOOK:
        return None
    # The squares were a guess, so compute what the loss would really do.
    value = evidence.golden.value
    size = np.linalg.norm(value, axis=1, keepdims=True)

    def scatter(result: Array) -> Array:
        return without_factor(np.where(size > 0, (result - value) / size, 0.0), value)

    errors = scatter(evidence.got)
    pattern = scatter(evidence.result_of(_Losing(evidence.arithmetic, f"int8 {layer}", column)))
    # A real loss raises the other columns' scores too, as far as it explains the errors.
    explained = min((errors * pattern).sum() ** 2 / (errors**2).sum() / (pattern**2).sum(), 0.99)
    if not clearness * -np.log1p(-explained) > explained:
        return None
    redundancy = 1  # Where the errors have few directions to take, a witness's resemble the pattern too.
    for witness in varied_witnesses(evidence.arithmetic)[-2:]:
        products = scatter(evidence.result_of(witness)) * pattern
        redundancy = max(redundancy, products.sum() ** 2 / (products**2).sum() / 4)
    share, doubt = share_of(pattern, errors, redundancy)
    if not (abs(share - 1) < LEEWAY and share > doubt):
        return None
    detail = f"the result lacks this share of what column {column} of {'x' if layer == 1 else 'h'} adds to it"
    return evidence.failure("lost column", detail, share, 1 - LEEWAY)


def _most_missing(parts: Influence) -> tuple[int, float]:
    """The column whose part is most clearly missing, and its squared score over the limit for chance."""
    missing, square = -parts.along.sum(axis=0), parts.square.sum(axis=0)
    if (others := np.count_nonzero(square) - 1) < FEWEST_COLUMNS / 4:
        return 0, 0.0
    scores = quotient(missing, np.sqrt(square))
    column = int(scores.argmax())
    rest = np.arange(len(scores)) != column
    # The variance of its score: as the other columns have it, or as its rows have it if they are unrelated.
    of_rows = (
        quotient((parts.along**2) @ rest, parts.square @ rest) @ parts.square[:, column] / square[column]
    )
    variance = max((scores**2) @ rest / others, of_rows)
    # Student's tail, as that is only an estimate.
    limit = others * math.expm1(2 * (EXPONENT + math.log(others)) / (others - 1))
    return column, float(quotient(scores[column] ** 2, limit * variance))


def _must_keep(rows: Array, block: int) -> Array:
    """Quantising may lose a small value, but no more than an eighth of one that is four steps large."""
    sizes = np.abs(rows)
    return np.asarray(sizes * INT8_PEAK > 4 * block_peaks(sizes, block))


class _Losing(Witness):
    """Exact, but for one column."""

    def __init__(self, like: Arithmetic, site: str, column: int) -> None:
        super().__init__(like, share=0)
        self._site, self._column = site, column

    def coarsen(self, rows: Estimate, block: int, site: str) -> Estimate:
        lost = (np.arange(rows.value.shape[1]) == self._column) & (site == self._site)
        return Estimate(np.where(lost & _must_keep(rows.value, block), 0.0, rows.value))

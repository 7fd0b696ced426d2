"""Whether a kernel quantises as its scheme says, where codes that flip may err by as much as not doing so.

What quantising takes from each value is known. Carrying the errors back through the matrices measures how
much of it a kernel has kept. Truncated codes, and those of another grid, keep as much or more.
"""

import math

import numpy as np

from moespec.spec.tensors import Array
from .codes import Remainders
from .columns import Influence
from .estimate import quotient
from .evidence import Evidence
from .statistics import EXPONENT, without_factor
from .verdict import Failure

CHANCE_SHARE = 2.0**-3
"""For the small biases of conforming kernels, and because the influence of x is an estimate."""
_LEAST_ERROR = 2.0**-8
_CLASSES = 1021


def error_influence(evidence: Evidence) -> Influence | None:
    """That of the results themselves, or None if the errors are too small to hold any remainders."""
    golden = evidence.golden
    weight = np.where(golden.variance > 0, golden.variance**-0.5, 0.0)
    value = golden.value * weight
    errors = without_factor(np.where(weight > 0, (evidence.got - golden.value) * weight, 0.0), value)
    if not np.vecdot(errors, errors).sum() > _LEAST_ERROR**2 * np.vecdot(value, value).sum():
        return None
    return Influence(errors, np.ones_like(errors)).times(weight)


def kept_remainders(
    evidence: Evidence, name: str, rows: Array, remainders: Remainders, influence: Influence, sources: Array
) -> tuple[float, Failure | None]:
    """The share that the errors hold, and the failure if that is too much.

    ``rows`` are x or h before they are quantised. Only rows of one of the ``sources`` can be alike.
    """
    taken, gain = np.abs(remainders.taken), np.sqrt(influence.square)
    # A value counts as far as its code is settled, and none for much more than a typical one.
    weight = np.nan_to_num(np.maximum(taken - 2 * remainders.regained, 0) * (gain > 0))
    typical = math.sqrt(((weight * gain) ** 2).sum() / max(1, np.count_nonzero(weight)))
    weight = np.minimum(weight, quotient(np.array(2 * typical), gain))

    def weighed(values: Array) -> Array:
        return np.where(weight > 0, weight * values, 0.0)

    if not (whole := weighed(taken * influence.square).sum()):
        return 0.0, None
    scores = weighed(np.sign(remainders.taken) * influence.along)
    limit = weighed(remainders.regained * influence.square).sum() / whole + CHANCE_SHARE
    if (share := scores.sum() / whole) > limit:
        groupings = _alike(np.nan_to_num(rows), np.nan_to_num(remainders.levels), sources)
        spread = max((np.bincount(groups.ravel(), scores.ravel()) ** 2).sum() for groups in groupings)
        limit += math.sqrt(2 * EXPONENT * spread) / whole
    if not share > limit:
        return share, None
    detail = (
        f"the result holds this share of what quantising should take from {name}: "
        "is it left out, truncated, or done with other scales?"
    )
    return share, evidence.failure("quantisation", detail, share, limit)


def _alike(rows: Array, levels: Array, sources: Array) -> tuple[Array, Array]:
    """Two groupings of values whose remainders may be the same: within a column, and within a row."""
    count, width = rows.shape
    mantissas = levels.astype(np.float32).view(np.int32) >> 20 & 7
    columns = np.unique(sources, return_inverse=True)[1][:, np.newaxis] * width + np.arange(width)
    classes = np.abs(rows).astype(np.float32).view(np.int32) % _CLASSES
    return columns * 8 + mantissas, np.arange(count)[:, np.newaxis] * _CLASSES + classes

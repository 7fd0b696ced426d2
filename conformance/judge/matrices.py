"""The experts' matrices, read a slab at a time so that memory stays bounded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from moespec.spec.tensors import Array
from .estimate import Estimate

SLAB_ELEMENTS = 2**16


@dataclass(frozen=True)
class Matrices:
    width: int
    """How many results a row gives."""
    slab: Callable[[int, slice], Estimate]
    """From an expert and a range of results to their weights, [results, depth]."""
    varied: bool = True
    """False if the rows share their scales, so that a matrix has few distinct weights."""
    offsets: Callable[[int, slice], Array] | None = None
    """Likewise to the magnitudes of zero point times scale, if a kernel may sum those apart."""

    def slabs(self, experts: Array, depth: int) -> Iterator[tuple[slice, slice, Estimate]]:
        """Each run of rows with one expert, against each slab of that expert: (rows, results, weights)."""
        starts = np.flatnonzero(np.diff(experts, prepend=-1)).tolist()
        step = max(64, SLAB_ELEMENTS // depth)
        for start, stop in zip(starts, [*starts[1:], len(experts)], strict=False):
            for first in range(0, self.width, step):
                results = slice(first, first + step)
                yield slice(start, stop), results, self.slab(int(experts[start]), results)

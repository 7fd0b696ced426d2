"""Combine: spec/operators/Combine.md."""

import numpy as np

from moespec.spec.tensors import Array, Tensors
from .unspecified import TokenSums, overflows


def combine(rows: Array, weights: Array, index: Array) -> Tensors:
    sums = TokenSums(len(index), rows.shape[1], rows.dtype)
    is_read = (index != -1) & (weights != 0)
    for slot in np.flatnonzero(is_read.any(axis=0)):
        tokens = np.flatnonzero(is_read[:, slot])
        weight = weights[tokens, slot, np.newaxis].astype(np.float64)
        terms = weight * rows[index[tokens, slot]].astype(np.float64)
        sums.add(tokens, terms, overflows(rows.dtype, weight))
    return {"out": sums.result()}

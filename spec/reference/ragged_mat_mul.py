"""RaggedMatMul: spec/operators/RaggedMatMul.md."""

import numpy as np

from moespec.spec.tensors import Array, Tensors
from .unspecified import finish, overflows


def ragged_mat_mul(
    rows: Array, weights: Array, counts: Array, bias: Array | None = None, *, transB: int
) -> Tensors:
    matrices = weights.swapaxes(1, 2) if transB else weights
    out = np.zeros((len(rows), matrices.shape[2]), rows.dtype)
    ends = np.cumsum(counts)
    for expert in np.flatnonzero(counts):
        own = slice(ends[expert] - counts[expert], ends[expert])
        product = rows[own].astype(np.float64) @ matrices[expert].astype(np.float64)
        result = product if bias is None else product + bias[expert].astype(np.float64)
        out[own] = finish(result, rows.dtype, overflows(rows.dtype, product))
    return {"out": out}

"""RaggedMatMul: spec/operators/RaggedMatMul.md."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from moespec.spec.tensors import Array, Tensors
from .unspecified import finish, overflows

Run: TypeAlias = slice | tuple[int, slice]


def ragged_mat_mul(
    rows: Array, weights: Array, counts: Array, bias: Array | None = None, *, transB: int, padded: int
) -> Tensors:
    matrices = weights.swapaxes(1, 2) if transB else weights

    def product(expert: int, own: Run) -> Array:
        return np.asarray(rows[own].astype(np.float64) @ matrices[expert].astype(np.float64))

    return {
        "out": ragged_products(
            product, (*rows.shape[:-1], matrices.shape[2]), rows.dtype, counts, bias, padded
        )
    }


def ragged_products(
    product: Callable[[int, Run], Array],
    shape: tuple[int, ...],
    dtype: npt.DTypeLike,
    counts: Array,
    bias: Array | None,
    padded: int,
) -> Array:
    """The output, for any way of storing the operands: ``product`` multiplies an expert's rows."""
    out = np.zeros(shape, dtype)
    for expert, own in runs(counts, padded):
        unbiased = product(expert, own)
        result = unbiased if bias is None else unbiased + bias[expert].astype(np.float64)
        out[own] = finish(result, dtype, overflows(dtype, unbiased))
    return out


def runs(counts: Array, padded: int) -> Iterator[tuple[int, Run]]:
    """Each expert that has rows, and the index that selects them."""
    ends = np.cumsum(counts)
    for expert in np.flatnonzero(counts).tolist():
        own = slice(ends[expert] - counts[expert], ends[expert])
        yield expert, (expert, slice(counts[expert])) if padded else own

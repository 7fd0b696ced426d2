"""QuantizedRaggedMatMul: spec/operators/QuantizedRaggedMatMul.md."""

from typing import Any

import numpy as np

from moespec.spec.activation_schemes import SCHEMES, calibrated_scale
from moespec.spec.tensors import Array, Tensors, dtype_of
from moespec.spec.weight_formats import QuantizedMatrices
from .ragged_mat_mul import Run, ragged_products


def quantized_ragged_mat_mul(
    rows: Array,
    counts: Array,
    bias: Array | None = None,
    row_scales: Array | None = None,
    input_scale: Array | None = None,
    *,
    activation_scheme: str,
    padded: int,
    out_type: str,
    **stored: Any,
) -> Tensors:
    """`activation_bits` is a permission, which the golden does not use."""
    matrices, scheme = QuantizedMatrices.of(stored, stored), SCHEMES.get(activation_scheme)
    are_codes = rows.dtype == np.uint8

    def operand(own: Run, calibrated: float) -> Array:
        if scheme and are_codes:
            return scheme.decoded(rows[own], None if row_scales is None else row_scales[own], calibrated)
        values = rows[own].astype(np.float64)
        # An infinity would saturate, and the row's result would look specified.
        return scheme.coarsened(np.where(np.isinf(values), np.nan, values), calibrated) if scheme else values

    def product(expert: int, own: Run) -> Array:
        return np.asarray(operand(own, calibrated_scale(input_scale, expert)) @ matrices.weights(expert).T)

    shape, dtype = (
        (*rows.shape[:-1], matrices.codes.shape[1]),
        dtype_of(out_type) if are_codes else rows.dtype,
    )
    return {"out": ragged_products(product, shape, dtype, counts, bias, padded)}

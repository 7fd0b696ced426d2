"""`--backend jax`: `jax.lax.ragged_dot` and `ragged_dot_general`, on the CPU."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import ml_dtypes
import numpy as np

from moespec.conformance import Array, Attrs, Backend, Tensors, Unavailable, all_dtypes

# On a CPU the rows are spread out to [E, R, K], so memory limits the size.
_LIMITS = ("not present(bias)", "E * R * K <= 2**27")
# The product has no scales or zero points, so it can take codes only where they stand for their levels.
_UNSCALED = (
    "dtype(scales) in ('float32', 'float16', 'bfloat16') and block_rows == 0",
    "all(scales == 1)",
    "activation_bits == 0",
    "activation_scheme == 'none' or dtype(rows) == 'uint8'",
    "activation_scheme in ('none', 'int8_token' if weight_type == 'int' else 'fp8_token')",
    "all(row_scales == 1)",
)


class JaxBackend(Backend):
    """RaggedMatMul in each layout, and QuantizedRaggedMatMul on int8 and E4M3 codes with scales of 1."""

    name = "jax"
    opset = 2
    supports = all_dtypes(["RaggedMatMul", "QuantizedRaggedMatMul"], opset=2)
    limits = {
        "RaggedMatMul": (*_LIMITS, "dtype(weights) == dtype(rows)"),
        "QuantizedRaggedMatMul": (*_LIMITS, *_UNSCALED),
    }

    def __init__(self) -> None:
        try:
            import jax
        except ImportError as error:
            raise Unavailable(
                f"jax cannot be imported ({error}); install it with: pip install jax"
            ) from error
        jax.config.update("jax_platforms", "cpu")

    def run(self, op: str, inputs: Tensors, attrs: Attrs) -> Tensors:
        rows, weights, out_type = inputs["rows"], inputs["weights"], inputs["rows"].dtype
        if op == "QuantizedRaggedMatMul":
            weights = _levels(weights, attrs["weight_type"])
        if rows.dtype == np.uint8:
            rows, out_type = _levels(rows, attrs["weight_type"]), np.dtype(attrs["out_type"])
        # Without its 64-bit mode JAX has no int64, and the operator has fewer than 2^31 rows.
        counts = inputs["counts"].astype(np.int32)
        transposed = op == "QuantizedRaggedMatMul" or attrs["transB"]
        return {"out": np.array(_product(rows, weights, counts, out_type, transposed=bool(transposed)))}

    def describe(self) -> Mapping[str, str]:
        return {"device": "cpu", "jax": version("jax"), "jaxlib": version("jaxlib")}


def _levels(codes: Array, kind: str) -> Array:
    """The same numbers in the type that JAX has for them."""
    return (codes ^ 128).view(np.int8) if kind == "int" else codes.view(ml_dtypes.float8_e4m3fn)


def _product(rows: Array, weights: Array, counts: Array, out_type: np.dtype[Any], *, transposed: bool) -> Any:
    from jax import lax

    if rows.ndim == 2 and not transposed:
        return lax.ragged_dot(rows, weights, counts, preferred_element_type=out_type)
    batch: list[int] = []
    if rows.ndim == 3:
        # In the padded layout the experts are a batch, each of whose members has one group.
        weights, counts, batch = weights[:, None], counts[:, None], [0]
    contracted = ([rows.ndim - 1], [weights.ndim - (1 if transposed else 2)])
    axes = lax.RaggedDotDimensionNumbers((contracted, (batch, batch)), [len(batch)], [len(batch)])
    return lax.ragged_dot_general(rows, weights, counts, axes, preferred_element_type=out_type)

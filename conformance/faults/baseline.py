"""The usual test that the suite is compared with: ``allclose`` against a reference, on random data.

It is given the suite's own dense "mix" cases, which is generous: their data is well scaled, and they cover
attributes and dtypes pairwise. Its tolerances are among the tightest in the tests of vLLM and onnxruntime.
"""

import numpy as np

from moespec.conformance.cases import Case
from moespec.spec.tensors import Array, Tensors

_TOLERANCES = {"float64": 1e-3, "float32": 1e-3, "float16": 5e-3, "bfloat16": 2e-2}
_INT8_TOLERANCE, _FP8_TOLERANCE, _FP4_TOLERANCE = 0.065, 0.035, 0.1


def is_usual_test(case: Case) -> bool:
    return case.kind == "dense" and case.group in ("mix", "opset2_mix")


def all_close(case: Case, outputs: list[Tensors], golden: list[Tensors]) -> bool:
    """Integers must be equal, and floats within rtol = atol = the tolerance."""
    tolerance = _tolerance(case)
    ranks = zip(outputs, golden, strict=True)
    return all(_close(got[name], expected[name], tolerance) for got, expected in ranks for name in expected)


def _tolerance(case: Case) -> float:
    scheme = case.attrs.get("activation_scheme") or case.attrs.get("transport_scheme", "none")
    if case.op == "DispatchFFNCombine" or case.attrs.get("activation_bits"):
        return _INT8_TOLERANCE
    if case.dtype == "uint8":
        return _TOLERANCES[case.attrs.get("out_type", "bfloat16")]
    return (
        _TOLERANCES[case.dtype] if scheme == "none" else _FP4_TOLERANCE if "fp4" in scheme else _FP8_TOLERANCE
    )


def _close(got: Array, expected: Array, tolerance: float) -> bool:
    if expected.dtype.kind == "i" or got.shape != expected.shape:
        return np.array_equal(got, expected)
    return np.allclose(got.astype(float), expected.astype(float), tolerance, tolerance, equal_nan=True)

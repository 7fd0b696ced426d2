"""The usual test that the suite is compared with: ``allclose`` against a reference, on random data.

It is given the suite's own dense "mix" cases, which is generous: their data is well scaled, and they cover
attributes and dtypes pairwise. Its tolerances are among the tightest in the tests of vLLM and onnxruntime.
"""

import numpy as np

from ...spec.tensors import Tensors
from ..cases import Case

_TOLERANCES = {"float64": 1e-3, "float32": 1e-3, "float16": 5e-3, "bfloat16": 2e-2}
_INT8_TOLERANCE = 0.065


def is_usual_test(case: Case) -> bool:
    return case.kind == "dense" and case.group == "mix"


def all_close(case: Case, outputs: list[Tensors], golden: list[Tensors]) -> bool:
    """Integers must be equal, and floats within rtol = atol = the tolerance."""
    int8 = case.op == "DispatchFFNCombine" or case.attrs.get("activation_bits")
    for got, expected in zip(outputs, golden, strict=True):
        for name, values in expected.items():
            tolerance = (
                0 if values.dtype.kind == "i" else _INT8_TOLERANCE if int8 else _TOLERANCES[case.dtype]
            )
            if got[name].shape != values.shape:
                return False
            pair = (each if tolerance == 0 else each.astype(np.float64) for each in (got[name], values))
            if not np.allclose(*pair, rtol=tolerance, atol=tolerance, equal_nan=True):
                return False
    return True

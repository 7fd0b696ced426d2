"""The NumPy reference as a backend: the smallest complete adapter, and a check of the suite itself."""

from collections.abc import Mapping

import numpy as np

from moespec import OPSET_VERSION, reference
from moespec.conformance import Attrs, Backend, Tensors, all_dtypes


class ReferenceBackend(Backend):
    name = "reference"
    opset = OPSET_VERSION
    supports = all_dtypes(opset=opset)
    refuses_invalid = True
    views = True

    def run_ranks(self, op: str, inputs: list[Tensors], attrs: Attrs) -> list[Tensors]:
        return reference(op, inputs, attrs)

    def describe(self) -> Mapping[str, str]:
        return {"device": "CPU, in float64", "numpy": np.__version__}

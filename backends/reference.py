"""The NumPy reference as a backend: the smallest complete adapter, and a check of the suite itself."""

from collections.abc import Mapping

import numpy as np

from ..conformance import Backend
from ..spec.reference import reference
from ..spec.registry import operators
from ..spec.tensors import Attrs, Tensors


class ReferenceBackend(Backend):
    name = "reference"
    supports = {op.name: op.dtypes for op in operators()}
    refuses_invalid = True

    def run_ranks(self, op: str, inputs: list[Tensors], attrs: Attrs) -> list[Tensors]:
        return reference(op, inputs, attrs)

    def describe(self) -> Mapping[str, str]:
        return {"device": "CPU, in float64", "numpy": np.__version__}

"""`--backend onnx-functions`: the operators' bodies in standard ONNX, run by stock onnxruntime."""

from collections.abc import Mapping

import onnx
import onnxruntime

from ..conformance import Backend
from ..runtime import run
from ..spec.onnx.bodies import BODIES
from ..spec.onnx.functions import attach_functions
from ..spec.onnx.model import make_model
from ..spec.registry import operator
from ..spec.tensors import Attrs, Tensors


class OnnxFunctionsBackend(Backend):
    """Its sessions never load our library, so every node runs as its local function."""

    name = "onnx-functions"
    supports = {op: operator(op).dtypes for op in BODIES}
    limits = {"DispatchFFNCombine": ("world_size == 1",)}

    def run(self, op: str, inputs: Tensors, attrs: Attrs) -> Tensors:
        model = attach_functions(make_model(op, inputs, attrs))
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        return run(session, inputs)

    def describe(self) -> Mapping[str, str]:
        return {"device": "cpu", "onnxruntime": onnxruntime.__version__, "onnx": onnx.__version__}

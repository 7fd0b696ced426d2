"""`--backend onnx-functions`: the operators' bodies in standard ONNX, run by stock onnxruntime."""

from collections.abc import Mapping

import onnx
import onnxruntime

from moespec import OPSET_VERSION, attach_functions, make_model, run
from moespec.conformance import Attrs, Backend, Tensors, all_dtypes
from moespec.spec.onnx.bodies import BODIES


class OnnxFunctionsBackend(Backend):
    """Its sessions never load our library, so every node runs as its local function."""

    name = "onnx-functions"
    opset = OPSET_VERSION
    supports = all_dtypes(BODIES, opset)
    limits = dict.fromkeys(("DispatchFFNCombine", "ExpertParallelExperts"), ("world_size == 1",))
    views = True

    def run(self, op: str, inputs: Tensors, attrs: Attrs) -> Tensors:
        model = attach_functions(make_model(op, inputs, attrs))
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        return run(session, inputs)

    def describe(self) -> Mapping[str, str]:
        return {"device": "cpu", "onnxruntime": onnxruntime.__version__, "onnx": onnx.__version__}

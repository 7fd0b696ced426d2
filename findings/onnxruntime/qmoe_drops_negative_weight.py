"""The one expert gives 1, so the result is its routing weight."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

tensors = {
    "x": np.ones((1, 1), np.float32),
    "w": np.full((1, 1, 1), 129, np.uint8),  # the level 1
    "s": np.ones((1, 1), np.float32),
    "router_weights": np.full((1, 1), -0.5, np.float32),
}
inputs = ["x", "x", "w", "s", "", "w", "s", *[""] * 7, "router_weights"]
node = helper.make_node("QMoE", inputs, ["out"], domain="com.microsoft", expert_weight_bits=8)
constants = [numpy_helper.from_array(array, name) for name, array in tensors.items()]
graph = helper.make_graph(
    [node], "g", [], [helper.make_tensor_value_info("out", TensorProto.FLOAT, None)], constants
)
opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
got = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})[0][0, 0]
print(f"expected -0.5, got {got}")
assert got == -0.5

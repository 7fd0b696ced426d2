"""With all else at 1, the result is 32 * 32 * 32 times the second global scale."""

import ml_dtypes
import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

tensors = {
    "x": np.ones((1, 32), np.float32),
    "logits": np.ones((1, 1), np.float32),
    "w1": np.full((1, 64, 16), 0x22, np.uint8),  # the level 1, twice
    "s1": np.ones((1, 64, 2), ml_dtypes.float8_e4m3fn),
    "w2": np.full((1, 32, 16), 0x22, np.uint8),
    "s2": np.ones((1, 32, 2), ml_dtypes.float8_e4m3fn),
    "t1": np.ones(1, np.float32),
    "t2": np.full(1, 1.003, np.float32),
}
inputs = ["x", "logits", "w1", "s1", "", "w2", "s2", *[""] * 8, "t1", "t2"]
node = helper.make_node(
    "QMoE",
    inputs,
    ["out"],
    domain="com.microsoft",
    quant_type="nvfp4",
    weights_prepacked=1,
    block_size=16,
    activation_type="swiglu",
    swiglu_fusion=1,
)
constants = [numpy_helper.from_array(array, name) for name, array in tensors.items()]
graph = helper.make_graph(
    [node], "g", [], [helper.make_tensor_value_info("out", TensorProto.FLOAT, None)], constants
)
opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
got = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})[0][0, 0]
print(f"expected {32**3 * 1.003:.1f}, got {got:.1f}")
assert abs(got - 32**3 * 1.003) < 1

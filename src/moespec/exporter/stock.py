"""Opening an export in stock onnxruntime, in memory that does not grow with the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch

from moespec.runtime.folder import DATA_FILE
from .builder import operands, static_size

# onnxruntime's own mapping of a tensor is writable, and so counts towards a limit on a process's data.
_FEWEST_MAPPED_BYTES = 1 << 20
# Folding and packing copy weights. Without them, the same operators run more slowly.
_MOST_FOLDED_BYTES = 2 << 30
_MOST_PACKED_BYTES = 1 << 29
_RAGGED = ("RaggedMatMul", "QuantizedRaggedMatMul")


def rounds_activations(path: Path) -> bool:
    """Whether onnxruntime may make a MatMulNBits of some product, which then rounds its activations."""
    return any(map(_is_fused, ir.load(path).graph))


@contextmanager
def stock_session(path: Path, optimise: bool) -> Iterator[onnxruntime.InferenceSession]:
    graph, data = ir.load(path).graph, path.with_name(DATA_FILE)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    copied = _copied_bytes(graph)
    is_large = data.stat().st_size > _MOST_FOLDED_BYTES or copied > _MOST_PACKED_BYTES
    if is_large:
        # What is not folded, such as widened scales, is then computed layer by layer.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    # Packing is what makes MatMulNBits round its activations. A float product gains nothing but speed.
    if is_large or not any(node.op_type == "MatMulNBits" or _is_fused(node) for node in graph):
        options.add_session_config_entry("session.disable_prepacking", "1")
    mapped = dict(_mapped(graph, data))
    for name, value in mapped.items():
        options.add_initializer(name, value)
    # The session does not own what `mapped` holds.
    yield onnxruntime.InferenceSession(
        path, options, ["CPUExecutionProvider"], disabled_optimizers={"ConstantFolding"} if is_large else None
    )


def _is_fused(node: ir.Node) -> bool:
    return (
        node.op_type == "QuantizedRaggedMatMul"
        and static_size(operands(node)[1], 0) == 1
        and "activation_bits" in node.attributes
        and node.attributes.get_string("weight_type", "int") == "int"
    )


def _copied_bytes(graph: ir.Graph) -> int:
    """Of the dense layers, as folding and packing would leave them."""
    total = 0
    for node in graph:
        is_dense = node.op_type in _RAGGED and static_size(operands(node)[1], 0) == 1
        if is_dense or node.op_type in ("MatMulNBits", "MatMul", "Gemm"):
            weights = operands(node)[1].const_value
            total += (
                0 if weights is None else 4 * weights.size if node.op_type == _RAGGED[0] else weights.nbytes
            )
    return total


def _mapped(graph: ir.Graph, data: Path) -> Iterator[tuple[str, onnxruntime.OrtValue]]:
    whole = np.memmap(data, mode="r")
    for name, value in graph.initializers.items():
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor) and tensor.nbytes >= _FEWEST_MAPPED_BYTES:
            words = np.ndarray(
                tensor.shape.numpy(), f"u{tensor.dtype.itemsize:.0f}", whole, tensor.offset or 0
            )
            yield name, onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(words, tensor.dtype.value)

"""Keeping standard operators true to torch on very small values, which a router's division magnifies."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer

from .builder import Builder, operands

# onnxscript's optimiser takes a constant up to this for 0, and drops an Add of it.
_TAKEN_FOR_ZERO = 1e-8


def optimize(model: ir.Model) -> None:
    """Run onnxscript's optimiser, but keep every epsilon."""
    onnxscript.optimizer.inline(model)
    onnxscript.optimizer.fold_constants(model)
    for node in model.graph.all_nodes():
        if node.op_type == "Add" and any(map(_is_epsilon, operands(node))):
            node.op_type = "Sum"
    onnxscript.optimizer.optimize(model)


def _is_epsilon(value: ir.Value) -> bool:
    tensor = ir.convenience.get_const_tensor(value)
    return tensor is not None and tensor.size == 1 and 0 < abs(tensor.numpy().item()) <= _TAKEN_FOR_ZERO


def spell_out_sigmoids(build: Builder, nodes: Iterable[ir.Node]) -> None:
    """onnxruntime's Sigmoid is off by up to 1e-7, which is the whole of its result from -16 down."""
    for node in nodes:
        if node.op_type == "Sigmoid" and node.outputs[0].dtype == ir.DataType.FLOAT:
            power = build("Exp", build("Neg", *operands(node)))
            node.op_type = "Reciprocal"
            node.replace_input_with(0, build("Add", power, build.constant(np.array(1, np.float32))))

"""Taking constant factors out of the residual stream."""

import numpy as np
import onnx_ir as ir

from .builder import Builder, operands, replace

# Within these, no value and no epsilon comes much nearer to the ends of float32's range.
_LEAST_FACTOR, _MOST_FACTOR = 2.0**-8, 2.0**8


def drop_factors(op: Builder) -> None:
    """Granite multiplies every layer's result by one number before it adds it to the stream.

    The stream can stay divided by that number instead, since a norm takes the factor into its epsilon.
    """
    op.graph.sort()
    for node in list(op.graph):
        scaled = [_scaled(value) for value in operands(node)]
        if node.op_type == "RMSNorm" and scaled[0]:
            x, factor = scaled[0]
            node.replace_input_with(0, x)
            node.attributes.add(ir.AttrFloat32("epsilon", node.attributes["epsilon"].as_float() / factor**2))
        elif node.op_type == "Add" and scaled[0] and scaled[1]:
            (stream, own), (added, factor) = scaled[0], scaled[1]
            total = op("Add", stream if own == factor else _times(op, stream, own / factor), added)
            total.type, total.shape = node.outputs[0].type, node.outputs[0].shape
            replace(op.graph, node, [_times(op, total, factor)])


def _scaled(value: ir.Value) -> tuple[ir.Value, float] | None:
    """What it is a multiple of, and the factor."""
    node = value.producer()
    if node is None or node.op_type != "Mul" or value.dtype != ir.DataType.FLOAT:
        return None
    x, constant = operands(node)[0], operands(node)[1].const_value
    if constant is None or len(constant.shape):
        return None
    factor = float(constant.numpy())
    return (x, factor) if _LEAST_FACTOR <= factor <= _MOST_FACTOR else None


def _times(op: Builder, x: ir.Value, factor: float) -> ir.Value:
    product = op("Mul", x, op.constant(np.array(factor, np.float32)))
    product.type, product.shape = x.type, x.shape
    return product

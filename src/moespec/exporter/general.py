"""What `model.onnx` takes beyond the plain graph: any batch at any step, and no `logits_to_keep`."""

from collections.abc import Sequence

import onnx_ir as ir

from moespec.runtime.folder import LOGITS_TO_KEEP
from .builder import Builder, inputs_by_name, replace, rerouted

# GroupQueryAttention's inputs with a batch axis: query, key, value, both pasts, seqlens_k, attention_bias.
_BY_ROW = (0, 1, 2, 3, 4, 5, 10)


def generalise(graph: ir.Graph) -> None:
    op = Builder(graph, prefix="general")
    _make_keep_optional(op)
    for number, node in enumerate([node for node in graph if node.op_type == "GroupQueryAttention"]):
        _attend_in_any_batch(op, node, f"attention_{number}")


def _make_keep_optional(op: Builder) -> None:
    """An initializer could be the default too, but onnxruntime warns of that at every load."""
    keep = inputs_by_name(op.graph)[LOGITS_TO_KEEP]
    keep.type = ir.OptionalType(ir.TensorType(ir.DataType.INT64))
    with rerouted(keep) as stand_ins:
        given, omitted = _subgraph("keep_given"), _subgraph("keep_omitted")
        _finish(given, [given("OptionalGetElement", keep)], ir.DataType.INT64)
        _finish(omitted, [omitted("Identity", op.integers(0))], ir.DataType.INT64)
        is_given = op("OptionalHasElement", keep)
        (stand_ins[keep],) = op.many("If", [is_given], 1, then_branch=given.graph, else_branch=omitted.graph)


def _attend_in_any_batch(op: Builder, node: ir.Node, name: str) -> None:
    """GroupQueryAttention continues a cache by several tokens for one row only. More rows take turns."""
    inputs = inputs_by_name(op.graph)
    batch, new = op("Shape", inputs["input_ids"], end=1), op("Shape", inputs["input_ids"], start=1)
    has_past = op("Greater", op("Shape", inputs["attention_mask"], start=1), new)
    by_row = op("And", has_past, op("Greater", op("Min", batch, new), op.scalar(1)))

    whole = _subgraph(f"{name}_whole")
    _finish(whole, _copy(whole, node, node.inputs))

    first, row = op.integers(0), _subgraph(f"{name}_row")
    row_inputs, scanned = list(node.inputs), []
    for index in _BY_ROW:
        value = row_inputs[index]
        dtype = ir.DataType.INT32 if index == 5 else ir.DataType.FLOAT
        row.graph.inputs.append(ir.val(f"{name}_row_input_{index}", dtype))
        row_inputs[index] = row("Unsqueeze", row.graph.inputs[-1], first)
        scanned.append(value)
    _finish(row, [row("Squeeze", output, first) for output in _copy(row, node, row_inputs)])
    rows = _subgraph(f"{name}_rows")
    # One mask may serve every row.
    scanned[-1] = rows("Expand", scanned[-1], rows("Concat", batch, op.integers(1, 1, 1), axis=0))
    _finish(rows, rows.many("Scan", scanned, 3, body=row.graph, num_scan_inputs=len(scanned)))

    replace(op.graph, node, op.many("If", [by_row], 3, then_branch=rows.graph, else_branch=whole.graph))


def _copy(op: Builder, node: ir.Node, inputs: Sequence[ir.Value | None]) -> list[ir.Value]:
    attrs = {name: attribute.value for name, attribute in node.attributes.items()}
    return op.many(node.op_type, inputs, len(node.outputs), domain=node.domain, **attrs)


def _subgraph(name: str) -> Builder:
    return Builder(ir.Graph([], [], nodes=[], name=name), prefix=name)


def _finish(op: Builder, outputs: Sequence[ir.Value], dtype: ir.DataType = ir.DataType.FLOAT) -> None:
    for value in outputs:
        value.dtype = dtype
    op.graph.outputs.extend(outputs)

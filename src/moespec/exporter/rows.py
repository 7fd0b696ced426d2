"""Activations as a matrix with a row for each token, which is how our operators take them."""

import onnx_ir as ir

from .builder import Builder, fixed_size, inputs_by_name, operands, replace, static_size

# Each row of their result comes from the same row of their operands. RMSNorm is still a marker.
_ROW_BY_ROW = frozenset(
    {"Add", "Sub", "Mul", "Div", "Sum", "Neg", "Pow", "Min", "Max", "Clip", "Cast", "RMSNorm", "Split"}
    | {"Sigmoid", "Tanh", "Relu", "Gelu", "Erf"}
)


class Rows:
    """Sizes that the trace knows to be those of `input_ids` are read there, once for the whole graph."""

    def __init__(self, op: Builder) -> None:
        self._op, self._ids = op, inputs_by_name(op.graph)["input_ids"]
        looked_up = (node for node in self._ids.consumers() if node.op_type == "Gather")
        self._token_axes = next((_leading(node.outputs[0]) for node in looked_up), None)
        self._row_axes = {_leading(node.outputs[0]) for node in op.graph if self._flattens_tokens(node)} - {
            None
        }
        self._flat: dict[ir.Value, ir.Value] = {}

    def of(self, x: ir.Value, width: int) -> ir.Value:
        """`x`, whose last axis has `width` channels."""
        if len(x.shape or ()) == 2:
            return x
        rows = self._op("Reshape", x, self._op.integers(-1, width))
        return as_matrix(rows, width)

    def count(self, x: ir.Value) -> ir.Value:
        """How many rows `x` has, as a vector of one element."""
        if len(x.shape or ()) == 2 and _leading(x) not in self._row_axes:
            return self._op("Shape", x, end=1)
        return self._op("ReduceProd", self._sizes(x))

    def shaped_like(self, x: ir.Value, rows: ir.Value) -> ir.Value:
        """With the axes of `x` but for the last."""
        if len(x.shape or ()) == 2:
            return rows
        op, width = self._op, fixed_size(rows, 1)
        (shaped,) = op.many("Reshape", [rows, op("Concat", self._sizes(x), op.integers(width), axis=0)], 1)
        shaped.type, shaped.shape = rows.type, x.shape and ir.Shape([*x.shape[:-1], width])
        return shaped

    def stay_flat(self) -> None:
        """Compute on rows whatever lies between two products, so that the Reshapes around it cancel."""
        self._op.graph.sort()
        for node in [node for node in self._op.graph if self._flattens_tokens(node)]:
            rows = self._flattened(operands(node)[0])
            if rows is not node.outputs[0]:
                node.outputs[0].replace_all_uses_with(rows)

    def _flattened(self, x: ir.Value) -> ir.Value:
        if x not in self._flat:
            op, node, width = self._op, x.producer(), fixed_size(x, -1)
            if node and self._is_row_by_row(node):
                self._move_to_rows(node)
            else:
                source = x
                while (
                    (step := source.producer()) and step.op_type == "Reshape" and not _is_rows(source, width)
                ):
                    source = operands(step)[0]
                is_flat = _is_rows(source, width)
                rows = source if is_flat else op("Reshape", source, op.integers(-1, width))
                rows.type, rows.shape = x.type, ir.Shape([None, width])
                self._flat[x] = rows
        return self._flat[x]

    def _move_to_rows(self, node: ir.Node) -> None:
        inputs = [self._flattened(x) if x and self._is_by_token(x) else x for x in node.inputs]
        attrs = {name: each.value for name, each in node.attributes.items()}
        attrs |= {"axis": -1} if node.op_type == "Split" else {}
        results = self._op.many(node.op_type, inputs, len(node.outputs), domain=node.domain, **attrs)
        shaped = []
        for old, rows in zip(node.outputs, results, strict=True):
            rows.type, rows.shape = old.type, ir.Shape([None, fixed_size(old, -1)])
            shaped.append(self.shaped_like(old, rows))
            self._flat[old] = self._flat[shaped[-1]] = rows
        replace(self._op.graph, node, shaped)

    def _is_row_by_row(self, node: ir.Node) -> bool:
        def suits(x: ir.Value) -> bool:
            return self._is_by_token(x) or (x.const_value is not None and len(x.const_value.shape) <= 1)

        return (
            node.op_type in _ROW_BY_ROW
            and (node.op_type != "Split" or node.attributes.get_int("axis") in (-1, 2))
            and all(map(suits, operands(node)))
            and all(map(self._is_by_token, node.outputs))
        )

    def _flattens_tokens(self, node: ir.Node) -> bool:
        return (
            node.op_type == "Reshape"
            and self._is_by_token(x := operands(node)[0])
            and _is_rows(node.outputs[0], fixed_size(x, -1))
        )

    def _is_by_token(self, x: ir.Value) -> bool:
        return self._token_axes is not None and _leading(x) == self._token_axes and bool(static_size(x, -1))

    def _sizes(self, x: ir.Value) -> ir.Value:
        if self._is_by_token(x) or _leading(x) in self._row_axes:
            return self._op("Shape", self._ids)
        return self._op("Shape", x, end=-1)


def as_matrix(value: ir.Value, width: int) -> ir.Value:
    """Declare that it is float32, with rows of this width."""
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([None, width])
    return value


def _is_rows(x: ir.Value, width: int) -> bool:
    return len(x.shape or ()) == 2 and static_size(x, 1) == width


def _leading(x: ir.Value) -> tuple[int | str, ...] | None:
    """All sizes but the last, if each has a number or a name."""
    sizes = [size if isinstance(size, int) else size.value for size in list(x.shape or ())[:-1]]
    known = tuple(size for size in sizes if size is not None)
    return known if sizes and len(known) == len(sizes) else None

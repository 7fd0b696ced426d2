"""The forms of normalisation, rotation, attention and the output head that onnxruntime runs fastest."""

import numpy as np
import onnx_ir as ir

from moespec.runtime.folder import LOGITS_TO_KEEP
from .builder import MICROSOFT, Builder, fixed_size, inputs_by_name, operands, static_size
from .errors import ExportError
from .subgraphs import ancestors

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


def rms_norm(op: Builder, node: ir.Node) -> list[ir.Value]:
    """Standard operators, in the very order that onnxruntime fuses into one kernel."""
    x, scale = operands(node)
    two, epsilon = (op.constant(np.array(v, np.float32)) for v in (2, node.attributes["epsilon"].as_float()))
    mean_square = op("ReduceMean", *op.many("Pow", [x, two], 1), op.integers(-1))
    return [op("Mul", op("Div", x, op("Sqrt", op("Add", mean_square, epsilon))), scale)]


def rotary(op: Builder, node: ir.Node) -> list[ir.Value]:
    """The model's own cosines and sines are the operator's tables, with a row for each token."""
    x, cos, sin = operands(node)
    pairs, heads = node.attributes["pairs"].as_int(), fixed_size(x, 1)
    tokens = op("Shape", cos, end=2)
    zero, one = (op.constant(np.array(v, np.int64)) for v in (0, 1))
    rows = op("Reshape", op("Range", zero, op("ReduceProd", tokens, keepdims=0), one), tokens)
    tables = [
        op("Flatten", op("Slice", table, op.integers(0), op.integers(pairs), op.integers(2)), axis=2)
        for table in (cos, sin)
    ]
    attrs = {"num_heads": heads, "rotary_embedding_dim": 2 * pairs}
    interleaved = node.attributes["interleaved"].as_int()
    turned = op(
        "RotaryEmbedding", _packed(op, x), rows, *tables, domain=MICROSOFT, interleaved=interleaved, **attrs
    )
    turned.type, turned.shape = x.type, ir.Shape([None, None, heads * fixed_size(x, 3)])
    return [op("Transpose", _unpacked(op, turned, heads), perm=_SWAP_HEADS_AND_TOKENS)]


def attention(op: Builder, node: ir.Node) -> list[ir.Value]:
    """Every row counts as full, and the model's own mask hides padding and what lies outside a window."""
    query, keys, values, past_keys, past_values, mask, *sinks = operands(node)
    batch = op("Shape", op.graph.inputs[0], end=1)
    total = op("Cast", op("Shape", mask, start=3), to=ir.DataType.INT32)
    last_position = op("Sub", total, op.constant(np.array(1, np.int32)))
    inputs = [
        *(_packed(op, x) for x in (query, keys, values)),
        past_keys,
        past_values,
        op("Expand", last_position, batch),  # seqlens_k
        op("Squeeze", total),  # total_sequence_length
        *[None] * 3,
        mask,  # attention_bias
        *sinks,  # head_sink
    ]
    heads = fixed_size(query, 1)
    out, *present = op.many(
        "GroupQueryAttention",
        inputs,
        3,
        domain=MICROSOFT,
        num_heads=heads,
        kv_num_heads=fixed_size(keys, 1),
        scale=node.attributes["scale"].as_float(),
    )
    return [_unpacked(op, out, heads), *present]


def in_place_states(graph: ir.Graph) -> list[str]:
    """Cache inputs that only GroupQueryAttention sees, on the way in and on the way out."""
    names = []
    for node in graph:
        if node.op_type == "GroupQueryAttention":
            past, present = operands(node)[3:5], node.outputs[1:]
            if all(x.is_graph_input() and len(x.uses()) == 1 for x in past) and all(
                x.is_graph_output() and not x.uses() for x in present
            ):
                names += [str(x.name) for x in past]
    return names


def keep_last_logits(op: Builder) -> ir.Node:
    """Add the input `logits_to_keep`, which cuts the positions before the head. Returns the head."""
    tail = ancestors(op.graph.outputs[:1])
    heads = [node for node in tail if node.op_type in ("Linear", "MatMul", "Gemm")]
    if len(heads) != 1 or len((hidden := operands(heads[0])[0]).shape or ()) != 3:
        raise ExportError("the model's logits do not come from one linear output head")
    keep = ir.val(LOGITS_TO_KEEP, ir.DataType.INT64, ir.Shape([1]))
    op.graph.inputs.append(keep)
    end = op.integers(np.iinfo(np.int64).max)
    heads[0].replace_input_with(0, op("Slice", hidden, op("Neg", keep), end, op.integers(1)))
    return heads[0]


def route_kept_positions_only(op: Builder, experts: ir.Node) -> None:
    """If the last experts feed the logits alone, give no expert to a position whose logits are not kept."""
    reached, pending = {experts}, [experts]
    while pending:
        later = set(pending.pop().successors()) - reached
        reached |= later
        pending += later
    # Whatever passes a position's result on to later positions also puts it in the cache.
    if any(output.producer() in reached for output in op.graph.outputs[1:]):
        return
    inputs, ids, across = inputs_by_name(op.graph), operands(experts)[1], op.integers(1)
    by_position = op("Reshape", ids, op("Concat", op("Shape", inputs["input_ids"]), op.integers(-1), axis=0))
    length = op("Shape", inputs["input_ids"], start=1)
    kept = op("Slice", by_position, op("Neg", inputs[LOGITS_TO_KEEP]), length, across)
    pads = op("Concat", op("Sub", length, op("Shape", kept, start=1, end=2)), op.integers(0), axis=0)
    padded = op("Pad", kept, pads, op.constant(np.array(-1, np.int32)), across)
    fewer = op("Reshape", padded, op("Shape", ids))
    fewer.type, fewer.shape = ids.type, ids.shape
    experts.replace_input_with(1, fewer)


def _packed(op: Builder, x: ir.Value) -> ir.Value:
    """[batch, heads, length, width] as [batch, length, heads * width], which is often what it came from."""
    channels = fixed_size(x, 1) * fixed_size(x, 3)
    swap = x.producer()
    if (
        swap
        and swap.op_type == "Transpose"
        and tuple(swap.attributes["perm"].as_ints()) == _SWAP_HEADS_AND_TOKENS
    ):
        x = operands(swap)[0]
    else:
        x = op("Transpose", x, perm=_SWAP_HEADS_AND_TOKENS)
    if (split := x.producer()) and split.op_type == "Reshape":
        whole = operands(split)[0]
        if len(whole.shape or ()) == 3 and static_size(whole, 2) == channels:
            return whole
    return op("Reshape", x, op.integers(0, 0, channels))


def _unpacked(op: Builder, x: ir.Value, heads: int) -> ir.Value:
    return op("Reshape", x, op.integers(0, 0, heads, -1))

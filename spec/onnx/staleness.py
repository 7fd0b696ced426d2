"""Makes an attached body fail, and not give a wrong result, once its node has been edited.

The test reads only attributes and the presence of inputs, so a runtime folds it away at load time. It cannot
see an attribute that is added later: onnx's inliner and evaluator forget a function's defaults, so a body may
refer only to attributes that its callers state. `moespec check` finds that edit.
"""

from collections.abc import Collection
from functools import reduce

import numpy as np
from onnx import AttributeProto, NodeProto, helper

from moespec.spec.schema import Operator
from moespec.spec.tensors import Attrs
from .bodies.builder import Builder, Value

# Equal takes strings from this opset on.
_OLDEST_OPSET = 19
_MESSAGE = "the node has changed since its body was attached: call moespec.attach_functions again"
_CONSTANTS = {
    "integer": ("value_int", AttributeProto.INT),
    "number": ("value_float", AttributeProto.FLOAT),
    "string": ("value_string", AttributeProto.STRING),
}


def store_floats_as_floats(node: NodeProto, op: Operator) -> None:
    """`helper.make_node(..., scale=3)` stores an integer, which a reference to a float does not take."""
    for each in node.attribute:
        if each.type == AttributeProto.INT and op.attributes[each.name].type == "number":
            each.CopyFrom(helper.make_attribute(each.name, float(each.i)))


def failing_when_stale(
    steps: list[NodeProto], op: Operator, attrs: Attrs, inputs: Collection[str], opset: int
) -> list[NodeProto]:
    """A function's nodes, which now need a caller with these attributes and no inputs but these."""
    if opset < _OLDEST_OPSET:
        return steps
    g = Builder("_current", opset)
    holds = [g.Not(g.OptionalHasElement(Value(g, name))) for name in op.inputs if name not in inputs]
    for name, attribute in op.attributes.items():
        if attrs[name] == attribute.default:
            continue
        field, kind = _CONSTANTS[attribute.type]
        stated = g.Constant()
        g.nodes[-1].attribute.add(name=field, type=kind, ref_attr_name=name)
        holds.append(g.Equal(stated, g.Constant(**{field: attrs[name]})))
    if not holds:
        return steps
    start = g.require(reduce(g.And, holds), _MESSAGE).flat()
    # A body ends with an Identity for each output. A runtime drops a slice of everything as it drops those.
    first_result = len(steps) - len(op.outputs)
    for result in steps[first_result:]:
        result.input[0] = g.Slice(Value(g, result.input[0]), start, [np.iinfo(np.int64).max]).name
    return [*steps[:first_result], *g.nodes, *steps[first_result:]]

"""Writing and reading nodes of our domains."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from moespec.errors import ConstraintError, MoespecError
from moespec.spec.call import UNKNOWN, TensorInfo, call_with_arrays
from moespec.spec.constraints import broken_constraints
from moespec.spec.inference import output_types
from moespec.spec.opsets import attrs_in, lowest_opset
from moespec.spec.registry import OPSET_VERSION, operator, versions
from moespec.spec.schema import DISTRIBUTED_DOMAIN, DOMAIN, Operator
from moespec.spec.tensors import Attrs, dtype_of
from .graphs import nodes, scopes

STANDARD_OPSET = 21
IR_VERSION = 10
DOMAINS = (DOMAIN, DISTRIBUTED_DOMAIN)


def element_type(dtype: str) -> int:
    """ONNX's code for a dtype."""
    return int(helper.np_dtype_to_tensor_dtype(dtype_of(dtype)))


def make_node(
    op: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    attrs: Attrs | None = None,
    name: str | None = None,
) -> onnx.NodeProto:
    """A node, unvalidated. Inputs and outputs are in the signature's order, with "" for an absent one.

    An attribute of a later opset is left out if it keeps its default, so that the first opset serves.
    """
    schema = operator(op)
    stored = schema.with_defaults(attrs)
    node = helper.make_node(op, _trimmed(inputs), _trimmed(outputs), name, domain=schema.domain)
    for key in attrs_in(versions(op)[0].since_version, op, attrs or {}):
        try:
            node.attribute.append(helper.make_attribute(key, stored[key]))
        except (TypeError, ValueError):
            rules = (each for each in schema.constraints if each.check == "attribute" and each.of == key)
            rule = next(rules, schema.constraints[0])
            raise ConstraintError(
                rule.id, f"{rule.text}; ONNX cannot store {key} = {stored[key]!r}"
            ) from None
    return node


def make_model(
    op: str, inputs: Mapping[str, Any], attrs: Attrs | None = None, constants: Iterable[str] = ()
) -> onnx.ModelProto:
    """A model of one node, with the signature's input and output names. The call is not validated.

    The inputs named in ``constants`` become initializers; the others lend only their dtype and shape.
    """
    schema = operator(op)
    call = call_with_arrays(schema, inputs, attrs)
    constants = [constants] if isinstance(constants, str) else list(constants)
    names = schema.constraints[0]
    for name in call.given:
        if name not in schema.inputs or name not in call.inputs:
            raise ConstraintError(names.id, f"{names.text}; {name!r} is not an input, or not a NumPy array")
        if not _onnx_can_hold(inputs[name].dtype):
            raise ConstraintError(names.id, f"{name} has the dtype {inputs[name].dtype}, which ONNX lacks")
    for name in constants:
        if name not in schema.inputs:
            raise ConstraintError(names.id, f"{names.text}; the constant {name!r} is not an input")

    given = {name: call.inputs[name] for name in schema.inputs if name in call.inputs}
    # An invalid call must still load, for the kernel to refuse it: promise no shape that may be wrong.
    valid = next(broken_constraints(call), None) is None
    results = {
        name: TensorInfo(dtype or _declared_type(schema, given, name), shape if valid else None)
        for name, (dtype, shape) in output_types(call).items()
    }
    node = make_node(
        op,
        [name if name in given else "" for name in schema.inputs],
        [name if name in results else "" for name in schema.outputs],
        attrs,
        name=op,
    )
    graph = helper.make_graph(
        [node],
        op,
        [_value_info(name, info) for name, info in given.items() if name not in constants],
        [_value_info(name, info) for name, info in results.items()],
        [numpy_helper.from_array(np.asarray(inputs[name]), name) for name in given if name in constants],
    )
    return model_of(graph)


def model_of(graph: onnx.GraphProto, other_opsets: Mapping[str, int] | None = None) -> onnx.ModelProto:
    opsets = {"": STANDARD_OPSET, **lowest_opsets(graph), **(other_opsets or {})}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION, producer_name="moespec")


def lowest_opsets(graph: onnx.GraphProto) -> dict[str, int]:
    """What every model of ours imports of our domains: the lowest opsets that express its nodes.

    So a later release writes the same model, and an earlier one runs it.
    """
    graphs = (scope for scope in scopes(graph) if isinstance(scope, onnx.GraphProto))
    known = {name: info for each in graphs for name, info in declared_types(each).items()}
    opsets: dict[str, int] = {}
    for node in nodes(graph):
        if node.domain in DOMAINS:
            needed = lowest_opset(node.op_type, node_inputs(node, known), node_attrs(node))
            opsets[node.domain] = max(needed, opsets.get(node.domain, 1))
    return opsets


def imported_opsets(model: onnx.ModelProto) -> dict[str, int]:
    """Those of our domains. Raises for one that is later than this release."""
    imports = [*(entry for each in model.functions for entry in each.opset_import), *model.opset_import]
    for entry in imports:
        if entry.domain in DOMAINS and entry.version > OPSET_VERSION:
            known = f"this moespec knows {OPSET_VERSION}: upgrade moespec"
            raise MoespecError(f"the model imports {entry.domain} {entry.version}; {known}")
    return {entry.domain: entry.version for entry in imports if entry.domain in DOMAINS}


def declared_types(graph: onnx.GraphProto) -> dict[str, TensorInfo]:
    """An initializer that is also an input is only a default, so the input's type counts."""
    types = {each.name: tensor_info(each.type) for each in (*graph.output, *graph.value_info)}
    types |= {
        each.name: TensorInfo(dtype_name(each.data_type), tuple(each.dims)) for each in graph.initializer
    }
    return types | {each.name: tensor_info(each.type) for each in graph.input}


def node_inputs(node: onnx.NodeProto, known: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """What is known of the inputs that the node has, by the operator's names for them."""
    named = zip(input_names(operator(node.op_type), len(node.input)), node.input, strict=True)
    return {name: known.get(value, UNKNOWN) for name, value in named if value}


def input_names(op: Operator, count: int) -> list[str]:
    """The names of a node's first ``count`` inputs. A surplus one gets a name that validation refuses."""
    return [*op.inputs, *(f"input {index}" for index in range(len(op.inputs), count))][:count]


def node_attrs(node: onnx.NodeProto) -> dict[str, Any]:
    """The attributes that a node states, with strings decoded. Defaults are not filled in."""
    return {each.name: attribute_value(each) for each in node.attribute}


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    """None for a reference to a function's attribute, which has a value only where it is inlined."""
    value = None if attribute.ref_attr_name else helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def tensor_info(value_type: onnx.TypeProto | None) -> TensorInfo:
    """What an ONNX type says about a tensor."""
    kind = None if value_type is None else value_type.WhichOneof("value")
    if value_type is None or kind != "tensor_type":
        return TensorInfo(kind, None)
    tensor = value_type.tensor_type
    dims = (
        each.dim_value if each.HasField("dim_value") else each.dim_param or None for each in tensor.shape.dim
    )
    return TensorInfo(dtype_name(tensor.elem_type), tuple(dims) if tensor.HasField("shape") else None)


def dtype_name(code: int) -> str | None:
    if code == onnx.TensorProto.UNDEFINED:
        return None
    try:
        return str(helper.tensor_dtype_to_np_dtype(code).name)
    except KeyError:
        return f"type {code}"


def _onnx_can_hold(dtype: np.dtype[Any]) -> bool:
    try:
        return dtype.isnative and bool(element_type(dtype.name))
    except (KeyError, TypeError, ValueError):
        return False


def _declared_type(op: Operator, given: Mapping[str, TensorInfo], output: str) -> str:
    """Where no input has a legal type, an output follows the first one that it shares a type with."""
    tensor = op.outputs[output]
    siblings = (info.dtype for name, info in given.items() if op.inputs[name].type == tensor.type)
    return next(siblings, None) or tensor.dtypes[0]


def _value_info(name: str, info: TensorInfo) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(info.dtype or ""), info.shape)


def _trimmed(names: Sequence[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept

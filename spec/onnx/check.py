"""Finding every constraint that a model's nodes are known to break, and every body that has gone stale."""

import dataclasses
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx
from onnx import numpy_helper, shape_inference

from moespec.errors import ConstraintError, MoespecError, UnknownOperatorError
from moespec.spec.call import UNKNOWN, Call, TensorInfo
from moespec.spec.constraints import broken_constraints, fits, format_shape
from moespec.spec.inference import output_types
from moespec.spec.opsets import lowest_opset
from moespec.spec.registry import OPSET_VERSION, operator
from moespec.spec.schema import Operator
from .graphs import inline_callers_of
from .model import DOMAINS, declared_types, dtype_name, node_attrs, node_inputs
from .overloads import AttachedBodies
from .schemas import infer_past_errors
from .soundness import require_sound

# Larger constants are weights, whose values no constraint reads.
_MAX_CONSTANT_BYTES = 2**26


@dataclass(frozen=True)
class CheckedNode:
    """One node of our domains. ``where`` is its name, or else its place, after those of enclosing nodes."""

    where: str
    op: str
    errors: tuple[MoespecError, ...]


def check_model(model: onnx.ModelProto) -> list[CheckedNode]:
    """Check our nodes in the graph, its subgraphs and the functions that it calls.

    Unknown sizes skip the constraints that need them. Data constraints are checked on constant inputs.
    The argument is used up.
    """
    require_sound(model)
    imports = [*(entry for each in model.functions for entry in each.opset_import), *model.opset_import]
    versions = {entry.domain: entry.version for entry in imports}
    model = _with_inferred_types(model)
    return list(_check_graph(model.graph, {}, "", versions, AttachedBodies(model.functions)))


def _with_inferred_types(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        # A node in a function has types and attributes only where the function is called.
        model = inline_callers_of(model, DOMAINS)
        return infer_past_errors(model)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError):
        # Such as a domain that is not imported. The declared types still allow most checks.
        return model


def _check_graph(
    graph: onnx.GraphProto,
    outer: Mapping[str, TensorInfo],
    path: str,
    versions: Mapping[str, int],
    bodies: AttachedBodies,
) -> Iterator[CheckedNode]:
    declared = declared_types(graph)
    inputs = {each.name for each in graph.input}
    constants = {each.name: each for each in graph.initializer if each.name not in inputs}
    for node in graph.node:
        if node.op_type == "Constant" and node.domain in ("", "ai.onnx"):
            values = (each.t for each in node.attribute if each.name == "value")
            constants.update(zip(node.output, values, strict=False))
    declared |= {name: TensorInfo(dtype_name(t.data_type), tuple(t.dims)) for name, t in constants.items()}
    read = {name for node in graph.node if node.domain in DOMAINS for name in node.input}
    for name in read & constants.keys():
        declared[name] = _with_data(declared[name], constants[name])
    known = ChainMap(declared, dict(outer))

    for position, node in enumerate(graph.node):
        where = path + (node.name or f"#{position}")
        if node.domain in DOMAINS:
            errors = tuple(_check_node(node, known, versions.get(node.domain)))
            yield CheckedNode(where, node.op_type, errors or tuple(_check_body(node, known, bodies)))
        for attribute in node.attribute:
            for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _check_graph(subgraph, known, f"{where}/{attribute.name}/", versions, bodies)


def _with_data(info: TensorInfo, tensor: onnx.TensorProto) -> TensorInfo:
    if tensor.data_location == onnx.TensorProto.EXTERNAL or tensor.ByteSize() > _MAX_CONSTANT_BYTES:
        return info
    try:
        return dataclasses.replace(info, data=numpy_helper.to_array(tensor))
    except (ValueError, TypeError, KeyError):
        raise MoespecError(f"the constant {tensor.name!r} does not hold the data that it declares") from None


def _check_node(
    node: onnx.NodeProto, known: Mapping[str, TensorInfo], version: int | None
) -> Iterator[MoespecError]:
    if version is None:
        yield MoespecError(f"the model does not import the domain {node.domain}")
    elif not 1 <= version <= OPSET_VERSION:
        yield MoespecError(f"the model imports {node.domain} {version}; this moespec knows {OPSET_VERSION}")
        return
    try:
        op = operator(node.op_type)
    except UnknownOperatorError as error:
        yield error
        return
    if op.domain != node.domain:
        yield MoespecError(f"{op.name} belongs to the domain {op.domain}, not {node.domain}")

    inputs, attrs = node_inputs(node, known), node_attrs(node)
    if version and version < (needed := lowest_opset(op.name, inputs, attrs)):
        yield MoespecError(f"the node needs {op.domain} {needed}; the model imports {version}")
    elif version:
        op = operator(op.name, version)
    call = Call(op, inputs, attrs)
    yield from list(broken_constraints(call)) or _wrong_outputs(op, call, node, known)


def _check_body(
    node: onnx.NodeProto, known: Mapping[str, TensorInfo], bodies: AttachedBodies
) -> Iterator[MoespecError]:
    if fault := bodies.fault(node, node_attrs(node), node_inputs(node, known)):
        yield MoespecError(f"{fault}: call moespec.attach_functions again")


def _wrong_outputs(
    op: Operator, call: Call, node: onnx.NodeProto, known: Mapping[str, TensorInfo]
) -> Iterator[MoespecError]:
    rule, expected = op.constraints[0].id, output_types(call)
    given = {name: value for name, value in zip(op.outputs, node.output, strict=False) if value}
    if len(node.output) > len(op.outputs) or given.keys() != expected.keys():
        yield ConstraintError(rule, f"the outputs are {', '.join(expected)}; got {list(node.output)}")
        return
    for name, (dtype, shape) in expected.items():
        found = known.get(given[name], UNKNOWN)
        if dtype and found.dtype and dtype != found.dtype:
            yield ConstraintError(rule, f"{name} is {dtype}; the model declares {found.dtype}")
        elif shape is not None and found.shape is not None and not fits(found.shape, shape):
            declared = format_shape(found.shape)
            yield ConstraintError(
                rule, f"{name} has shape {format_shape(shape)}; the model declares {declared}"
            )

"""ONNX operator schemas, so that its checker and shape inference know our domains."""

import atexit
from contextvars import ContextVar
from functools import partial

import onnx
from onnx import defs, helper
from onnx.shape_inference import InferenceContext, InferenceError, infer_shapes

from moespec.spec.call import Call
from moespec.spec.constraints import broken_constraints
from moespec.spec.inference import output_types
from moespec.spec.registry import operators, versions
from moespec.spec.schema import Attribute, Operator, Tensor
from .model import attribute_value, element_type, tensor_info

_ATTRIBUTE_TYPES = {
    "integer": defs.OpSchema.AttrType.INT,
    "number": defs.OpSchema.AttrType.FLOAT,
    "string": defs.OpSchema.AttrType.STRING,
}

# An error raised here ends ONNX's whole pass, even one that is not strict. A checker needs it to go on.
_tolerant = ContextVar("tolerant", default=False)


def register() -> None:
    """Make ``ai.moespec`` and ``ai.moespec.dist`` known to onnx. Calling it again does nothing."""
    # Newest first, since `has` takes an older version for the one that is asked for.
    for op in (each for newest in operators() for each in reversed(versions(newest.name))):
        if not defs.has(op.name, op.since_version, op.domain):
            defs.register_schema(_schema(op))
            atexit.register(_deregister, op)


def _deregister(op: Operator) -> None:
    """onnx 1.20 would free a schema's Python function after the interpreter has ended, and crash."""
    if defs.has(op.name, op.since_version, op.domain):
        defs.deregister_schema(op.name, op.since_version, op.domain)


def infer_past_errors(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX shape inference, in which a node that breaks a constraint leaves its outputs unknown."""
    register()
    token = _tolerant.set(True)
    try:
        return infer_shapes(model, data_prop=True)
    finally:
        _tolerant.reset(token)


def _schema(op: Operator) -> defs.OpSchema:
    schema = defs.OpSchema(
        op.name,
        op.domain,
        op.since_version,
        op.summary,
        inputs=[_parameter(tensor) for tensor in op.inputs.values()],
        outputs=[_parameter(tensor) for tensor in op.outputs.values()],
        type_constraints=[(name, [_type(each) for each in dtypes], "") for name, dtypes in op.types.items()],
        attributes=[_attribute(attribute) for attribute in op.attributes.values()],
    )
    schema.set_type_and_shape_inference_function(partial(_infer, op))
    return schema


def _type(dtype: str) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(element_type(dtype)).lower()})"


def _parameter(tensor: Tensor) -> defs.OpSchema.FormalParameter:
    options = defs.OpSchema.FormalParameterOption
    return defs.OpSchema.FormalParameter(
        tensor.name,
        _type(tensor.type) if tensor.type in tensor.dtypes else tensor.type,
        tensor.doc,
        param_option=options.Optional if tensor.optional else options.Single,
    )


def _attribute(attribute: Attribute) -> defs.OpSchema.Attribute:
    if attribute.required:
        return defs.OpSchema.Attribute(attribute.name, _ATTRIBUTE_TYPES[attribute.type], attribute.doc)
    default = helper.make_attribute(attribute.name, attribute.default)
    return defs.OpSchema.Attribute(attribute.name, default, attribute.doc)


def _infer(op: Operator, context: InferenceContext) -> None:
    # To this context, an input of unknown type looks like an absent one.
    inputs = {
        name: tensor_info(context.get_input_type(index) if context.has_input(index) else None)
        for index, (name, tensor) in enumerate(op.inputs.items())
        if context.has_input(index) or not tensor.optional
    }
    stated = {name: context.get_attribute(name) for name in op.attributes}
    call = Call(
        op, inputs, {name: attribute_value(each) for name, each in stated.items() if each is not None}
    )
    for error in broken_constraints(call):
        if _tolerant.get():
            return
        raise InferenceError(str(error))
    results = output_types(call)
    for index, name in enumerate(list(op.outputs)[: context.get_num_outputs()]):
        dtype, shape = results.get(name, (None, None))
        if dtype is not None:
            context.set_output_type(index, helper.make_tensor_type_proto(element_type(dtype), shape))

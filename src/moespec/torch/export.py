"""Teaches `torch.onnx.export` our operators.

torch's public way, `custom_translation_table`, is an argument that every caller would have to pass. Neither
its default registry nor its passes have a public door, so this is the one module that uses its private names.
"""

import warnings
from importlib.util import find_spec
from typing import Any

from moespec.spec.call import Call, TensorInfo
from moespec.spec.inference import output_types
from moespec.spec.onnx.model import dtype_name, element_type
from moespec.spec.opsets import attrs_in, lowest_opset
from moespec.spec.schema import Operator
from .signature import bind
from .widening import widen


def register_translation(op: Operator, overload: Any) -> None:
    if find_spec("onnxscript") is None:
        return  # torch.onnx.export says so itself
    try:
        from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl
        from torch.onnx._internal.exporter._torchlib.ops.symbolic import _call_symbolic_op
    except ImportError as error:
        warnings.warn(f"torch.ops.moespec cannot be exported to ONNX with this torch: {error}", stacklevel=1)
        return

    def translate(*args: Any, **kwargs: Any) -> Any:
        inputs, attrs = bind(op, args, kwargs)
        known = {name: _info(value) for name, value in inputs.items()}
        dtypes = [element_type(str(dtype)) for dtype, _ in output_types(Call(op, known, attrs)).values()]
        operands = [inputs.get(name) for name in op.inputs]
        opset = lowest_opset(op.name, known, attrs)
        stated = attrs_in(opset, op.name, attrs)
        outputs = _call_symbolic_op(op.name, op.domain, operands, stated, dtypes, opset, None)
        return outputs if len(outputs) > 1 else outputs[0]

    onnx_impl(overload, no_compile=True)(translate)


def register_passes() -> None:
    """Add ours to the passes that torch runs between tracing and translating."""
    if find_spec("onnxscript") is None:
        return
    try:
        from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
        from torch.onnx._internal.exporter import _core

        prepare = _core._prepare_exported_program_for_export
    except (ImportError, AttributeError) as error:
        warnings.warn(f"this torch cannot export bfloat16 or expert-parallel modules: {error}", stacklevel=1)
        return

    def prepare_further(*args: Any, **kwargs: Any) -> Any:
        program = prepare(*args, **kwargs)
        if program.graph_signature.input_tokens:
            # They keep the calls on several ranks in order, and torch cannot translate them.
            program = _remove_effect_tokens(program)
        widen(program.graph_module)
        return program

    _core._prepare_exported_program_for_export = prepare_further


def _info(value: Any) -> TensorInfo:
    return TensorInfo(
        dtype_name(value.dtype), tuple(size if type(size) is int else None for size in value.shape)
    )

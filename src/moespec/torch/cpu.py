"""Runs our C++ kernels on the memory of CPU tensors."""

from functools import lru_cache
from typing import Any

import onnxruntime
import torch
from onnx import helper

from moespec.errors import MoespecError
from moespec.kernels.tensors import TorchTensors, dtype_name, to_numpy, torch_view
from moespec.runtime import library_operators, run, session
from moespec.spec.inference import infer
from moespec.spec.onnx.model import element_type, make_node, model_of
from moespec.spec.schema import Operator
from moespec.spec.tensors import Attrs


def run_on_cpu(op: Operator, tensors: TorchTensors, attrs: Attrs) -> TorchTensors:
    types = tuple((name, dtype_name(tensor), tensor.dim()) for name, tensor in tensors.items())
    kernel = _session(op, types, tuple(attrs.items()), torch.get_num_threads())
    outputs = run(kernel, {name: to_numpy(tensor) for name, tensor in tensors.items()})
    return {name: torch_view(array) for name, array in outputs.items()}


@lru_cache(maxsize=32)
def _session(
    op: Operator, types: tuple[tuple[str, str, int], ...], attrs: tuple[tuple[str, Any], ...], threads: int
) -> onnxruntime.InferenceSession:
    """A session for every size, and for every layer: the weights are inputs. The kernel checks the sizes."""
    if op.name not in library_operators():
        raise MoespecError(f"{op.name} has no kernel for CPU tensors")
    inputs = {name: (dtype, (None,) * rank) for name, dtype, rank in types}
    outputs = infer(op.name, inputs, dict(attrs))
    input_infos, output_infos = (
        [
            helper.make_tensor_value_info(name, element_type(str(dtype)), shape)
            for name, (dtype, shape) in values.items()
        ]
        for values in (inputs, outputs)
    )
    node = make_node(
        op.name, [name if name in inputs else "" for name in op.inputs], list(outputs), dict(attrs)
    )
    graph = helper.make_graph([node], op.name, input_infos, output_infos)
    options = onnxruntime.SessionOptions()
    # Between our calls the cores are torch's, and so is the memory.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_cpu_mem_arena = False
    return session(model_of(graph), options, threads=threads)

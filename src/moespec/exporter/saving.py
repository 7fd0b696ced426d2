"""The last touches to a lowered graph, and its file."""

from importlib.metadata import version
from pathlib import Path

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from moespec.spec.onnx.functions import attach_functions
from moespec.spec.onnx.model import lowest_opsets
from .tracing import OPSET
from .weights import DataFile

_LARGEST_INLINE_BYTES = 1 << 16


def tidy(model: ir.Model, data: DataFile) -> None:
    graph = model.graph
    _put_in_order(model)
    for name, value in graph.initializers.items():
        tensor = value.const_value
        inline = tensor is not None and not isinstance(tensor, ir.ExternalTensor)
        if tensor and inline and tensor.dtype == ir.DataType.FLOAT and tensor.nbytes > _LARGEST_INLINE_BYTES:
            value.const_value = data.add(name, torch.tensor(tensor.numpy()))

    # torch's notes hold stack traces, and with them the paths of the machine that exported.
    model.metadata_props.clear()
    graph.metadata_props.clear()
    for value in (*graph.inputs, *graph.initializers.values()):
        value.metadata_props.clear()
    for node in graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
            # The trace's names for sizes say that some are equal which `logits_to_keep` makes differ.
            if value.shape is not None and not value.is_graph_output():
                value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])

    model.opset_imports.clear()
    model.opset_imports.update({node.domain: 1 for node in graph} | {"": OPSET})
    model.producer_name, model.producer_version = "moespec", version("moespec")


def _put_in_order(model: ir.Model) -> None:
    model.graph.sort()
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)


def save(model: ir.Model, path: Path) -> None:
    _put_in_order(model)
    proto = ir.to_proto(model)
    lowest = lowest_opsets(proto.graph)
    for entry in proto.opset_import:
        entry.version = lowest.get(entry.domain, entry.version)
    onnx.save(attach_functions(proto), path)

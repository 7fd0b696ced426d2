"""Our operators and onnxruntime's own, each as a model from tokens and logits to the layer's result."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidGraph

from moespec.runtime import session
from moespec.spec.onnx.model import make_node, model_of
from moespec.spec.registry import operator
from moespec.spec.tensors import Array
from .layer import Layer
from .machine import Machine

Contender = Callable[[Array, Array], Array]


class PeerUnavailable(Exception):
    """A peer is not installed as it must be, or its version lacks a format."""


def moespec(layer: Layer, folder: Path, machine: Machine) -> Contender:
    """The weights are constant initializers in a mapped file, as in an export."""
    form = layer.format
    router = make_node("TopKRouter", ["logits"], ["ids", "shares"], {"k": layer.shape.slots, "normalize": 1})
    weights = _write_weights(layer, folder, interleave=False)
    op = operator("QuantizedExperts" if form.codes else "Experts")
    given = {"x": "x", "ids": "ids", "weights": "shares"} | {tensor.name: tensor.name for tensor in weights}
    experts = make_node(
        op.name, [given.get(name, "") for name in op.inputs], ["y"], form.attrs if form.codes else {}
    )
    return open_model(_save(layer, folder, [router, experts], weights), machine)


def other_build(library: Path, layer: Layer, folder: Path, machine: Machine) -> Contender:
    try:
        with patch.dict(os.environ, MOESPEC_LIBRARY=str(library)):
            run = moespec(layer, folder, machine)
        run(*layer.draw(1, np.random.default_rng(0)))
    except (Fail, InvalidArgument, InvalidGraph) as error:
        raise PeerUnavailable(f"it cannot run the layer: {' '.join(str(error).split())}") from error
    return run


def contrib(layer: Layer, folder: Path, machine: Machine) -> Contender:
    """com.microsoft's MoE or QMoE."""
    form = layer.format
    weights = _write_weights(layer, folder, interleave=True)
    attrs: dict[str, int | str] = {
        "k": layer.shape.slots,
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "normalize_routing_weights": 1,
    }
    if form.bits:
        attrs["expert_weight_bits"] = form.bits
        if form.int8_activations:
            attrs["accuracy_level"] = 4
        if form.block:
            attrs["block_size"] = form.block
        else:
            for scales in weights[1::2]:
                scales.dims.pop()
    op, inputs = ("QMoE", ["w1", "s1", "", "w2", "s2"]) if form.bits else ("MoE", ["w1", "", "w2"])
    # It takes tokens of its weights' type only.
    inner = onnx.TensorProto.FLOAT if form.bits else weights[0].data_type
    node = helper.make_node(op, ["x_cast", "logits_cast", *inputs], ["y_cast"], domain="com.microsoft")
    node.attribute.extend(helper.make_attribute(name, value) for name, value in attrs.items())
    nodes = [helper.make_node("Cast", [name], [f"{name}_cast"], to=inner) for name in ("x", "logits")]
    nodes += [node, helper.make_node("Cast", ["y_cast"], ["y"], to=onnx.TensorProto.FLOAT)]
    try:
        return open_model(_save(layer, folder, nodes, weights), machine)
    except InvalidGraph as error:
        raise PeerUnavailable(
            f"{op} in onnxruntime {onnxruntime.__version__} lacks its attributes"
        ) from error


def open_model(path: Path, machine: Machine) -> Contender:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Every error is also raised.
    # Like OpenMP's threads, these stay awake for the next call, and sleep before the next contender runs.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "2000")
    if helpers := machine.cores[1:]:
        options.add_session_config_entry(
            "session.intra_op_thread_affinities", ";".join(str(core + 1) for core in helpers)
        )
    model = session(path, options, threads=machine.threads)

    def run(x: Array, logits: Array) -> Array:
        result: Array = model.run(None, {"x": x, "logits": logits})[0]
        return result

    return run


def _write_weights(layer: Layer, folder: Path, *, interleave: bool) -> list[onnx.TensorProto]:
    tensors = []
    for number, projection in enumerate((layer.first, layer.second), 1):
        parts = {"w": projection.stored} | ({"s": projection.scales} if layer.format.bits else {})
        if projection.zeros is not None:
            parts["z"] = projection.zeros
        for letter, rows in parts.items():
            experts = projection.each(rows, interleave=interleave and number == 1)
            tensors.append(_external(folder / f"{letter}{number}", experts))
        if projection.tensor_scale:
            own = np.full((2,) if number == 1 else (), projection.tensor_scale, np.float32)
            tensors.append(_external(folder / f"t{number}", [own] * layer.shape.experts))
    return tensors


def _external(path: Path, experts: Iterable[Array]) -> onnx.TensorProto:
    tensor = onnx.TensorProto(name=path.name, dims=[0], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=path.name)
    with path.open("wb") as file:
        for matrix in experts:
            file.write(np.ascontiguousarray(matrix).reshape(-1).view(np.uint8).data)
            tensor.dims[:] = [tensor.dims[0] + 1, *matrix.shape]
            tensor.data_type = helper.np_dtype_to_tensor_dtype(matrix.dtype)
        file.flush()
        os.fsync(file.fileno())  # Or the system writes it out during the timings.
    return tensor


def _save(
    layer: Layer, folder: Path, nodes: Sequence[onnx.NodeProto], weights: Sequence[onnx.TensorProto]
) -> Path:
    def matrix(name: str, width: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["tokens", width])

    inputs = [matrix("x", layer.shape.hidden), matrix("logits", layer.shape.experts)]
    graph = helper.make_graph(nodes, "layer", inputs, [matrix("y", layer.shape.hidden)], weights)
    path = folder / "model.onnx"
    onnx.save(model_of(graph, {"com.microsoft": 1}), path)
    return path

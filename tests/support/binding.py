"""Calling the C++ library from tests."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import moespec
from moespec.runtime.values import dense, to_value
from moespec.spec.onnx.model import DOMAINS, IR_VERSION

OPSET_IMPORTS = [helper.make_opsetid("", 21), *(helper.make_opsetid(domain, 1) for domain in DOMAINS)]


def run_kernel(op, inputs, attrs=None, *, threads=1, constants=()):
    model = moespec.make_model(op, inputs, attrs, constants)
    feeds = {name: array for name, array in inputs.items() if name not in constants}
    options = onnxruntime.SessionOptions()
    # Idle threads would spin for longer than this one call works.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("moespec.pack_weights", "always")
    # In memory of their own, constants are watched by AddressSanitizer.
    held = {name: dense(inputs[name]) for name in constants if inputs[name].size}
    values = {name: to_value(array) for name, array in held.items()}
    for name, value in values.items():
        options.add_initializer(name, value)
    return moespec.run(moespec.session(model, options, threads=threads), feeds)


def graph_model(nodes, inputs, outputs):
    """`inputs` maps names to (dtype, shape). The outputs' types are left for the library to infer."""
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for name, (dtype, shape) in inputs.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in outputs],
    )
    imports = [OPSET_IMPORTS[0], *(helper.make_opsetid(domain, moespec.OPSET_VERSION) for domain in DOMAINS)]
    return helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)


def experts_call(seed=0, tokens=9, width=24, inner=16, experts=4, k=2, dtype=np.float32):
    random = np.random.default_rng(seed)
    return {
        "x": random.normal(size=(tokens, width)).astype(dtype),
        "ids": random.integers(-1, experts, (tokens, k), np.int32),
        "weights": random.random((tokens, k), np.float32),
        "w1": (random.normal(size=(experts, 2 * inner, width)) / 4).astype(dtype),
        "w2": (random.normal(size=(experts, width, inner)) / 4).astype(dtype),
    }

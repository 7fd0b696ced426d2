"""Calls of the library's recurrent operators, and what they must give."""

import itertools

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

import moespec


def one_node(op_type, domain, feeds, **attrs):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
        for name, x in feeds.items()
    ]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("out", "present")]
    node = helper.make_node(op_type, list(feeds), ["out", "present"], domain=domain, **attrs)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(domain, 1)]
    return helper.make_model(
        helper.make_graph([node], "", inputs, outputs), opset_imports=opsets, ir_version=10
    )


def run(model, feeds, threads=3):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False  # an arena would hide an overrun
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return moespec.session(model, options, threads=threads).run(None, feeds)


def draw(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}


def gated(tokens=3, groups=2, heads=4, rows=5, columns=7, by_row=False, delta_rule=True):
    feeds = draw(
        query=(2, tokens, groups * rows),
        key=(2, tokens, groups * rows),
        value=(2, tokens, heads * columns),
        state=(2, heads, rows, columns),
        log_decay=(2, tokens, heads * (rows if by_row else 1)),
        **({"beta": (2, tokens, heads)} if delta_rule else {}),
    )
    return feeds | {"key": feeds["key"] / np.float32(rows**0.5), "log_decay": feeds["log_decay"] - 0.8}


def selective(tokens=3, rows=5, columns=7):
    wide = (2, tokens, 1, columns)
    vectors = {"query": (2, tokens, 1, rows), "key": (2, tokens, rows, 1)}
    feeds = draw(state=(2, rows, columns), **vectors, value=wide, step=wide, rates=(rows, columns))
    return feeds | {"step": abs(feeds["step"]), "rates": -abs(feeds["rates"])}


def assert_close(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-6 * abs(theirs).max())


# Tokens, rows and columns.
SIZES = [(1, 1, 1), (2, 3, 15), (9, 16, 64), (7, 19, 129), (40, 33, 300)]


def linear_attention(feeds, **changes):
    """onnxruntime's operator for the same inputs."""
    _, heads, rows, _ = feeds["state"].shape
    attrs = {"q_num_heads": feeds["query"].shape[2] // rows, "kv_num_heads": heads, "scale": 1.0}
    attrs["update_rule"] = "gated_delta" if "beta" in feeds else "gated"
    return one_node("LinearAttention", "com.microsoft", feeds, **attrs | changes)


def selective_scan(feeds):
    state, *sequences, rates = (x.astype(np.float64) for x in feeds.values())
    outs = []
    for query, key, value, step in zip(*(x.swapaxes(0, 1) for x in sequences), strict=True):
        state = state * np.exp(rates * step) + key * value
        outs.append(query @ state)
    return np.stack(outs, 1), state


def corner_calls():
    """The operator, its inputs and its outputs, for each kind of decay and update at each size."""
    for tokens, rows, columns in SIZES:
        for by_row, delta_rule in itertools.product((False, True), repeat=2):
            feeds = gated(tokens, 2, 6, rows, columns, by_row, delta_rule)
            stock = onnxruntime.InferenceSession(linear_attention(feeds).SerializeToString())
            yield "GatedRecurrence", feeds, stock.run(None, feeds)
        feeds = selective(tokens, rows, columns)
        yield "SelectiveScan", feeds, selective_scan(feeds)

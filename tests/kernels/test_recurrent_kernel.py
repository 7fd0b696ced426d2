"""The recurrent kernel at sizes that fill no vector. tests/export/test_recurrence.py has the hard values."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import moespec
from moespec.runtime.recurrence import with_own_recurrence
from moespec.runtime.rewriting import INTERNAL_DOMAIN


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


def run(model, feeds):
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = 4
    return moespec.session(model, threads=3).run(None, feeds, quiet)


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


SIZES = [(1, 1, 1), (2, 3, 15), (9, 16, 64), (7, 19, 129), (40, 33, 300)]


@pytest.mark.parametrize(("tokens", "rows", "columns"), SIZES)
@pytest.mark.parametrize(("by_row", "delta_rule"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_it_computes_onnxruntimes_linear_attention(tokens, rows, columns, by_row, delta_rule):
    feeds, rule = gated(tokens, 2, 6, rows, columns, by_row, delta_rule), "gated" + "_delta" * delta_rule
    attrs = {"update_rule": rule, "q_num_heads": 2, "kv_num_heads": 6, "scale": 1.0}
    model = one_node("LinearAttention", "com.microsoft", feeds, **attrs)
    expected = run(model, feeds)
    assert with_own_recurrence(model).graph.node[0].op_type == "GatedRecurrence"
    assert_close(run(model, feeds), expected)


@pytest.mark.parametrize("change", [{"scale": 0.0}, {"update_rule": "delta"}, {"q_num_heads": 8}])
def test_another_linear_attention_is_left_to_onnxruntime(change):
    attrs = {"update_rule": "gated_delta", "q_num_heads": 2, "kv_num_heads": 4, "scale": 1.0} | change
    model = one_node("LinearAttention", "com.microsoft", gated(), **attrs)
    assert with_own_recurrence(model).graph.node[0].op_type == "LinearAttention"


@pytest.mark.parametrize(("tokens", "rows", "columns"), SIZES)
def test_it_computes_a_selective_scan(tokens, rows, columns):
    feeds = selective(tokens, rows, columns)
    state, *sequences, rates = (x.astype(np.float64) for x in feeds.values())
    outs = []
    for query, key, value, step in zip(*(x.swapaxes(0, 1) for x in sequences), strict=True):
        state = state * np.exp(rates * step) + key * value
        outs.append(query @ state)
    assert_close(run(one_node("SelectiveScan", INTERNAL_DOMAIN, feeds), feeds), [np.stack(outs, 1), state])


@pytest.mark.parametrize(("op_type", "feeds"), [("GatedRecurrence", gated()), ("SelectiveScan", selective())])
def test_every_misshapen_input_is_refused(op_type, feeds):
    for name, x in feeds.items():
        for other in (
            x.astype(np.float16),
            x[..., :0],
            x[None],
            *(x.repeat(3, axis) for axis in range(x.ndim)),
        ):
            changed = feeds | {name: other}
            with pytest.raises(Exception, match=r"Message: \w+ must be|Type Error"):
                run(one_node(op_type, INTERNAL_DOMAIN, changed), changed)

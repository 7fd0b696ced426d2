"""Calls of the library's CachedAttention, and what they must give, in float64."""

import itertools

import numpy as np
import onnxruntime
from onnx import helper

import moespec
from moespec.runtime.rewriting import INTERNAL_DOMAIN

INPUTS = ("query", "key", "value", "past_key", "past_value", "mask", "sinks", "rows", "cos", "sin")
OUTPUTS = ("out", "present_key", "present_value")
ATTRIBUTES = ("num_heads", "scale", "window", "ring", "interleaved")
HIDDEN = np.finfo(np.float32).min


def model(inputs, attrs):
    def declared(name, like):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(inputs[like].dtype), None)

    names = [name if name in inputs else "" for name in INPUTS]
    node = helper.make_node("CachedAttention", names, OUTPUTS, domain=INTERNAL_DOMAIN, **attrs)
    outputs = list(map(declared, OUTPUTS, ("query", "past_key", "past_value")))
    graph = helper.make_graph([node], "attention", list(map(declared, inputs, inputs)), outputs)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid(INTERNAL_DOMAIN, 1)])


def session(inputs, attrs, threads=1):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return moespec.session(model(inputs, attrs), options, threads=threads)


def run(inputs, attrs, threads=1):
    return session(inputs, attrs, threads).run(None, inputs)


def decoded(cache):
    if cache.dtype == np.float32:
        return cache.astype(np.float64)
    words = np.ascontiguousarray(cache).view(np.int16)
    return words[..., :-1] * (words[..., -1:].astype(np.int32) << 16).view(np.float32).astype(np.float64)


def call(
    batch=1, new=1, past=0, cache_heads=2, group=2, width=16, *, coded=False, spare=0, ring=0, window=0,
    mask="none", sinks=False, pairs=0, interleaved=0, joined=False, flat=False, size=1.0,
):  # fmt: skip
    """`ring` is a ring's capacity. What the call must not read of the cache is NaN."""
    random, heads, total = np.random.default_rng([new, past, width]), cache_heads * group, past + new

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    tokens = (batch * new,) if flat else (batch, new)
    parts = [normal(*tokens, count * width) for count in (heads, cache_heads, cache_heads)]
    parts = [part * np.float32(factor) for part, factor in zip(parts, (1 / size, size, size), strict=True)]
    inputs = {"query": np.concatenate(parts, -1)} if joined else dict(zip(INPUTS, parts, strict=False))
    capacity = ring or past + spare
    seen = np.arange(max(past + 1 - window, 0) if window else 0, past)
    for name in ("past_key", "past_value"):
        vectors = normal(batch, cache_heads, len(seen), width) * np.float32(size)
        if coded:
            scales = (np.abs(vectors).max(-1, keepdims=True) / 32000).view(np.int32) >> 16
            codes = np.rint(vectors / (scales << 16).view(np.float32))
            vectors = np.concatenate([codes, scales], -1).astype(np.int16).view(np.uint8)
        inputs[name] = np.full(
            (*vectors.shape[:2], capacity, vectors.shape[3]), 255 if coded else np.nan, vectors.dtype
        )
        inputs[name][:, :, seen % max(capacity, 1)] = vectors

    columns = np.arange(total)
    inputs["mask"] = {
        "none": lambda: np.zeros((1, 1, new, total)),
        "padding": lambda: np.where(
            columns < random.integers(total + 1, size=(batch, 1, 1, 1)), HIDDEN, np.zeros((new, 1))
        ),
        "sparse": lambda: np.where(random.random((batch, 1, new, total)) < 0.02, 0, -np.inf),
        "by head": lambda: np.where(columns // 64 % 2, HIDDEN, normal(batch, heads, new, total)),
    }[mask]().astype(np.float32)
    if sinks:
        inputs["sinks"] = 3 * normal(heads)
    if pairs:
        angles = 3 * normal(7, pairs)
        inputs |= {
            "rows": random.integers(7, size=(batch, new)),
            "cos": np.cos(angles),
            "sin": np.sin(angles),
        }
    values = (heads, 2 * width**-0.5, window, int(ring > 0), interleaved)
    return inputs, dict(zip(ATTRIBUTES, values, strict=True))


def corner_calls():
    """Each height of a strip and each end of a block, a segment and a tile, with every feature in turn."""
    shapes = [
        {"new": 1, "past": 0},
        {"new": 1, "past": 66, "group": 1, "width": 8},
        {"new": 1, "past": 1100, "group": 3, "width": 40, "batch": 2},
        {"new": 1, "past": 513, "group": 100, "cache_heads": 1, "width": 8},
        {"new": 2, "past": 127, "group": 1},
        {"new": 3, "past": 510, "width": 64},
        {"new": 13, "past": 0, "group": 1, "width": 24, "batch": 3},
        {"new": 7, "past": 61, "group": 7, "width": 72},
        {"new": 131, "past": 200, "batch": 2, "cache_heads": 1},
    ]
    features = [
        {},
        {"mask": "padding", "pairs": 4, "joined": True, "spare": 140},
        {"mask": "sparse", "sinks": True, "flat": True, "size": 1e20},
        {"mask": "by head", "pairs": 3, "interleaved": 1, "size": 1e-20},
        {"window": 1, "spare": 2},
        {"window": 62, "ring": 192, "sinks": True, "mask": "padding", "joined": True, "flat": True},
    ]
    for shape, feature, coded in itertools.product(shapes, features, (False, True)):
        yield shape | feature | {"coded": coded}


def output_types(inputs, attrs):
    past, (*_, new, total) = inputs["past_key"], inputs["mask"].shape
    batch, cache_heads, capacity, stored = past.shape
    cache = (past.dtype, (batch, cache_heads, capacity if attrs["ring"] else max(capacity, total), stored))
    return (
        (np.dtype(np.float32), (batch * new, attrs["num_heads"] * decoded(past[:0]).shape[3])),
        cache,
        cache,
    )


def assert_right(inputs, attrs, outputs):
    """The cache is checked first, so that the result can be held to what the cache holds."""
    assert [(each.dtype, each.shape) for each in outputs] == list(output_types(inputs, attrs))
    with np.errstate(invalid="ignore"):  # in what no token sees
        out, *caches = outputs[0], *map(decoded, outputs[1:])
    batch, cache_heads, capacity, width = caches[0].shape
    heads, (*_, new, total) = attrs["num_heads"], inputs["mask"].shape
    parts = [inputs[name].reshape(batch, new, -1, width) for name in INPUTS[:3] if name in inputs]
    query, key, value = np.split(np.concatenate(parts, 2).astype(np.float64), [heads, heads + cache_heads], 2)
    query, key, value = (
        x.swapaxes(1, 2) for x in (_turned(query, inputs, attrs), _turned(key, inputs, attrs), value)
    )

    window = attrs["window"] or total
    seen = np.arange(max(total - new + 1 - window, 0), total)
    slots = seen % capacity
    for given, cache, name, raw in zip((key, value), caches, INPUTS[3:5], outputs[1:], strict=True):
        # Half a step of 32,767, with a scale that is rounded up to 8 bits, and float32's rounding of a turn.
        share = 3e-7 + (0.5 / 32767 * (1 + 2**-7) if raw.dtype == np.uint8 else 0)
        assert (
            np.abs(cache[:, :, slots[-new:]] - given) <= share * np.abs(given).max(-1, keepdims=True)
        ).all()
        np.testing.assert_array_equal(raw[:, :, slots[:-new]], inputs[name][:, :, slots[:-new]])

    keys, values = (cache[:, :, slots].repeat(heads // cache_heads, 1) for cache in caches)
    age, mask = np.arange(total - new, total)[:, None] - seen, inputs["mask"][..., seen]
    scores = query @ keys.swapaxes(2, 3) * np.float32(attrs["scale"]) + mask
    scores = np.where((age < 0) | (age >= window) | (mask <= -1e30), -np.inf, scores)
    sinks = np.broadcast_to(inputs.get("sinks", np.array([-1e300]))[:, None, None], (batch, heads, new, 1))
    scores = np.concatenate([scores, sinks], -1)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = (weights[..., :-1] @ values / weights.sum(-1, keepdims=True)).swapaxes(1, 2)
    np.testing.assert_allclose(out, expected.reshape(out.shape), rtol=0, atol=2e-6 * np.abs(values).max())


def _turned(x, inputs, attrs):
    if "rows" not in inputs:
        return x
    turn, pairs = (
        (inputs["cos"] + 1j * inputs["sin"])[inputs["rows"]][:, :, None],
        np.arange(inputs["cos"].shape[1]),
    )
    first, second = (2 * pairs, 2 * pairs + 1) if attrs["interleaved"] else (pairs, pairs + len(pairs))
    product, x = (x[..., first] + 1j * x[..., second]) * turn, x.copy()
    x[..., first], x[..., second] = product.real, product.imag
    return x

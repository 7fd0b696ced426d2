"""Small random calls of any operator, and stock onnxruntime."""

import numpy as np
import onnxruntime

from moespec.runtime import run
from moespec.spec.constraints import sizes
from moespec.spec.counterexamples import example
from moespec.spec.registry import operator
from moespec.spec.weight_formats import FORMAT_ATTRS, weight_format


def random_call(op, dtype="float32", *, omit=(), seed=0, **changes):
    """The schema's example with random data. `changes` are `sizes` and `attrs`."""
    rng = np.random.default_rng(seed)
    ones, attrs = example(op, dtype, **changes)
    size = sizes(op, ones, attrs)
    experts = attrs.get("num_experts") or size.get("E", 4)
    inputs = {}
    for name, array in ones.items():
        if name == "counts":
            values = rng.multinomial(size["R"], np.full(array.shape, 1 / array.size))
        elif array.dtype.kind == "b":
            values = rng.random(array.shape) < 0.7
        elif array.dtype.itemsize == 1:
            values = rng.integers(0, 256, array.shape)
        elif array.dtype.kind == "i":
            values = rng.integers(-1, size["R"] if name == "index" else experts, array.shape)
        else:
            values = rng.normal(size=array.shape) * (
                0.003 if name in ("s1", "s2", "scale1", "scale2") else 0.5
            )
        if name == "input_scale":
            values = np.abs(values)
        if name not in omit:
            inputs[name] = values.astype(array.dtype)
    return inputs, attrs


def quantized_call(op, form, scheme="none", **sizes):
    """Float rows and small random codes of a weight format. A ragged product has two rows for each expert."""
    rng, layer = np.random.default_rng(0), op == "QuantizedExperts"
    attrs = FORMAT_ATTRS[form] | {"activation_scheme": scheme}
    stored = weight_format(operator(op).with_defaults(attrs))
    present = (["t1", "t2"] if layer else ["tensor_scale"]) * stored.tensor_scale
    present += (["a1", "a2"] if layer else ["input_scale"]) * (scheme in ("fp8_static", "nvfp4"))
    inputs, attrs = example(
        op,
        "float32",
        attrs={"block_size": 0} | attrs,
        sizes=({"H": 64, "N": 128} if layer else {"R": 6, "E": 3, "B": 64}) | sizes,
        types={"S": stored.scales[0]},
        present=present,
        absent=["b1", "b2", "bias", "input_scale"],
    )
    for name, array in inputs.items():
        if name in ("s1", "s2", "scales"):
            array[:] = 121 if array.dtype == np.uint8 else 2**-6
        elif name in ("x", "rows") or array.dtype == np.uint8:
            array[:] = (
                rng.integers(0, 64, array.shape) if array.dtype == np.uint8 else rng.normal(size=array.shape)
            )
    if not layer:
        inputs["counts"][:] = 2
    return inputs, attrs


def run_stock(model, feeds, options=None):
    source = model.SerializeToString() if hasattr(model, "graph") else str(model)
    return run(onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]), feeds)

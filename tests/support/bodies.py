"""Small random calls of any operator, and stock onnxruntime."""

import numpy as np
import onnxruntime

from moespec.runtime import run
from moespec.spec.constraints import sizes
from moespec.spec.counterexamples import example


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
        if name not in omit:
            inputs[name] = values.astype(array.dtype)
    return inputs, attrs


def run_stock(model, feeds, options=None):
    source = model.SerializeToString() if hasattr(model, "graph") else str(model)
    return run(onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]), feeds)

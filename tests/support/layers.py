"""Random calls of the operators that multiply, at sizes that reach every corner of the matrix engine."""

import numpy as np

from moespec.spec.tensors import dtype_of

# Name -> dtype of the weights, or bits, block and activation bits. One for each kernel of a path.
SCHEMES = {
    "float32": "float32",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "int8-by-floats": (8, 64, 0),
    "int4-by-floats": (4, 32, 0),
    "int8": (8, 128, 8),
    "int8-block32": (8, 32, 8),
    "int8-rows": (8, 0, 8),
    "int4": (4, 128, 8),
    "int4-block64": (4, 64, 8),
    "int4-rows": (4, 0, 8),
}


def experts_call(scheme, counts, hidden, inner, *, slots=2, dtype="float32", seed=0):
    """A call in which expert e gets counts[e] slots, shuffled among the tokens."""
    random = np.random.default_rng(seed)
    ids = np.repeat(np.arange(len(counts)), counts)
    ids = np.pad(ids, (0, -len(ids) % slots), constant_values=-1)
    ids = random.permutation(ids).reshape(-1, slots).astype(np.int32)
    x = random.standard_normal((len(ids), hidden)).astype(dtype_of(dtype))
    inputs = {"x": x, "ids": ids, "weights": random.uniform(0.2, 1, ids.shape).astype(np.float32)}
    form = SCHEMES[scheme]
    for number, (width, depth) in enumerate([(2 * inner, hidden), (hidden, inner)], 1):
        rows = (len(counts), width)
        if isinstance(form, str):
            drawn = random.standard_normal((*rows, depth), np.float32) / np.float32(depth**0.5)
            inputs[f"w{number}"] = drawn.astype(dtype_of(form))
            continue
        bits, block, _ = form
        inputs[f"w{number}"] = random.integers(0, 256, (*rows, depth * bits // 8), np.uint8)
        scales = random.uniform(1, 3, (*rows, depth // (block or depth))) / (2 ** (bits - 1) * depth**0.5)
        inputs[f"s{number}"] = scales.astype(np.float32)
    if isinstance(form, str):
        return "Experts", inputs, {}
    return "QuantizedExperts", inputs, dict(zip(("bits", "block_size", "activation_bits"), form, strict=True))


def wide_call(scheme):
    """Several chunks of K and several blocks of N, with a ragged end where the scheme allows one."""
    form = SCHEMES[scheme]
    block = 1 if isinstance(form, str) else form[1] or 2
    hidden, inner = (-(-size // block) * block for size in (1093, 531))
    return experts_call(scheme, [1, 3, 0, 7, 13, 41], hidden, inner)

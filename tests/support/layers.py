"""Random calls of the operators that multiply, at sizes that reach every corner of the matrix engine."""

import itertools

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
    "int4-block32": (4, 32, 8),
    "int4-block64": (4, 64, 8),
    "int4-block256": (4, 256, 8),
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


HEIGHTS = [*range(1, 15), 21, 22]


def extreme_call(scheme, code, sign):
    """Every code of x and of the first weights is at an end of its range, where a narrow sum would wrap."""
    op, inputs, attrs = experts_call(scheme, [1, 6, 13], 256, 256)
    inputs["x"][:] = sign
    inputs["w1"][:] = code
    # Each gate is then positive, and not lost in the activation.
    inputs["s1"] *= np.float32(sign * (1 if code else -1) / 16)
    return op, inputs, attrs


def across_calls():
    """[K,N] weights at every height, with a ragged end each way."""
    random = np.random.default_rng(0)
    counts, depth, width = np.array(HEIGHTS), 141, 75
    for dtype in ("float32", "float16", "bfloat16"):
        shapes = {"rows": (counts.sum(), depth), "weights": (len(counts), depth, width)}
        inputs = {
            name: random.standard_normal(shape).astype(dtype_of(dtype)) for name, shape in shapes.items()
        }
        yield f"across-{dtype}", ("RaggedMatMul", inputs | {"counts": counts}, {})
    ids = random.permutation(np.repeat(np.arange(len(counts), dtype=np.int32), counts))[:, np.newaxis]
    inputs = {
        "x": random.standard_normal((len(ids), depth), np.float32),
        "weight1": random.integers(-128, 128, (len(counts), depth, 2 * width), np.int8),
        "weight2": random.integers(-128, 128, (len(counts), width, depth), np.int8),
        "expert_idx": ids,
        "scale1": random.uniform(1e-3, 2e-3, (len(counts), 2 * width)).astype(np.float32),
        "scale2": random.uniform(1e-3, 2e-3, (len(counts), depth)).astype(np.float32),
        "probs": random.uniform(0.2, 1, ids.shape).astype(np.float32),
    }
    yield "across-int8", ("DispatchFFNCombine", inputs, {"max_output_size": len(ids)})


def router_calls():
    """Each width of the selection's kernel and the sort beyond it, on logits that often tie."""
    random = np.random.default_rng(0)
    for experts, k in [(5, 2), (17, 3), (33, 7), (47, 16), (47, 17), (4100, 2)]:
        logits = random.integers(-3, 4, (37, experts)).astype(np.float32)
        yield f"router-{experts}-{k}", ("TopKRouter", {"logits": logits}, {"k": k})
    logits = random.integers(-3, 4, (37, 80)).astype(np.float32)
    for k, top_groups in [(5, 3), (5, 17), (17, 9)]:
        attrs = {"k": k, "num_groups": 40, "top_groups": top_groups}
        yield f"router-groups-{k}-{top_groups}", ("TopKRouter", {"logits": logits}, attrs)


def corner_calls():
    """Named calls that reach each kernel of a path at each height and limit."""
    for scheme, form in SCHEMES.items():
        block = 1 if isinstance(form, str) else form[1] or 2
        width = -(-70 // block) * block
        yield f"heights-{scheme}", experts_call(scheme, HEIGHTS, width, width)
        if not isinstance(form, str) and form[2]:
            # Past the 2,048 values that are quantised at a time, and ending in half a block where one may.
            yield f"deep-{scheme}", experts_call(scheme, [2, 13], -(-2230 // block) * block, block)
            for code, sign in itertools.product((0, 255), (1, -1)):
                yield f"extreme-{scheme}-{code}-{sign}", extreme_call(scheme, code, sign)
    yield from across_calls()
    yield from router_calls()

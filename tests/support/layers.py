"""Random calls of the operators that multiply, at sizes that reach every corner of the matrix engine."""

import itertools
from typing import NamedTuple

import numpy as np

from moespec.spec import elements
from moespec.spec.activation_schemes import SCHEMES as ACTIVATION_SCHEMES
from moespec.spec.tensors import dtype_of
from moespec.spec.weight_formats import FORMAT_ATTRS, weight_format


class Quantized(NamedTuple):
    format: str
    activation_bits: int = 0
    block: int | None = None
    scales: str | None = None
    zeros: bool = False

    @property
    def attrs(self):
        block = {} if self.block is None else {"block_size": self.block}
        return FORMAT_ATTRS[self.format] | block | {"activation_bits": self.activation_bits}


# Name -> dtype of the weights, or their format. One for each kernel, and for each way to the scales.
SCHEMES = {
    "float32": "float32",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "int8-by-floats": Quantized("int8", 0, 64),
    "int4-by-floats": Quantized("int4", 0, 32),
    "int8": Quantized("int8", 8, 128),
    "int8-block32": Quantized("int8", 8, 32),
    "int8-rows": Quantized("int8", 8, 0),
    "int4": Quantized("int4", 8, 128),
    "int4-block32": Quantized("int4", 8, 32),
    "int4-block64": Quantized("int4", 8, 64),
    "int4-block256": Quantized("int4", 8, 256),
    "int4-rows": Quantized("int4", 8, 0),
    "int8-zeros-by-floats": Quantized("int8", 0, 0, "bfloat16", zeros=True),
    "int4-zeros-by-floats": Quantized("int4", 0, 32, zeros=True),
    "int8-zeros": Quantized("int8", 8, 256, zeros=True),
    "int8-zeros-block32": Quantized("int8", 8, 32, zeros=True),
    "int4-zeros-block32": Quantized("int4", 8, 32, "float16", zeros=True),
    "int4-zeros-rows": Quantized("int4", 8, 0, zeros=True),
    "int8-tiles": Quantized("int8_block", 8),
    "fp8-tiles": Quantized("fp8_block"),
    "fp8-tensor": Quantized("fp8_tensor", 8, scales="uint8"),
    "mxfp8": Quantized("mxfp8"),
    "mxfp4-by-floats": Quantized("mxfp4"),
    "nvfp4-by-floats": Quantized("nvfp4"),
    "mxfp4": Quantized("mxfp4", 8),
    "nvfp4": Quantized("nvfp4", 8),
}

# The inputs that a model holds as constants. Experts' `weights` are a call's own, but may be constant too.
WEIGHT_INPUTS = {name + part for name in ("w", "s", "z", "weight", "scale") for part in "12"}
WEIGHT_INPUTS |= {"weights", "scales", "zeros"}


def width_for(scheme, least):
    """The first width from `least` on that the scheme's blocks allow."""
    form = SCHEMES[scheme]
    codec = None if isinstance(form, str) else weight_format(form.attrs)
    unit = 1 if codec is None else (codec.block_rows == 1 and codec.block_columns) or 2
    return -(-least // unit) * unit


def random_codes(random, shape, element):
    """Any bytes but E4M3's two NaNs."""
    codes = random.integers(0, 256, shape, np.uint8)
    return codes - (codes & 0x7F == 0x7F).astype(np.uint8) if element == "float8_e4m3fn" else codes


def random_matrices(random, form, shape, gating="none"):
    """Codes, scales, zero points and tensor scales, or None for those that the format lacks."""
    codec = weight_format(form.attrs)
    of_codes, of_scales = codec.stored_shapes(shape, gating)
    size = 1 / (elements.top(codec.element) * shape[2] ** 0.5)
    scales = random.uniform(1, 3, of_scales) * (1 if codec.tensor_scale else size)
    middle = elements.middle(codec.element)
    tensor_scales = random.uniform(0.5, 2, (shape[0], 1 if gating == "none" else 2)) * size
    return (
        random_codes(random, of_codes, codec.element),
        elements.stored_scales(scales, form.scales or codec.scales[0]),
        random.integers(middle // 2, middle * 3 // 2, of_scales, np.uint8) if form.zeros else None,
        tensor_scales.astype(np.float32) if codec.tensor_scale else None,
    )


def present(tensors):
    return {name: array for name, array in tensors.items() if array is not None}


def experts_call(scheme, counts, hidden, inner, *, slots=2, dtype="float32", seed=0, **attrs):
    """A call in which expert e gets counts[e] slots, shuffled among the tokens."""
    random = np.random.default_rng(seed)
    ids = np.repeat(np.arange(len(counts)), counts)
    ids = np.pad(ids, (0, -len(ids) % slots), constant_values=-1)
    ids = random.permutation(ids).reshape(-1, slots).astype(np.int32)
    x = random.standard_normal((len(ids), hidden)).astype(dtype_of(dtype))
    inputs = {"x": x, "ids": ids, "weights": random.uniform(0.2, 1, ids.shape).astype(np.float32)}
    form, gating = SCHEMES[scheme], attrs.get("gating", "concat")
    shapes = (len(counts), inner * (1 if gating == "none" else 2), hidden), (len(counts), hidden, inner)
    if isinstance(form, str):
        for name, shape in zip(("w1", "w2"), shapes, strict=True):
            drawn = random.standard_normal(shape, np.float32) / np.float32(shape[2] ** 0.5)
            inputs[name] = drawn.astype(dtype_of(form))
        return "Experts", inputs, attrs
    inputs["w1"], inputs["s1"], inputs["z1"], inputs["t1"] = random_matrices(random, form, shapes[0], gating)
    inputs["w2"], inputs["s2"], inputs["z2"], t2 = random_matrices(random, form, shapes[1])
    inputs["t2"] = None if t2 is None else t2[:, 0]
    if (rounding := ACTIVATION_SCHEMES.get(attrs.get("activation_scheme"))) and rounding.calibrated:
        inputs["a1"], inputs["a2"] = random.uniform(0.01, 0.03, (2, len(counts))).astype(np.float32)
    return "QuantizedExperts", present(inputs), form.attrs | attrs


def ragged_call(scheme, counts, depth, width, *, as_codes=False, **attrs):
    """A call of QuantizedRaggedMatMul in which at least two rows belong to no expert."""
    random, form = np.random.default_rng(0), SCHEMES[scheme]
    leading = (len(counts), max(counts) + 2) if attrs.get("padded") else (sum(counts) + 2,)
    inputs = {
        "rows": random.standard_normal((*leading, depth), np.float32),
        "counts": np.array(counts, np.int64),
    }
    inputs["weights"], inputs["scales"], inputs["zeros"], tensor_scales = random_matrices(
        random, form, (len(counts), width, depth)
    )
    inputs["tensor_scale"] = None if tensor_scales is None else tensor_scales[:, 0]
    if rounding := ACTIVATION_SCHEMES.get(attrs.get("activation_scheme")):
        attrs["activation_bits"] = 0
        if rounding.calibrated:
            inputs["input_scale"] = random.uniform(0.01, 0.03, len(counts)).astype(np.float32)
    if as_codes:
        attrs["out_type"] = "float32"
        inputs["rows"] = random_codes(
            random, (*leading, depth * elements.bits_of(rounding.element) // 8), rounding.element
        )
        scales = random.uniform(0.25, 4, (*leading, -(-depth // (rounding.block or depth))))
        inputs["row_scales"] = elements.stored_scales(scales, rounding.scale) if rounding.scale else None
    return "QuantizedRaggedMatMul", present(inputs), form.attrs | attrs


def wide_call(scheme):
    """Several chunks of K and several blocks of N, with a ragged end where the scheme allows one."""
    return experts_call(scheme, [1, 3, 0, 7, 13, 41], width_for(scheme, 1093), width_for(scheme, 531))


HEIGHTS = [*range(1, 15), 21, 22]


def extreme_call(scheme, code, sign):
    """Every code of the rows and of the weights is at an end of its range, where a narrow sum would wrap."""
    op, inputs, attrs = ragged_call(scheme, [1, 6, 13], 256, 16)
    inputs["rows"][:] = sign
    inputs["weights"][:] = code
    if "zeros" in inputs:
        inputs["zeros"][:] = 0 if code else 255
    return op, inputs, attrs


def every_byte_calls():
    """Each finite code, scale and zero point in a column or a row of its own, through both kernels."""
    everything = np.arange(256, dtype=np.uint8)
    for scheme in (
        "fp8-tensor",
        "mxfp8",
        "mxfp4-by-floats",
        "mxfp4",
        "nvfp4",
        "int4-zeros-by-floats",
        "int8-zeros-block32",
        "int4-zeros-block32",
    ):
        op, inputs, attrs = ragged_call(scheme, [1, 13], 32, 256)
        element = weight_format(attrs).element
        if "zeros" in inputs:
            inputs["zeros"][:] = everything[:, np.newaxis]
        else:
            finite = np.isfinite(elements.decode(everything[:, np.newaxis], element)[:, :1])
            inputs["weights"][:] = everything[:, np.newaxis] * finite
        yield f"codes-{scheme}", (op, inputs, attrs)
    for scheme in ("mxfp8", "mxfp4-by-floats", "mxfp4", "nvfp4-by-floats", "nvfp4"):
        op, inputs, attrs = ragged_call(scheme, [1, 13], 32, 127 if "nvfp4" in scheme else 255)
        inputs["scales"].view(np.uint8)[:] = everything[: inputs["scales"].shape[1], np.newaxis]
        # Levels of at most 1, and small rows, keep even the largest scale's results finite.
        inputs["weights"] &= 0xB7 if scheme == "mxfp8" else 0x99
        inputs["rows"] /= 64
        yield f"scales-{scheme}", (op, inputs, attrs)


def activation_scheme_calls():
    """Each scheme on float rows and on codes, with a smaller last block where it may have one."""
    for name, rounding in ACTIVATION_SCHEMES.items():
        depth = 160 if rounding.block in (16, 32) else 142
        if name != "int8_token":
            yield f"rounded-{name}", ragged_call("fp8-tiles", [2, 0, 7], depth, 40, activation_scheme=name)
        given = {"activation_scheme": name, "as_codes": True, "padded": 1}
        yield f"given-{name}", ragged_call("fp8-tiles", [2, 0, 7], depth, 40, **given)
    for scheme in ("int8-rows", "int8-tiles", "int8-zeros", "int4", "mxfp4", "nvfp4"):
        op, inputs, attrs = ragged_call(
            scheme, [2, 13], 256, 24, activation_scheme="int8_token", as_codes=True
        )
        # -128, which our own quantisation never gives, times the lowest level.
        inputs["rows"][[0, 5]], inputs["weights"][:, 0] = 0, 0xFF if "fp4" in scheme else 0
        yield f"given-int8-{scheme}", (op, inputs, attrs)


def addition_calls():
    """Interleaved blocks and tensor scales, the soft caps, the norm and a map."""
    for scheme in ("fp8-tiles", "nvfp4"):
        yield f"interleaved-{scheme}", experts_call(scheme, [1, 9], 48, 144, gating="interleaved")
    op, inputs, attrs = experts_call("float32", [1, 30, 5], 300, 21, gate_softcap=2.0, up_softcap=0.5)
    inputs["gamma"] = np.random.default_rng(0).standard_normal((3, 300), np.float32)
    inputs["expert_map"] = np.array([2, 0, -1, 1], np.int32)
    yield "capped-normalised-mapped", (op, inputs, attrs | {"norm_epsilon": 1e-3, "num_experts": 4})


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
    logits = np.linspace(-80, 80, 37 * 21, dtype=np.float32).reshape(37, 21)
    yield "router-sqrt-softplus", ("TopKRouter", {"logits": logits}, {"k": 21, "score": "sqrt_softplus"})


def corner_calls():
    """Named calls that reach each kernel of a path at each height and limit."""
    for scheme, form in SCHEMES.items():
        width = width_for(scheme, 70)
        if isinstance(form, str):
            yield f"heights-{scheme}", experts_call(scheme, HEIGHTS, width, width)
            continue
        # One product is judged far more tightly than two.
        yield f"heights-{scheme}", ragged_call(scheme, HEIGHTS, width, 70)
        # Past the 2,048 values that are quantised at a time, and ending in half a block where one may.
        yield f"deep-{scheme}", ragged_call(scheme, [2, 13], width_for(scheme, 2230), 20)
        if form.activation_bits and "fp8" not in scheme:
            for code, sign in itertools.product((0x77, 255) if "fp4" in scheme else (0, 255), (1, -1)):
                yield f"extreme-{scheme}-{code}-{sign}", extreme_call(scheme, code, sign)
    yield from every_byte_calls()
    yield from activation_scheme_calls()
    yield from addition_calls()
    yield from across_calls()
    yield from router_calls()

"""Random calls of the two quantised operators, in any format and scheme and at any size."""

import numpy as np

from moespec.spec import elements
from moespec.spec.activation_schemes import SCHEMES
from moespec.spec.weight_formats import weight_format
from support.devices import layer

_FP8, _FP4 = {"bits": 8, "weight_type": "e4m3"}, {"bits": 4, "weight_type": "e2m1"}
# The attributes, the scales' type, and whether there are zero points.
FORMATS = {
    "int8": ({"bits": 8}, "float16", True),
    "int4": ({"bits": 4, "block_size": 32}, "bfloat16", True),
    "int8_tensor": ({"bits": 8, "block_rows": 0}, "float32", False),
    "int8_block": ({"bits": 8, "block_rows": 128, "block_size": 128}, "float32", False),
    "fp8_row": (_FP8, "bfloat16", False),
    "fp8_tensor": (_FP8 | {"block_rows": 0}, "uint8", False),
    "fp8_block": (_FP8 | {"block_rows": 128, "block_size": 128}, "float32", False),
    "mxfp8": (_FP8 | {"block_size": 32}, "uint8", False),
    "mxfp4": (_FP4 | {"block_size": 32}, "uint8", False),
    "nvfp4": (_FP4 | {"block_size": 16}, "float8_e4m3fn", False),
}
# Tokens, H, I and E of a layer that ends inside each of the FP8 product's tiles, and inside a block.
FP8_TILE_EDGES = {
    "one token": (1, 144, 144, 2),
    "64 rows": (40, 144, 144, 2),
    "128 rows": (130, 144, 144, 1),
    "unaligned": (9, 131, 133, 2),
}


def _stored(random, name, shape, gating="none"):
    """Codes, scales, zero points and tensor scales, or None, of matrices that keep a row's size."""
    attrs, scale_type, has_zeros = FORMATS[name]
    form = weight_format(attrs)
    top, blocks = elements.top(form.element), form.stored_shapes(shape, gating)[1]
    codes = form.encode(elements.nearest(random.normal(size=shape) * top / 3, form.element))
    scales, size = 2 ** random.uniform(-1, 1, blocks), 3 / top / shape[-1] ** 0.5
    zeros = (
        (elements.middle(form.element) + random.integers(-2, 3, blocks)).astype(np.uint8)
        if has_zeros
        else None
    )
    if not form.tensor_scale:
        return codes, elements.stored_scales(scales * size, scale_type), zeros, None
    tensor_scales = size * 2 ** random.uniform(-1, 1, (shape[0], 1 if gating == "none" else 2))
    return codes, elements.stored_scales(scales, scale_type), zeros, tensor_scales.astype(np.float32)


def _calibrated(random, scheme, experts):
    if scheme in SCHEMES and SCHEMES[scheme].calibrated:
        return (random.uniform(2, 8, experts) / (448 if scheme == "fp8_static" else 2688)).astype(np.float32)
    return None


def _present(inputs):
    return {name: array for name, array in inputs.items() if array is not None}


def quantized_layer(name, scheme, dtype, tokens, hidden, inner, experts, **attrs):
    """The inputs and attributes of QuantizedExperts."""
    random, inputs = np.random.default_rng(1), layer(dtype, tokens, hidden, inner, experts)
    for number, gating in ((1, attrs.get("gating", "concat")), (2, "none")):
        stored = _stored(random, name, inputs[f"w{number}"].shape, gating)
        stored = (*stored, _calibrated(random, scheme, experts))
        inputs |= _present({f"{letter}{number}": each for letter, each in zip("wszta", stored, strict=True)})
    if "t2" in inputs:
        inputs["t2"] = inputs["t2"].ravel()
    return inputs, FORMATS[name][0] | {"activation_scheme": scheme} | attrs


def quantized_product(name, scheme, dtype, counts, depth, width, *, codes=False):
    """The inputs and attributes of QuantizedRaggedMatMul. The last row has no expert."""
    random, experts = np.random.default_rng(1), len(counts)
    stored = _stored(random, name, (experts, width, depth))
    inputs = _present(dict(zip(("weights", "scales", "zeros", "tensor_scale"), stored, strict=True)))
    inputs |= _present({"counts": np.array(counts), "input_scale": _calibrated(random, scheme, experts)})
    if "tensor_scale" in inputs:
        inputs["tensor_scale"] = inputs["tensor_scale"].ravel()
    rows, attrs = (
        random.normal(size=(sum(counts) + 1, depth)),
        FORMATS[name][0] | {"activation_scheme": scheme},
    )
    if not codes:
        return {"rows": rows.astype(dtype)} | inputs, attrs
    coding = SCHEMES[scheme]
    levels, scales = coding.quantize(rows, float(inputs.get("input_scale", [1])[0]))
    inputs |= _present({"row_scales": coding.scale and elements.stored_scales(scales, coding.scale)})
    return {"rows": elements.encode(levels, coding.element)} | inputs, attrs | {"out_type": dtype}


def quantized_signature(signature, name, scheme):
    """From {name: (dtype, shape)} of a gated Experts, the same for QuantizedExperts, and its attributes."""
    attrs, scale_type, has_zeros = FORMATS[name]
    form, signature = weight_format(attrs), dict(signature)
    for number, gating in ((1, "concat"), (2, "none")):
        shape = signature[f"w{number}"][1]
        codes, blocks = form.stored_shapes(shape, gating)
        signature |= {f"w{number}": ("uint8", codes), f"s{number}": (scale_type, blocks)}
        if has_zeros:
            signature[f"z{number}"] = ("uint8", blocks)
        if form.tensor_scale:
            signature[f"t{number}"] = ("float32", (shape[0], 2) if number == 1 else shape[:1])
        if scheme in SCHEMES and SCHEMES[scheme].calibrated:
            signature[f"a{number}"] = ("float32", shape[:1])
    return signature, attrs | {"activation_scheme": scheme}

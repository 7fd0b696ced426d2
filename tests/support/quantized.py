"""Random calls of the two quantised operators, in any format and scheme and at any size."""

import numpy as np

from moespec.spec import elements
from moespec.spec.activation_schemes import SCHEMES
from moespec.spec.weight_formats import weight_format
from support.devices import layer
from support.layers import Quantized, present, random_matrices

# Each format with one of its types of scales, and integers with zero points.
FORMATS = {
    "int8": Quantized("int8", block=0, scales="float16", zeros=True),
    "int4": Quantized("int4", block=32, scales="bfloat16", zeros=True),
    "fp8_row": Quantized("fp8_row", scales="bfloat16"),
    "fp8_tensor": Quantized("fp8_tensor", scales="uint8"),
} | {name: Quantized(name) for name in ("fp8_block", "mxfp8", "mxfp4", "nvfp4")}
# Tokens, H, I and E of a layer that ends inside each of the FP8 product's tiles, and inside a block.
FP8_TILE_EDGES = {
    "one token": (1, 144, 144, 2),
    "64 rows": (40, 144, 144, 2),
    "128 rows": (130, 144, 144, 1),
    "unaligned": (9, 131, 133, 2),
}


def _calibrated(random, scheme, experts):
    if scheme in SCHEMES and SCHEMES[scheme].calibrated:
        return (random.uniform(2, 8, experts) / (448 if scheme == "fp8_static" else 2688)).astype(np.float32)
    return None


def quantized_layer(name, scheme, dtype, tokens, hidden, inner, experts, **attrs):
    """The inputs and attributes of QuantizedExperts."""
    random, inputs = np.random.default_rng(1), layer(dtype, tokens, hidden, inner, experts)
    for number, gating in ((1, attrs.get("gating", "concat")), (2, "none")):
        stored = random_matrices(random, FORMATS[name], inputs[f"w{number}"].shape, gating)
        stored = (*stored, _calibrated(random, scheme, experts))
        inputs |= present({f"{letter}{number}": each for letter, each in zip("wszta", stored, strict=True)})
    if "t2" in inputs:
        inputs["t2"] = inputs["t2"].ravel()
    return inputs, FORMATS[name].attrs | {"activation_scheme": scheme} | attrs


def quantized_product(name, scheme, dtype, counts, depth, width, *, codes=False):
    """The inputs and attributes of QuantizedRaggedMatMul. The last row has no expert."""
    random, experts = np.random.default_rng(1), len(counts)
    stored = random_matrices(random, FORMATS[name], (experts, width, depth))
    inputs = present(dict(zip(("weights", "scales", "zeros", "tensor_scale"), stored, strict=True)))
    inputs |= present({"counts": np.array(counts), "input_scale": _calibrated(random, scheme, experts)})
    if "tensor_scale" in inputs:
        inputs["tensor_scale"] = inputs["tensor_scale"].ravel()
    rows, attrs = (
        random.normal(size=(sum(counts) + 1, depth)),
        FORMATS[name].attrs | {"activation_scheme": scheme},
    )
    if not codes:
        return {"rows": rows.astype(dtype)} | inputs, attrs
    coding = SCHEMES[scheme]
    levels, scales = coding.quantize(rows, float(inputs.get("input_scale", [1])[0]))
    inputs |= present({"row_scales": coding.scale and elements.stored_scales(scales, coding.scale)})
    return {"rows": elements.encode(levels, coding.element)} | inputs, attrs | {"out_type": dtype}


def quantized_signature(signature, name, scheme):
    """From {name: (dtype, shape)} of a gated Experts, the same for QuantizedExperts, and its attributes."""
    attrs, signature = FORMATS[name].attrs, dict(signature)
    form = weight_format(attrs)
    for number, gating in ((1, "concat"), (2, "none")):
        shape = signature[f"w{number}"][1]
        codes, blocks = form.stored_shapes(shape, gating)
        signature |= {
            f"w{number}": ("uint8", codes),
            f"s{number}": (FORMATS[name].scales or form.scales[0], blocks),
        }
        if FORMATS[name].zeros:
            signature[f"z{number}"] = ("uint8", blocks)
        if form.tensor_scale:
            signature[f"t{number}"] = ("float32", (shape[0], 2) if number == 1 else shape[:1])
        if scheme in SCHEMES and SCHEMES[scheme].calibrated:
            signature[f"a{number}"] = ("float32", shape[:1])
    return signature, attrs | {"activation_scheme": scheme}

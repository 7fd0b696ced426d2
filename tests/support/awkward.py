"""Calls that need opset 2, on the kinds of data in `calls`. Their weights are quantised from floats."""

import numpy as np

from moespec.spec import elements
from moespec.spec.activation_schemes import RULES, SCHEMES
from moespec.spec.registry import operator
from moespec.spec.weight_formats import FORMAT_ATTRS, weight_format
from support.calls import DATA, WEIGHTS, make_call

# Each scheme of float rows, with the format that it usually meets.
USUAL_FORMATS = {
    "fp8_static": "fp8_tensor",
    "fp8_token": "fp8_row",
    "fp8_block": "fp8_block",
    "fp8_block_pow2": "fp8_block",
    "mxfp8": "mxfp8",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
}


def _stored(weights, form, gating="none"):
    """The codes, the scales and, in NVFP4, the tensor scales [experts, 1 or 2]."""
    weights, top = weights.astype(np.float64), elements.top(form.element)
    peaks = np.zeros(form.stored_shapes(weights.shape, gating)[1])
    of_rows = np.abs(elements.in_blocks(weights, form.block_columns)).max(axis=3)
    np.maximum.at(peaks, (slice(None), form.scale_rows(weights.shape[1], gating)), of_rows)
    whole = np.float32(max(peaks.max(), 1e-9) / 2688 if form.tensor_scale else 1)
    scales = RULES["up" if form.scales[0] == "uint8" else "peak"](peaks / whole, top)
    scales = elements.stored_scales(scales, form.scales[0])
    steps = form.spread(elements.scale_values(scales), weights.shape, gating)
    codes = form.encode(elements.nearest(weights / np.where(steps == 0, 1, steps * whole), form.element))
    tensor_scales = np.full((len(weights), 1 if gating == "none" else 2), whole)
    return codes, scales, tensor_scales if form.tensor_scale else None


def _calibrated(scheme, peak):
    if scheme not in ("fp8_static", "nvfp4"):
        return None
    return np.float32([peak / (448 if scheme == "fp8_static" else 2688)])


def _finished(op, inputs, attrs):
    inputs = {name: array for name, array in inputs.items() if array is not None}
    return [inputs], operator(op).with_defaults(attrs)


def scheme_layer(scheme, dtype, *, form=None, peak=9.0, **keywords):
    """A call of QuantizedExperts. ``peak`` is the calibrated one, and the keywords are `make_call`'s."""
    (inputs,), attrs = make_call("Experts", dtype, **keywords)
    attrs = attrs | FORMAT_ATTRS[form or USUAL_FORMATS[scheme]] | {"activation_scheme": scheme}
    for number, gating in ((1, attrs["gating"]), (2, "none")):
        stored = (*_stored(inputs[f"w{number}"], weight_format(attrs), gating), _calibrated(scheme, peak))
        inputs |= {f"{letter}{number}": each for letter, each in zip("wsta", stored, strict=True)}
    if inputs["t2"] is not None:
        inputs["t2"] = inputs["t2"].ravel()
    if attrs["norm_epsilon"]:
        shape = inputs["w2"].shape[:2]
        inputs["gamma"] = np.random.default_rng(0).uniform(0.5, 2, shape).astype(np.float32)
    return _finished("QuantizedExperts", inputs, attrs)


def scheme_product(scheme, dtype, *, form=None, peak=9.0, codes=False, activation_bits=0, **keywords):
    """The same for QuantizedRaggedMatMul, whose rows may arrive as ``codes``."""
    (inputs,), _ = make_call("RaggedMatMul", dtype, **keywords)
    attrs = FORMAT_ATTRS[form or USUAL_FORMATS[scheme]] | {"activation_scheme": scheme}
    weights, scales, whole = _stored(inputs["weights"].swapaxes(1, 2), weight_format(attrs))
    inputs |= {"weights": weights, "scales": scales, "tensor_scale": None if whole is None else whole.ravel()}
    inputs["input_scale"] = calibrated = _calibrated(scheme, peak)
    if codes:
        coding, attrs = SCHEMES[scheme], attrs | {"out_type": dtype}
        levels, scales = coding.quantize(
            inputs["rows"].astype(float), 1 if calibrated is None else calibrated[0]
        )
        inputs["rows"] = elements.encode(levels, coding.element)
        inputs["row_scales"] = coding.scale and elements.stored_scales(scales, coding.scale)
    return _finished("QuantizedRaggedMatMul", inputs, attrs | {"activation_bits": activation_bits})


def awkward_call(seed):
    """An operator, a call of it on some awkward data, and the keywords that made it."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return list(options)[rng.integers(len(options))]

    scheme = pick((*USUAL_FORMATS, "none"))
    keywords = {"dtype": pick(("float32", "float16", "bfloat16", "bfloat16")), "scheme": scheme, "seed": seed}
    keywords |= {"form": pick((USUAL_FORMATS.get(scheme, "nvfp4"), pick(FORMAT_ATTRS))), "x": pick(DATA)}
    keywords |= {"T": pick((1, 2, 7, 64)), "H": pick((32, 64, 160, 256)), "I": pick((32, 64, 160))}
    keywords |= {"E": pick((1, 2, 4)), "w": pick((keywords["x"], "normal", pick(DATA)))}
    keywords |= {"bias": pick((False, True)), "peak": pick((0.9, 9.0, 21.0, 2688.0))}
    if rng.integers(3) == 0:
        keywords["codes"] = scheme != "none" and pick((False, True))
        return "QuantizedRaggedMatMul", scheme_product(**keywords), keywords
    keywords |= {"k": pick((1, 2, 3)), "weights": pick(WEIGHTS), "weight_on_input": pick((0, 0, 1))}
    keywords |= pick(
        (
            {},
            {},
            {"limit": 0.7},
            {"gate_softcap": 4.0, "up_softcap": 0.5},
            {"gating": "none", "activation": "relu2"},
        )
    )
    keywords["norm_epsilon"] = pick((0.0, 0.0, 0.0, 1e-6))
    return "QuantizedExperts", scheme_layer(**keywords), keywords

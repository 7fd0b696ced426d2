"""spec/quantization.md: its types against literal values, and its tables against the constraints."""

import math
import re
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

import moespec
from moespec.spec import elements
from moespec.spec.activation_schemes import SCHEMES
from moespec.spec.constraints import violations
from moespec.spec.counterexamples import example
from moespec.spec.registry import operator
from moespec.spec.weight_formats import FORMAT_ATTRS, QuantizedMatrices, weight_format
from support.pages import ROOT

E4M3, E2M1 = "float8_e4m3fn", "float4_e2m1fn"
EVERY_BYTE = np.arange(256, dtype=np.uint8)
QUANTIZED = ("QuantizedExperts", "QuantizedRaggedMatMul")


def from_fields(code, exponent_bits, mantissa_bits, bias):
    """The formula of the OCP Microscaling specification, in exact fractions."""
    sign, rest = divmod(code, 1 << exponent_bits + mantissa_bits)
    exponent, mantissa = divmod(rest, 1 << mantissa_bits)
    significand = (exponent > 0) + Fraction(mantissa, 1 << mantissa_bits)
    return float((-1) ** sign * significand * Fraction(2) ** (max(exponent, 1) - bias))


LEVELS = {
    E4M3: [math.nan if code & 0x7F == 0x7F else from_fields(code, 4, 3, 7) for code in range(256)],
    E2M1: [from_fields(code, 2, 1, 1) for code in range(16)],
    "uint8": [code - 128 for code in range(256)],
    "uint4": [code - 8 for code in range(16)],
}


@pytest.mark.parametrize(
    ("element", "stored", "levels"),
    [
        # The largest and smallest normal and subnormal numbers, and zero, as the OCP's tables give them.
        (
            E4M3,
            [0b0_1111_110, 0b0_0001_000, 0b0_0000_111, 0b0_0000_001, 0],
            [448, 2**-6, 0.875 * 2**-6, 2**-9, 0],
        ),
        (E4M3, [0b1_1111_110, 0b1_0000_001, 0b0_1111_000], [-448, -(2**-9), 256]),
        (E2M1, [0b0010_0111, 0b0000_0001, 0b1001_1111], [6, 1, 0.5, 0, -6, -0.5]),
        ("uint8", [0x00, 0x7F, 0x80, 0xFF], [-128, -1, 0, 127]),
        ("uint4", [0xF0, 0x98], [-8, 7, 0, 1]),
    ],
)
def test_known_bytes(element, stored, levels):
    assert elements.decode(np.uint8(stored), element).tolist() == levels
    assert elements.encode(np.array(levels), element).tolist() == stored


def test_known_scales():
    assert elements.scale_values(np.uint8([0, 1, 127, 254])).tolist() == [2.0**-127, 2.0**-126, 1, 2.0**127]
    assert np.isnan(elements.scale_values(np.uint8([255]))).all()
    values = elements.scale_values(EVERY_BYTE[:-1])
    assert values.tolist() == [2.0 ** (byte - 127) for byte in range(255)]
    assert elements.stored_scales(values, "uint8").tolist() == list(range(255))
    np.testing.assert_array_equal(elements.scale_values(EVERY_BYTE.view(E4M3)), LEVELS[E4M3])


@pytest.mark.parametrize("element", LEVELS)
def test_every_byte(element):
    levels = LEVELS[element]
    expected = (
        levels
        if len(levels) == 256
        else [levels[half] for byte in range(256) for half in (byte & 15, byte >> 4)]
    )
    np.testing.assert_array_equal(elements.decode(EVERY_BYTE, element), expected)


@pytest.mark.parametrize("element", [E4M3, E2M1])
def test_rounding_at_every_level_and_either_side_of_every_tie(element):
    levels = np.array([each for each in LEVELS[element][: len(LEVELS[element]) // 2] if not math.isnan(each)])
    ties = (levels[:-1] + levels[1:]) / 2
    even = np.where(np.arange(len(ties)) % 2, levels[1:], levels[:-1])
    values = np.concatenate(
        [levels, np.nextafter(ties, 0), ties, np.nextafter(ties, 500), [465, 1e30, np.inf]]
    )
    expected = np.concatenate([levels, levels[:-1], even, levels[1:], [levels[-1]] * 3])
    for sign in (1, -1):
        np.testing.assert_array_equal(elements.nearest(sign * values, element), sign * expected)


@pytest.mark.parametrize(
    ("scheme", "peak", "up", "floor", "nearest"),
    [
        ("mxfp4", 4, 1, 1, 1),
        ("mxfp4", 6, 1, 1, 1),
        ("mxfp4", 6.5, 2, 1, 1),
        ("mxfp4", 7, 2, 1, 2),
        ("mxfp4", 8, 2, 2, 2),
        ("mxfp8", 447, 1, 1, 1),
        ("mxfp8", 448, 1, 1, 2),
        ("mxfp8", 449, 2, 1, 2),
        ("mxfp8", 1, 2**-8, 2**-8, 2**-8),
        ("mxfp8", 2.0**-140, 2**-127, 2**-127, 2**-127),
    ],
)
def test_the_three_rules_for_a_power_of_two(scheme, peak, up, floor, nearest):
    row = np.pad([-float(peak)], (5, 26))
    scales = {rule: SCHEMES[scheme].quantize(row, rule=rule)[1].item() for rule in SCHEMES[scheme].rules}
    assert scales == {"up": up, "floor": floor, "nearest": nearest}


@pytest.mark.parametrize(
    ("scheme", "calibrated", "row", "coarsened"),
    [
        ("fp8_static", 2, [35, -2000], [36, -896]),
        ("fp8_token", 1, [896, 35, 2.0**-10], [896, 36, 0]),
        # The last block has two values, and a scale of its own.
        ("fp8_block", 1, [448, 17.5, *[0] * 126, 7, 0.1], [448, 18, *[0] * 126, 7, 6.5 / 64]),
        ("fp8_block_pow2", 1, [450, 35], [448, 36]),
        # The peak over 6 is 17.5, so the scale is 18 x 0.5, and 52.5 is 5.83 of that.
        ("nvfp4", 0.5, [52.5, 20, *[0] * 14], [54, 18, *[0] * 14]),
        ("nvfp4", 1, [6000, 500, *[0] * 14], [2688, 448, *[0] * 14]),
        ("nvfp4", 1, [2.0**-8, *[0] * 15], [0] * 16),
    ],
)
def test_known_rows(scheme, calibrated, row, coarsened):
    assert SCHEMES[scheme].coarsened(np.array(row, float), calibrated).tolist() == coarsened


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_zeros_stay_zeros_and_stored_rows_stand_for_the_same(scheme):
    rows = np.random.default_rng(0).normal(size=(3, 160)) * [[0], [1], [40]]
    levels, scales = scheme.quantize(rows, 0.25 if scheme.calibrated else 1)
    stored = scheme.scale and elements.stored_scales(scales, scheme.scale)
    decoded = scheme.decoded(elements.encode(levels, scheme.element), stored)
    assert not decoded[0].any()
    np.testing.assert_allclose(decoded, scheme.values(levels, scales), rtol=1e-7)


@pytest.mark.parametrize(
    ("gating", "of_row"),
    [
        ("none", [0] * 128 + [1] * 128 + [2] * 128),
        ("concat", [0] * 128 + [1] * 64 + [2] * 128 + [3] * 64),
        ("interleaved", [0, 1] * 128 + [2, 3] * 64),
    ],
)
def test_gate_and_up_have_partial_blocks_of_their_own(gating, of_row):
    form = weight_format(FORMAT_ATTRS["fp8_block"])
    codes, scales = form.stored_shapes((1, 384, 130), gating)
    assert scales == (1, of_row[-1] + 1, 2)
    numbered = np.arange(math.prod(scales), dtype=np.float32).reshape(scales)
    weights = QuantizedMatrices(form, form.encode(np.ones(codes)), numbered, gating=gating).weights(0)
    assert weights.tolist() == [[2 * row] * 128 + [2 * row + 1] * 2 for row in of_row]


@pytest.mark.parametrize(("gating", "factors"), [("concat", [2, 2, 3, 3]), ("interleaved", [2, 3, 2, 3])])
def test_gate_and_up_have_tensor_scales_of_their_own(gating, factors):
    form = weight_format(FORMAT_ATTRS["nvfp4"])
    stored = form.encode(np.full((1, 4, 16), 1.5)), np.full((1, 4, 1), 4, E4M3), None, np.float32([[2, 3]])
    assert QuantizedMatrices(form, *stored, gating).weights(0).tolist() == [
        [6 * each] * 16 for each in factors
    ]


def test_any_byte_is_a_zero_point():
    form = weight_format({"bits": 4})
    stored = (
        np.full((1, 3, 1), 0xF0, np.uint8),
        np.ones((1, 3, 1), np.float16),
        np.uint8([[[0], [16], [255]]]),
    )
    assert QuantizedMatrices(form, *stored).weights(0).tolist() == [[0, 15], [-16, -1], [-255, -240]]


@pytest.mark.parametrize(
    ("op", "sizes", "zeros", "tensor_scales"),
    [
        ("QuantizedExperts", {"H": 256, "N": 512, "L": 1}, ["z1", "z2"], ["t1", "t2"]),
        ("QuantizedRaggedMatMul", {"B": 256}, ["zeros"], ["tensor_scale"]),
    ],
    ids=QUANTIZED,
)
def test_the_constraints_admit_the_listed_formats_and_each_in_one_way(op, sizes, zeros, tensor_scales):
    schema, names, admitted = operator(op), ("weight_type", "bits", "block_rows", "block_size"), set()
    for values in product(*(schema.attributes[name].schema["enum"] for name in names)):
        attrs = dict(zip(names, values, strict=True))
        for scale, extras in product(schema.types["S"][2:], ([], zeros, tensor_scales)):
            if not violations(op, *example(op, sizes=sizes, attrs=attrs, types={"S": scale}, present=extras)):
                form = weight_format(attrs)
                found = (form.name, form.block_columns, scale, extras == zeros)
                assert found not in admitted
                assert (extras == tensor_scales) == form.tensor_scale
                admitted.add(found)
    blocks = {name: (0, 32, 64, 128, 256) if name in ("int8", "int4") else (0,) for name in FORMAT_ATTRS}
    forms = [
        weight_format({"block_size": size, **FORMAT_ATTRS[name]}) for name in blocks for size in blocks[name]
    ]
    assert admitted == {
        (form.name, form.block_columns, scale, has_zeros)
        for form in forms
        for scale in set(form.scales) - {"float32", "float16"}
        for has_zeros in {False, form.stored_zeros}
    }


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_the_constraints_take_rows_as_their_scheme_stores_them(scheme):
    levels, scales = scheme.quantize(np.ones((1, 160)))
    inputs = {
        "rows": elements.encode(levels, scheme.element),
        "weights": np.full((1, 1, 160), 129, np.uint8),
        "scales": np.ones((1, 1, 1), np.float32),
        "counts": np.int64([1]),
        "row_scales": scheme.scale and elements.stored_scales(scales, scheme.scale),
        "input_scale": np.float32([1]) if scheme.calibrated else None,
    }
    attrs = {"bits": 8, "activation_scheme": scheme.name, "out_type": "float32"}
    out = moespec.reference("QuantizedRaggedMatMul", inputs, attrs)["out"]
    np.testing.assert_allclose(out, [[scheme.values(levels, scales).sum()]], rtol=1e-6)


def test_the_page_and_the_attribute_list_every_row():
    page = (ROOT / "spec/quantization.md").read_text("utf-8")
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`[\w`, ]+`) \|", page, re.MULTILINE)))
    assert listed == [*FORMAT_ATTRS, "activation_scheme", *SCHEMES]
    assert operator(QUANTIZED[1]).attributes["activation_scheme"].schema["enum"] == ["none", *SCHEMES]


@pytest.mark.parametrize("spoiled", ["w1", "s2"])
def test_a_nan_code_or_scale_touches_only_its_experts_tokens(spoiled):
    changes = {"attrs": {"weight_type": "e4m3"}, "types": {"S": "uint8"}, "sizes": {"k": 1}}
    inputs, attrs = example("QuantizedExperts", **changes)
    inputs["ids"][:, 0] = [0, 1, 0]
    before = moespec.reference("QuantizedExperts", inputs, attrs)["out"]
    inputs[spoiled][1, 0, 0] = 0xFF
    assert before.all()
    np.testing.assert_array_equal(
        moespec.reference("QuantizedExperts", inputs, attrs)["out"], before * [[1], [0], [1]]
    )

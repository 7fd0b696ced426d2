"""The codec of weights, against literal bytes and a weight-by-weight reading of its formula."""

import numpy as np
import pytest

from moespec.spec.weight_formats import WeightFormat, weight_format


@pytest.mark.parametrize(
    ("form", "levels", "stored"),
    [
        (weight_format({"bits": 8}), [-128, -1, 0, 127], [0x00, 0x7F, 0x80, 0xFF]),
        (weight_format({"bits": 4}), [-8, 7, 0, 1], [0xF0, 0x98]),
        (WeightFormat("", "float4_e2m1fn", 1, 0, "float32", 0, False), [0.5, 6, -1.5, 4], [0x71, 0x6B]),
        (WeightFormat("", "float8_e4m3fn", 1, 0, "float32", 0, False), [448, -(2**-9)], [0x7E, 0x81]),
    ],
)
def test_known_bytes(form, levels, stored):
    assert form.encode(np.array(levels)).tolist() == stored
    assert form.decode(np.uint8(stored)).tolist() == levels


def test_partial_blocks_with_zero_points_and_a_tensor_scale():
    form, random = WeightFormat("", "uint4", 2, 4, "float16", "stored", True), np.random.default_rng(0)
    assert form.stored_shapes((5, 10)) == ((5, 5), (3, 3))
    codes, zeros = random.integers(0, 16, (5, 10)), random.integers(0, 16, (3, 3), np.uint8)
    scales = random.random((3, 3)).astype(np.float16)
    weights = form.dequantize(form.encode(codes), scales, zeros, 0.25)
    for (row, column), code in np.ndenumerate(codes):
        block = row // 2, column // 4
        assert weights[row, column] == (code - int(zeros[block])) * float(scales[block]) * 0.25

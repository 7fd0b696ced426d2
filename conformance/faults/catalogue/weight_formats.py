"""Mistakes in reading quantised weights: their codes, scales, blocks and zero points."""

from typing import Any

import numpy as np

from moespec.conformance.faults.defects import reading, replaced, rounded
from moespec.conformance.faults.fault import Change, Fault, Step, after, around, instead
from moespec.conformance.faults.quantized import in_both
from moespec.conformance.stepwise.kernels.quantized import Quantized, QuantizedExperts, QuantizedRaggedMatMul
from moespec.spec.tensors import Array

_E4M3, _E2M1 = "weight_type == 'e4m3'", "weight_type == 'e2m1'"
_E8M0, _NVFP4, _ZEROS = "dtype({s}) == 'uint8'", "block_size == 16", "present({z})"
_GATED = "gating != 'none'"
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def _levels(spoil: Step) -> Change:
    """``spoil(codes, levels)`` takes the place of the weights' levels."""
    return around(
        "levels", lambda k, correct, packed: spoil(k.unpack(packed, k.attrs["bits"]), correct(packed))
    )


def _magnitudes(table: dict[float, float]) -> Change:
    def spoil(codes: Array, levels: Array) -> Array:
        wrong = np.select([np.abs(levels) == each for each in table], list(table.values()), np.abs(levels))
        return np.asarray(np.copysign(wrong, levels), levels.dtype)

    return _levels(spoil)


def _of_first_expert(step: str) -> Change:
    return around(step, lambda k, correct, layer, expert: correct(layer, 0))


def _in_eights(kernel: Quantized, zeros: Array) -> Array:
    whole = len(zeros) // 8 * 8
    return replaced(
        zeros,
        np.s_[:whole],
        zeros[:whole].reshape(-1, 8, zeros.shape[1])[:, _AWQ_ORDER].reshape(whole, zeros.shape[1]),
    )


def _zero_after_scale(kernel: Quantized, correct: Step, layer: str, expert: int) -> tuple[Array, Array]:
    levels, scales = correct(layer, expert)
    zeros = kernel.spread(np.asarray(kernel.zero_points(layer, expert)), layer, levels.shape)
    return (levels + zeros) * scales - zeros, np.ones_like(scales)


def _evenly(count: int, block: int) -> Array:
    """Blocks whose size is the width over their number."""
    return np.arange(count) // -(-count // -(-count // block))


def _even_rows(kernel: Quantized, correct: Step, layer: str, rows: int) -> Array:
    _, row = kernel.parts(layer, rows)
    step = 2 if kernel.joining(layer) == "interleaved" else 1
    return np.asarray(correct(layer, rows) + step * (_evenly(row.max() + 1, 128)[row] - row // 128))


def _swizzled(kernel: Quantized, scales: Array) -> Array:
    """As if they had been laid out for tensor cores, in tiles of 4 x 32 rows."""
    whole = len(scales) // 128 * 128
    order = np.arange(whole).reshape(-1, 4, 32).swapaxes(1, 2).ravel()
    return replaced(scales, np.s_[:whole], scales[order])


def _scaled_bias(kernel: QuantizedRaggedMatMul, correct: Step, expert: int) -> Any:
    return kernel.load(correct(expert)) * kernel.inputs["tensor_scale"][expert]


def _with_next_experts_scale(kernel: Quantized, correct: Step, layer: str, expert: int) -> Array:
    following = (expert + 1) % len(np.asarray(kernel.stored("s", layer)))
    return np.asarray(correct(layer, expert) + 0 * correct(layer, following)[0, 0])


def _among_those_with_rows(kernel: Quantized, correct: Step, layer: str, expert: int) -> Any:
    return correct(layer, np.count_nonzero(kernel.inputs["counts"][:expert]))


_CODES = [
    *in_both("e4m3-as-fnuz", "E4M3 is read with the exponent bias 8, as AMD's FNUZ has it.",
             _levels(lambda codes, levels: levels / 2), _E4M3),
    *in_both("e4m3-as-e5m2", "The weights' codes are read as E5M2.",
             _levels(lambda codes, levels: codes.view("float8_e5m2").astype(np.float32)), _E4M3),
    *in_both("e4m3-subnormals-flushed", "Subnormal weight codes are read as 0.",
             _levels(lambda codes, levels: np.where(codes & 0x78, levels, 0)), _E4M3),
    *in_both("e4m3-subnormals-as-normal", "Weight codes with the exponent 0 get a leading 1.",
             _levels(lambda codes, levels: np.where((codes & 0x78 == 0) & (levels != 0),
                                                    levels / 2 + np.sign(levels) / 128, levels)), _E4M3),
    *in_both("e4m3-ends-at-240", "The highest exponent is taken for infinity, as in IEEE types.",
             _levels(lambda codes, levels: np.where(codes & 0x78 == 0x78, np.inf, levels)), _E4M3),
    *in_both("e4m3-negative-zero-is-nan", "The code 0x80 is read as NaN, as in FNUZ.",
             _levels(lambda codes, levels: np.where(codes == 0x80, np.nan, levels)), _E4M3),
    *in_both("e4m3-largest-is-nan", "The test for NaN ignores the lowest bit, and takes in 448.",
             _magnitudes({448: np.nan}), _E4M3),
    *in_both("e2m1-half-flushed", "The one subnormal level, 0.5, is read as 0.", _magnitudes({0.5: 0}),
             _E2M1),
    *in_both("e2m1-half-as-normal", "The level 0.5 gets a leading 1.", _magnitudes({0.5: 0.75}), _E2M1),
    *in_both("e2m1-table-ends-at-5", "The table of levels goes on in steps of 1.", _magnitudes({6: 5}),
             _E2M1),
    *in_both("e2m1-as-int4", "The weights' codes are read as integers.",
             _levels(lambda codes, levels: codes.astype(np.float32) - 8), _E2M1),
    *in_both("e2m1-twos-complement", "Negative codes count back from the end of the table.",
             _levels(lambda codes, levels: np.where(codes == 8, -6, levels)), _E2M1),
    *in_both("e2m1-doubled", "A table of integers, which is twice the levels, is never halved.",
             _levels(lambda codes, levels: 2 * levels), _E2M1),
    *in_both("e2m1-halves-of-a-block", "A byte holds codes 16 apart, as in ggml's blocks.",
             _levels(lambda codes, levels: levels.reshape(-1, 16, 2).mT.reshape(levels.shape)),
             f"{_E2M1} and block_size == 32"),
]  # fmt: skip

_SCALES = [
    *in_both("e8m0-bias-128", "E8M0 is read with the bias 128.",
             after("decode_e8m0", lambda k, scales: scales / 2), _E8M0),
    *in_both("e8m0-as-signed-byte", "An E8M0 byte above 127 is extended with its sign.",
             after("decode_e8m0", lambda k, scales: np.where(scales > 1, 0, scales)), _E8M0),
    *in_both("e8m0-in-5-bits", "An E8M0 scale is held in the range of float16.",
             after("decode_e8m0", lambda k, scales: np.clip(scales, 2.0**-24, 2.0**15)),
             f"{_E8M0} and {{F}} != 'float16'"),
    *in_both("e8m0-largest-is-nan", "The byte 254 is taken for NaN too.",
             after("decode_e8m0", lambda k, scales: np.where(scales == 2.0**127, np.nan, scales)),
             f"{_E8M0} and block_size == 32 and {{F}} != 'float16'"),
    *in_both("subnormal-block-scales-flushed", "Subnormal E4M3 scales are read as 0.",
             after("scales", lambda k, scales: np.where(scales < 2.0**-6, 0, scales)), _NVFP4),
    *in_both("block-scales-as-e8m0", "NVFP4's scales lose their mantissa.",
             after("scales", lambda k, scales: np.ldexp(np.sign(scales) / 2, np.frexp(scales)[1])), _NVFP4),
    *in_both("scale-divides", "A scale that checkpoints call inverse is divided by.",
             after("scales", lambda k, scales: 1 / scales), "block_rows == 128"),
    *in_both("scales-rounded-to-e8m0", "Float scales are rounded up to powers of two, and the codes stay.",
             after("scales", lambda k, s: np.ldexp(np.sign(s), np.frexp(s * np.float32(0.999))[1])),
             f"{_E4M3} and dtype({{s}}) == 'float32'"),
    *in_both("bfloat16-scales-as-float16", "bfloat16 scales are read as float16.",
             around("decode_scales", lambda k, correct, stored:
                    correct(stored.view(np.float16) if stored.itemsize == 2 else stored)),
             "dtype({s}) == 'bfloat16'"),
    *in_both("float16-scales-as-bfloat16", "float16 scales are converted to bfloat16.",
             after("scales", lambda k, scales: rounded(scales, "bfloat16")),
             "dtype({s}) == 'float16' and {F} == 'float32' and activation_scheme == 'none'"),
    *in_both("weights-requantised",
             "Dequantised weights are rounded to four bits again, for FP8 tensor cores.",
             after("factors", lambda k, f: (np.ldexp(np.rint(np.frexp(f[0] * f[1])[0] * 16) / 16,
                                                     np.frexp(f[0] * f[1])[1]), np.ones_like(f[1]))), _NVFP4),
    *in_both("first-experts-scales", "Every expert has the first one's block scales.",
             _of_first_expert("scales"), "block_rows != 1"),
    *in_both("nan-scale-reaches-a-neighbour", "A NaN scale spoils the expert before it too.",
             around("scales", _with_next_experts_scale), "weight_type != 'int'",
             "https://github.com/flashinfer-ai/flashinfer/issues/3103"),
    Fault("scales-skip-empty-experts", "An expert without rows does not advance the scales.",
          QuantizedRaggedMatMul, around("scales", _among_those_with_rows)),
    *in_both("tensor-scale-divides", "The tensor scale is taken for its reciprocal.",
             after("tensor_scales", lambda k, scales: 1 / scales), _NVFP4),
    *in_both("first-experts-tensor-scale", "Every expert has the first one's tensor scale.",
             _of_first_expert("tensor_scales"), _NVFP4),
    Fault("gates-tensor-scale-for-up", "Gate's tensor scale is used for up too.",
          QuantizedExperts, after("tensor_scales", lambda k, scales: scales[[0, 0]]),
          f"{_NVFP4} and {_GATED}",
          "https://github.com/vllm-project/vllm/issues/54974"),
    Fault("larger-tensor-scale-for-both", "Gate and up share the larger of their tensor scales.",
          QuantizedExperts, after("tensor_scales", lambda k, scales: np.full(2, scales.max())),
          f"{_NVFP4} and {_GATED}", "https://github.com/NVIDIA/TensorRT-LLM/pull/18772"),
    Fault("tensor-scales-swapped", "Up's tensor scale is taken to come first.",
          QuantizedExperts, after("tensor_scales", lambda k, scales: scales[::-1]), f"{_NVFP4} and {_GATED}"),
    Fault("tensor-scales-by-part", "t1 is read as all of gate's scales and then all of up's.",
          QuantizedExperts, reading("t1", lambda k, scales: scales.reshape(2, -1).T),
          f"{_NVFP4} and {_GATED}"),
    Fault("tensor-scale-on-bias", "The bias is added before the tensor scale is applied.",
          QuantizedRaggedMatMul, around("bias", _scaled_bias), f"{_NVFP4} and present(bias)"),
]  # fmt: skip

_BLOCKS = [
    Fault("blocks-run-on-into-up", "Blocks of 128 rows do not start again at the first up row.",
          QuantizedExperts, instead("scale_rows", lambda k, layer, rows: np.arange(rows) // 128),
          "block_rows == 128 and gating == 'concat' and I % 128 != 0"),
    Fault("interleaved-blocks-of-128", "Interleaved rows are cut into blocks as they lie.",
          QuantizedExperts, instead("scale_rows", lambda k, layer, rows: np.arange(rows) // 128),
          "block_rows == 128 and gating == 'interleaved'"),
    Fault("gates-scale-for-up", "With a scale for each matrix, gate's is used for up too.",
          QuantizedExperts, after("scale_rows", lambda k, rows: 0 * rows), f"block_rows == 0 and {_GATED}"),
    Fault("scales-not-interleaved", "The weights' rows are interleaved, and the scales' are read as halves.",
          QuantizedExperts, reading("s1", lambda k, s: s[:, np.arange(s.shape[1]).reshape(2, -1).T.ravel()]),
          "gating == 'interleaved' and block_rows == 1"),
    *in_both("block-width-from-shapes", "A block's width is the matrix's over the number of blocks.",
             instead("scale_columns", lambda k, columns: _evenly(columns, 128)),
             "block_rows == 128 and {K} > 128 and {K} % 128 != 0"),
    *in_both("block-height-from-shapes", "A block's height is the matrix's over the number of blocks.",
             around("scale_rows", _even_rows), "block_rows == 128 and {N} > 128 and {N} % 128 != 0"),
    *in_both("partial-block-has-no-scale", "A partial last block takes the scale before it.",
             instead("scale_columns", lambda k, n: np.minimum(np.arange(n) // 128, max(n // 128 - 1, 0))),
             "block_rows == 128 and {K} > 128 and {K} % 128 != 0"),
    *in_both("scale-advances-by-tile",
             "Each tile of 32 columns takes the next scale, although blocks have 128.",
             instead("scale_columns", lambda k, n: np.minimum(np.arange(n) // 32, (n - 1) // 128)),
             "block_rows == 128 and {K} > 128", "https://github.com/ROCm/rocm-libraries/pull/7920"),
    *in_both("block-scales-transposed", "The scales of a matrix are read column by column.",
             after("scales", lambda k, scales: scales.reshape(scales.shape[::-1]).T),
             "block_rows == 128 and {K} > 128 and {N} > 128"),
    *in_both("scales-taken-as-swizzled", "The scales are taken to be in the tensor cores' layout already.",
             after("scales", _swizzled), "weight_type == 'e2m1' and {N} >= 128"),
    *in_both("blocks-of-16-as-32", "NVFP4 is read with the blocks of MXFP4.",
             after("scale_columns", lambda k, columns: columns & ~1), _NVFP4),
]  # fmt: skip

_ZERO_POINTS = [
    *in_both("first-groups-zero-points", "Only the first group's zero points of a tile of 128 are loaded.",
             after("zero_points", lambda k, zeros: zeros[:, np.arange(zeros.shape[1]) & ~3]),
             f"{_ZEROS} and bits == 4 and block_size == 32",
             "https://github.com/sgl-project/sglang/pull/37759"),
    *in_both("zero-points-plus-1", "1 is added to each zero point, as the first GPTQ files need.",
             after("zero_points", lambda k, zeros: zeros + 1), _ZEROS),
    *in_both("zero-points-in-4-bits", "Zero points are packed into four bits, so 16 becomes 0.",
             after("zero_points", lambda k, zeros: zeros % 16), f"{_ZEROS} and bits == 4"),
    *in_both("zero-points-signed", "Zero points are read as int8.",
             after("zero_points", lambda k, zeros: (zeros + 128) % 256 - 128), f"{_ZEROS} and bits == 8"),
    *in_both("zero-points-in-awq-order", "The zero points of eight rows are taken in AWQ's order.",
             after("zero_points", _in_eights), f"{_ZEROS} and bits == 4"),
    *in_both("zero-point-after-scale", "The zero point is subtracted after the scale is applied.",
             around("factors", _zero_after_scale), _ZEROS),
    *in_both("first-experts-zero-points", "Every expert has the first one's zero points.",
             _of_first_expert("zero_points"), _ZEROS),
    *in_both("levels-wrap-in-int8", "A code minus its zero point is held in int8.",
             after("factors", lambda k, f: ((f[0] + 128) % 256 - 128, f[1])), f"{_ZEROS} and bits == 8"),
    Fault("one-token-ignores-zero-points", "The int8 path for one token takes the usual zero point.",
          QuantizedExperts, instead("zero_points", lambda k, layer, expert: None),
          "present(z1) and T == 1 and activation_bits == 8"),
]  # fmt: skip

FAULTS = [*_CODES, *_SCALES, *_BLOCKS, *_ZERO_POINTS]

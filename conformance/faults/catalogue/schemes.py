"""Mistakes in quantising activations, and in reading rows that arrive as codes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from moespec.conformance.faults.defects import reading, replaced, rounded
from moespec.conformance.faults.fault import Change, Fault, Step, after, around, instead
from moespec.conformance.faults.quantized import in_both
from moespec.conformance.stepwise.codes import E4M3, SCHEMES, CodeType
from moespec.conformance.stepwise.kernels.quantized import Quantized, QuantizedExperts, QuantizedRaggedMatMul
from moespec.spec.tensors import Array

_ANY = "{floats} and activation_scheme != 'none'"
_CODES = "dtype(rows) == 'uint8'"
_CALIBRATED = "activation_scheme in ('fp8_static', 'nvfp4')"


def _under(*schemes: str) -> str:
    return f"{{floats}} and activation_scheme in {list(schemes)}"


_BY_PEAK = _under("fp8_token", "fp8_block")
_IN_BLOCKS = _under("fp8_block", "fp8_block_pow2", "mxfp8", "mxfp4", "nvfp4")
_FP8 = _under(*(name for name, each in SCHEMES.items() if each.codes is E4M3))
_FP4 = _under("mxfp4", "nvfp4")


def _neighbours(quotients: Array, kind: CodeType) -> tuple[Array, Array]:
    """The levels toward zero and away from it."""
    ladder = np.unique(np.abs(kind.levels[np.isfinite(kind.levels)]))
    below = np.searchsorted(ladder, np.abs(quotients), "right") - 1
    above = np.minimum(np.searchsorted(ladder, np.abs(quotients)), len(ladder) - 1)
    return np.sign(quotients) * ladder[below], np.sign(quotients) * ladder[above]


def _stochastic(kernel: Quantized, quotients: Array) -> Array:
    inner, outer = _neighbours(quotients, kernel.scheme.codes)
    chance = (np.arange(quotients.size) * 0.618 % 1).reshape(quotients.shape)
    return np.where(np.abs(quotients - inner) > chance * np.abs(outer - inner), outer, inner)


def _in_layer(layers: tuple[str, ...], factors: Step) -> Change:
    """``factors(kernel, correct, rows, layer, expert)`` gives the levels and scales of these products."""

    def choose(kernel: Quantized, correct: Step, rows: Array, layer: str, expert: int) -> Any:
        return (
            factors(kernel, correct, rows, layer, expert) if layer in layers else correct(rows, layer, expert)
        )

    return around("row_factors", choose)


def _unquantised(*layers: str) -> Change:
    return _in_layer(layers, lambda k, correct, rows, layer, expert: (rows, np.ones_like(rows)))


def _truncating(*layers: str) -> Change:
    def factors(
        kernel: Quantized, correct: Step, rows: Array, layer: str, expert: int
    ) -> tuple[Array, Array]:
        _, scales = correct(rows, layer, expert)
        quotients = kernel.saturate(kernel.quotients(rows, scales)) * np.float32(1 + 2.0**-20)
        return _neighbours(quotients, kernel.scheme.codes)[0], scales

    return _in_layer(layers, factors)


def _other_blocks_scale(kernel: Quantized, correct: Step, scales: Array, block: int, width: int) -> Any:
    """The last block of the last row is read with the scale that lies before its own."""
    flat = scales.ravel()
    return correct(replaced(flat, -1, flat[-2:][0]).reshape(scales.shape), block, width)


def _other_calibrated_scale(kernel: Quantized, correct: Step, rows: Array, layer: str, expert: int) -> Any:
    levels, scales = correct(rows, layer, expert)
    own, other = (kernel.calibrated_scale(layer, each) for each in (expert, max(expert - 1, 0)))
    return levels, scales / own * other


def _without_last_expert(kernel: QuantizedExperts, local: Array) -> Array:
    return np.where(local == len(kernel.inputs["w1"]) - 1, -1, local)


def _of_each_scheme(name: str) -> Iterator[Fault]:
    """What every scheme must show, although its own noise is far above most faults."""
    when = f"activation_scheme == {name!r}"
    yield Fault(f"{name}-drops-an-expert", "The last local expert adds nothing.",
                QuantizedExperts, after("local_ids", _without_last_expert), when)  # fmt: skip
    yield Fault(f"{name}-drops-a-slot", "With many slots, the last adds nothing.",
                QuantizedExperts, after("local_ids", lambda k, ids: replaced(ids, np.s_[:, -1], -1)),
                f"{when} and k >= 8")  # fmt: skip
    if SCHEMES[name].rule == "one":
        yield from in_both(f"{name}-other-experts-scale",
                           "Codes are read with another expert's calibrated scale.",
                           around("row_factors", _other_calibrated_scale),
                           f"{_under(name)} and A > 1")  # fmt: skip
    else:
        yield from in_both(f"{name}-other-blocks-scale",
                           "One block of codes is read with the scale before its own.",
                           around("row_spread", _other_blocks_scale), when)  # fmt: skip
    yield Fault(f"{name}-other-weight-blocks-scale",
                "The last block of w2 has the scale that lies before its own.",
                QuantizedExperts,
                reading("s2", lambda k, s: replaced(s.ravel(), -1, s.ravel()[-2:][0]).reshape(s.shape)),
                when)  # fmt: skip
    yield from in_both(f"{name}-skipped-for-x", "The first product's rows are not quantised.",
                       _unquantised("1", ""), _under(name))  # fmt: skip
    yield from in_both(f"{name}-truncates-x",
                       "The codes of the first product's rows are rounded toward zero.",
                       _truncating("1", ""), _under(name))  # fmt: skip
    yield Fault(
        f"{name}-skipped-for-h", "h alone is not quantised.", QuantizedExperts, _unquantised("2"), when
    )
    yield Fault(f"{name}-truncates-h", "The codes of h alone are rounded toward zero.",
                QuantizedExperts, _truncating("2"), when)  # fmt: skip


def _through(dtype: str) -> Change:
    return around("nearest_levels", lambda k, correct, quotients: correct(rounded(quotients, dtype)))


def _with_padding(kernel: QuantizedRaggedMatMul, correct: Step, run: slice, expert: int) -> Array:
    """The rows that share a tile of 32 with the expert's last are multiplied too, and masked by zeros."""
    tile = slice(run.start, min(run.start + -(-(run.stop - run.start) // 32) * 32, len(kernel.flat("rows"))))
    padding = kernel.unowned(kernel.inputs["counts"])[tile]
    return np.asarray(correct(run, expert) + 0 * correct(tile, expert)[padding].sum())


def _requantised(kernel: QuantizedRaggedMatMul, correct: Step, run: slice, expert: int) -> Any:
    levels, scales = correct(run, expert)
    return kernel.row_factors(levels * scales, "", expert)


def _dynamic(kernel: Quantized, correct: Step, rows: Array, layer: str, expert: int) -> tuple[Array, Array]:
    scales = np.abs(rows).max(axis=1, keepdims=True) / np.float32(448) * np.ones_like(rows)
    return kernel.nearest_levels(kernel.saturate(kernel.quotients(rows, scales))), scales


def _tail_unquantised(kernel: Quantized, correct: Step, rows: Array, layer: str, expert: int) -> Any:
    tail = np.s_[:, rows.shape[1] // 128 * 128 :]
    levels, scales = correct(rows, layer, expert)
    return replaced(levels, tail, rows[tail]), replaced(scales, tail, 1)


def _calibration(pick: Step) -> Change:
    """``pick(scales)`` is the calibrated scale of every expert."""
    return instead("calibrated_scale", lambda k, layer, expert: k.load(pick(k.stored("a", layer)).reshape(1)))


_CASTS = [
    *in_both("cast-gives-nan", "A cast to FP8 gives NaN where it should saturate.",
             instead("saturate", lambda k, quotients: quotients), _under("fp8_static")),
    *in_both("cast-saturates-at-240", "Codes saturate at the largest level of AMD's FNUZ.",
             after("saturate", lambda k, quotients: np.clip(quotients, -240, 240)), _FP8),
    *in_both("saturation-loses-the-sign", "A value below the lowest level becomes the highest.",
             around("saturate", lambda k, correct, q: correct(q) * np.where(q < correct(q), -1, 1)),
             _under("fp8_static", "nvfp4")),
    *in_both("codes-with-two-bits", "Activations keep two bits of mantissa, as in E5M2.",
             instead("nearest_levels", lambda k, quotients: rounded(quotients, "float8_e5m2")), _FP8),
    *in_both("subnormal-codes-flushed", "Activations below E4M3's smallest normal level become 0.",
             after("nearest_levels", lambda k, levels: np.where(np.abs(levels) < 2.0**-6, 0, levels)),
             _under("fp8_static")),
    *in_both("half-code-flushed", "No activation gets the level 0.5.",
             after("nearest_levels", lambda k, levels: np.where(np.abs(levels) == 0.5, 0, levels)), _FP4),
    *in_both("codes-rounded-twice", "E2M1 codes are rounded from E4M3 values.", _through("float8_e4m3fn"),
             _FP4),
    *in_both("codes-rounded-up", "Codes are rounded away from zero.",
             instead("nearest_levels", lambda k, q: _neighbours(q, k.scheme.codes)[1]), _ANY),
    *in_both("codes-rounded-at-random", "Codes are rounded stochastically, as in training.",
             instead("nearest_levels", _stochastic), _ANY),
    *in_both("e2m1-codes-evenly-spaced", "Activations are rounded to halves, which E2M1 lacks above 2.",
             instead("nearest_levels", lambda k, quotients: np.rint(2 * quotients) / 2), _FP4),
]  # fmt: skip

_SCALES = [
    *in_both("zero-row-scale-infinite",
             "The scale 448 / p is infinite for a row of zeros, which becomes NaN.",
             instead("quotients", lambda k, blocks, scales: blocks * (1 / scales)), _BY_PEAK,
             "https://github.com/flashinfer-ai/flashinfer/pull/5031"),
    *in_both("zero-block-scale-divides", "A block whose E4M3 scale rounds to 0 is still divided by it.",
             instead("quotients", lambda k, blocks, scales: blocks / scales), _under("nvfp4")),
    *in_both("peak-without-magnitude", "A block's peak is its largest value, not its largest magnitude.",
             instead("peaks", lambda k, blocks: np.abs(blocks.max(axis=-1, keepdims=True))), _IN_BLOCKS),
    *in_both("peak-of-the-batch", "An expert's tokens share one scale.",
             after("peaks", lambda k, peaks: np.broadcast_to(peaks.max(axis=0), peaks.shape)), _BY_PEAK),
    *in_both("peak-of-the-first-tile", "A long row's peak is taken from its first 1024 values.",
             around("peaks", lambda k, correct, blocks: correct(blocks[..., :1024])),
             f"{_under('fp8_token')} and {{K}} > 1024"),
    *in_both("peak-floor-of-1", "No peak is taken to be less than 1.",
             instead("floored", lambda k, peaks: np.maximum(peaks, 1)), _under("fp8_token", "mxfp4")),
    *in_both("one-scale-a-row", "A whole row shares one scale.",
             instead("scheme_block", lambda k, width: width),
             f"{_under('fp8_block', 'mxfp4', 'nvfp4')} and {{K}} > 128"),
    *in_both("blocks-half-as-wide", "Activations are quantised in blocks of half the size.",
             after("scheme_block", lambda k, block: block // 2), _under("fp8_block", "mxfp4", "nvfp4")),
    *in_both("partial-block-unquantised", "A partial last block of activations is left as it is.",
             around("row_factors", _tail_unquantised),
             f"{_under('fp8_block', 'fp8_block_pow2')} and {{K}} % 128 != 0"),
    *in_both("scale-for-240", "The scale maps the peak to 240.",
             after("block_scales", lambda k, scales: scales * np.float32(448 / 240)), _BY_PEAK),
    *in_both("scale-rounded-to-a-power", "A float32 scale is rounded up to a power of two.",
             instead("block_scales", lambda k, peaks: k.power_of_two(k.exponents(peaks, "up"))), _BY_PEAK),
    *in_both("scale-not-a-power", "The scale is the peak over the largest level, and no power of two.",
             instead("block_scales", lambda k, peaks: peaks / np.float32(k.scheme.codes.largest)),
             _under("fp8_block_pow2", "mxfp8", "mxfp4")),
    *in_both("exponent-rounded-down", "Where only the rule up is legal, the exponent is rounded down.",
             around("exponents", lambda k, correct, peaks, rule: correct(peaks, "floor")),
             _under("fp8_block_pow2")),
    *in_both("exponent-one-too-low", "The scale is half of what the rule floor gives.",
             around("exponents", lambda k, correct, peaks, rule: correct(peaks, "floor") - 1),
             _under("mxfp8", "mxfp4")),
    *in_both("exponent-one-too-high", "The scale is twice what the rule up gives.",
             after("exponents", lambda k, exponents: exponents + 1), _under("mxfp4")),
    *in_both("block-scale-not-rounded", "NVFP4's scales stay in float32.",
             instead("e4m3_scales", lambda k, ratios: np.minimum(ratios, 448)), _under("nvfp4")),
    *in_both("block-scale-rounded-up", "NVFP4's scales are rounded up.",
             instead("e4m3_scales", lambda k, ratios: _neighbours(np.minimum(ratios, 448), E4M3)[1]),
             _under("nvfp4")),
    *in_both("block-scale-gives-nan", "An NVFP4 scale above 448 becomes NaN.",
             instead("e4m3_scales", lambda k, ratios: k.style.nearest_levels(ratios, E4M3)), _under("nvfp4")),
    *in_both("calibrated-scale-divides", "The calibrated scale is taken for its reciprocal.",
             after("calibrated_scale", lambda k, scale: 1 / scale), _CALIBRATED),
    *in_both("first-experts-calibration", "Every expert has the first one's calibrated scale.",
             _calibration(lambda scales: scales[0]), f"{_CALIBRATED} and A > 1"),
    *in_both("largest-calibration", "All experts share the largest calibrated scale.",
             _calibration(np.max), f"{_CALIBRATED} and A > 1"),
    Fault("a1-for-a2", "h is quantised with the calibrated scale of x.",
          QuantizedExperts, reading("a2", lambda k, scales: k.inputs["a1"]), _CALIBRATED),
    *in_both("static-scale-made-dynamic", "Each row gets a scale of its own in place of the calibrated one.",
             around("row_factors", _dynamic), _under("fp8_static")),
]  # fmt: skip

_ROWS_AS_CODES = [
    Fault("nan-padding-spoils-its-tile", "A NaN in a padding row spoils the real rows of its tile.",
          QuantizedRaggedMatMul, around("multiply", _with_padding),
          "block_rows == 128 and activation_scheme == 'fp8_block'",
          "https://github.com/flashinfer-ai/flashinfer/pull/3650"),
    Fault("row-scales-ignored", "The rows' scales are taken for 1.",
          QuantizedRaggedMatMul, after("row_scales", lambda k, scales: np.ones_like(scales)),
          "present(row_scales)"),
    Fault("row-scales-by-column", "The rows' scales are taken to lie column by column.",
          QuantizedRaggedMatMul, reading("row_scales", lambda k, s: s.reshape(s.shape[::-1]).T),
          "present(row_scales) and RB > 1"),
    Fault("row-scales-start-again", "Each expert reads the scales of the first rows.",
          QuantizedRaggedMatMul,
          around("row_scales", lambda k, correct, run: correct(slice(run.stop - run.start))),
          "present(row_scales)"),
    Fault("row-scales-in-bfloat16", "The rows' scales are converted to bfloat16.",
          QuantizedRaggedMatMul, after("row_scales", lambda k, scales: rounded(scales, "bfloat16")),
          f"{_CODES} and activation_scheme in ('fp8_token', 'fp8_block') and out_type == 'float32'"),
    Fault("rows-high-nibble-first", "In the rows, the high nibble is read first.",
          QuantizedRaggedMatMul,
          around("row_levels", lambda k, correct, packed: correct(packed >> 4 | packed << 4)),
          f"{_CODES} and activation_scheme in ('mxfp4', 'nvfp4')"),
    Fault("int8-rows-signed", "Rows of int8 codes are read without their zero point.",
          QuantizedRaggedMatMul, around("row_levels", lambda k, correct, packed: correct(packed ^ 128)),
          "activation_scheme == 'int8_token'"),
    Fault("int8-rows-end-at-127", "In the rows, the level -128 is read as -127.",
          QuantizedRaggedMatMul, after("row_levels", lambda k, levels: np.maximum(levels, -127)),
          "activation_scheme == 'int8_token'"),
    Fault("rows-quantised-again", "Rows that arrive as codes are dequantised and quantised again.",
          QuantizedRaggedMatMul, around("given_factors", _requantised),
          f"{_CODES} and activation_scheme in ('fp8_token', 'fp8_block', 'nvfp4')"),
    Fault("result-through-bfloat16", "Whatever out_type is, the result passes through bfloat16.",
          QuantizedRaggedMatMul, around("store", lambda k, correct, out: correct(rounded(out, "bfloat16"))),
          f"{_CODES} and out_type != 'bfloat16'"),
]  # fmt: skip

FAULTS = [
    *(fault for name in SCHEMES if name != "int8_token" for fault in _of_each_scheme(name)),
    *_CASTS,
    *_SCALES,
    *_ROWS_AS_CODES,
]

"""Mistakes that are easy to make in an expert layer."""

import numpy as np

from moespec.conformance.faults.defects import (
    DIRTY_BUFFER,
    highest_of_ties,
    replaced,
    rounded,
    swapped_activation,
    unshifted_softmax,
)
from moespec.conformance.faults.fault import Fault, Step, after, around, assuming, instead
from moespec.conformance.stepwise.kernels.experts import ExpertChoice, Experts, RaggedMatMul
from moespec.conformance.stepwise.kernels.quantized import QuantizedExperts
from moespec.spec.tensors import Array


def _bias_after_weight(
    kernel: Experts | ExpertChoice, correct: Step, x: Array, weight: Array, expert: int
) -> Array:
    bias = kernel.bias("2" if isinstance(kernel, Experts) else "1", expert)
    return np.asarray(correct(x, weight, expert) + (0 if bias is None else (1 - weight) * kernel.load(bias)))


def _saturating_pairs(kernel: QuantizedExperts, correct: Step, rows: Array, matrix: Array) -> Array:
    """As an instruction that adds two products of 8-bit codes into 16 bits."""
    products = rows[:, np.newaxis] * matrix
    pairs = products[..., : products.shape[2] // 2 * 2].reshape(len(rows), len(matrix), -1, 2).sum(axis=3)
    most = np.abs(rows).max(axis=1)[:, np.newaxis, np.newaxis] * np.abs(matrix).max(axis=1)[:, np.newaxis]
    return np.asarray(correct(rows, matrix) + (np.clip(pairs, -most, most) - pairs).sum(axis=2))


def _overflowing_silu(kernel: Experts, z: Array) -> Array:
    return np.asarray(z * np.exp(z) / (1 + np.exp(z)))


FAULTS = [
    Fault("empty-experts-skipped", "An expert without rows does not advance the weights.",
          RaggedMatMul,
          after("runs", lambda k, runs: [(place, start) for place, (_, start) in enumerate(runs)])),
    Fault("first-experts-bias", "Every expert gets the first one's bias.",
          RaggedMatMul, around("bias", lambda k, correct, expert: correct(0)),
          when="present(bias)"),
    Fault("square-weights-not-transposed", "transB is inferred from the shape, wrongly for a square.",
          RaggedMatMul, assuming(transB=0), when="K == N and transB"),
    Fault("single-rows-lost", "An expert with exactly one row is skipped.",
          RaggedMatMul,
          after("runs", lambda k, runs: [run for run in runs if k.inputs["counts"][run[0]] > 1])),
    Fault("tanh-gelu", "gelu is the tanh form.", Experts, swapped_activation("gelu", "gelu_tanh"),
          when="activation == 'gelu'"),
    Fault("tanh-gelu-in-bfloat16", "gelu is the tanh form, in bfloat16 only.",
          Experts, swapped_activation("gelu", "gelu_tanh"),
          when="dtype(x) == 'bfloat16' and activation == 'gelu'"),
    Fault("erf-gelu-in-float16", "gelu_tanh is the erf form, in float16 only.",
          Experts, swapped_activation("gelu_tanh", "gelu"),
          when="dtype(x) == 'float16' and activation == 'gelu_tanh'"),
    Fault("square-without-relu", "relu2 squares negative values too.",
          Experts, instead("activation", lambda k, z: z * z), when="activation == 'relu2'"),
    Fault("silu-overflows", "SiLU is z exp(z) / (1 + exp(z)).",
          Experts, instead("activation", _overflowing_silu), when="activation == 'silu' and alpha == 1"),
    Fault("silu-cut-at-minus-5", "SiLU is taken for 0 below -5.",
          Experts, around("activation", lambda k, correct, z: np.where(z < -5, 0, correct(z))),
          when="activation == 'silu'"),
    Fault("alpha-on-both-factors", "SiLU is applied to alpha times the gate.",
          Experts, after("activation", lambda k, activated: activated * k.attrs["alpha"]),
          when="alpha != 1"),
    Fault("gate-clamped-below", "The gate is clamped from below too.",
          Experts,
          around("gate_factor", lambda k, correct, gate, limit: correct(np.maximum(gate, -limit), limit)),
          when="limit != 0 and activation not in ('relu', 'relu2')"),
    Fault("up-not-clamped-below", "Up is clamped from above only.",
          Experts, instead("up_factor", lambda k, up, limit: np.minimum(up, limit) + k.attrs["up_offset"]),
          when="limit != 0"),
    Fault("offset-before-clamp", "The offset is added before the clamp.",
          Experts,
          instead("up_factor", lambda k, up, limit: np.clip(up + k.attrs["up_offset"], -limit, limit)),
          when="limit != 0 and up_offset != 0"),
    Fault("offset-needs-limit", "The offset is added only when there is a limit.",
          Experts, assuming(up_offset=0.0), when="limit == 0 and up_offset != 0"),
    Fault("offset-is-a-flag", "Any offset is taken for 1.",
          Experts, assuming(up_offset=1.0), when="up_offset not in (0, 1)"),
    Fault("interleaved-read-as-concat", "Interleaved rows are read as two halves.",
          Experts, assuming(gating="concat"), when="gating == 'interleaved'"),
    Fault("bias-after-weight", "b2 is added after the routing weight.",
          Experts, around("term", _bias_after_weight), when="weight_on_input == 0 and present(b2)"),
    Fault("weight-on-both-sides", "A weight on the input is applied to the output too.",
          Experts, around("term", lambda k, correct, x, weight, e: correct(x, weight, e) * weight),
          when="weight_on_input == 1"),
    Fault("weightless-input-skipped", "A weight of 0 on the input skips the slot, and its biases.",
          Experts,
          around("term", lambda k, correct, x, weight, e: np.where(weight == 0, 0, correct(x, weight, e))),
          when="weight_on_input and (present(b1) or present(b2))"),
    Fault("unread-weights-read", "A slot that adds nothing is still multiplied by its weight.",
          Experts, after("buffer", lambda k, terms: terms * k.inputs["weights"][..., np.newaxis])),
    Fault("nan-spreads-in-an-expert", "One token's NaN reaches the others of its expert.",
          Experts, after("hidden", lambda k, h: h + 0 * h.max())),
    Fault("whole-tiles-lose-a-row", "An expert with a multiple of 32 rows loses the last.",
          Experts,
          after("slots",
              lambda k, slots: tuple(each[: -1 if len(each) % 32 == 0 else None] for each in slots))),
    Fault("4096-rows-an-expert", "An expert's rows past 4096 are lost.",
          Experts, after("slots", lambda k, slots: tuple(each[:4096] for each in slots)),
          when="T * k > 4096"),
    Fault("ids-in-8-bits", "Local ids pass through 8 bits.",
          Experts,
          after("local_ids",
              lambda k, ids: np.where((ids > 0) & (ids < len(k.inputs["w1"])), ids % 256, ids)),
          when="L > 256"),
    Fault("hidden-in-float16", "h passes through float16, which bfloat16 values can overflow.",
          Experts, after("hidden", lambda k, h: rounded(h, "float16")), when="dtype(x) == 'bfloat16'"),
    Fault("float16-weights-as-bfloat16", "Under a float32 x, float16 weights are rounded to bfloat16.",
          Experts, after("matrix", lambda k, matrix: rounded(matrix, "bfloat16")),
          when="dtype(x) == 'float32' and dtype(w1) == 'float16'"),
    Fault("uncleared-terms", "Slots that add nothing keep what an earlier call left.", Experts, DIRTY_BUFFER),
    Fault("high-nibble-first", "The high nibble is read first.",
          QuantizedExperts, around("levels", lambda k, correct, packed: correct(packed >> 4 | packed << 4)),
          when="bits == 4"),
    Fault("zero-point-off-by-one", "The zero point is one too low.",
          QuantizedExperts, after("levels", lambda k, codes: codes + 1),
          when="bits == 8 and weight_type == 'int'"),
    Fault("lowest-code-clamped", "The code -128 is read as -127.",
          QuantizedExperts, after("levels", lambda k, codes: np.maximum(codes, -127)),
          when="bits == 8 and weight_type == 'int'"),
    Fault("last-block-scale", "The last block of a row takes the scale before it.",
          QuantizedExperts,
          after("scales", lambda k, s: replaced(s, np.s_[:, -1], s[:, max(s.shape[1] - 2, 0)])),
          when="block_size == 256"),
    Fault("scales-lose-their-sign", "A negative scale is taken for positive.",
          QuantizedExperts, after("scales", lambda k, s: np.abs(s)),
          when="dtype(s1) not in ('uint8', 'float8_e4m3fn')"),
    Fault("scales-in-float16", "Scales pass through float16 under a float32 x.",
          QuantizedExperts, after("scales", lambda k, s: rounded(s, "float16")),
          when="dtype(x) == 'float32'"),
    Fault("activations-always-int8", "Activations are quantised although it is not allowed.",
          QuantizedExperts, assuming(activation_bits=8),
          when="activation_bits == 0 and activation_scheme == 'none'"),
    Fault("one-scale-for-all-tokens", "An expert's tokens share one activation scale.",
          QuantizedExperts, after("step", lambda k, step: step.max(axis=0, keepdims=True)),
          when="activation_bits == 8"),
    Fault("activation-blocks-too-wide", "Activations get one scale a row under blocked weights.",
          QuantizedExperts, instead("activation_block", lambda k, width: width),
          when="activation_bits == 8 and block_size != 0"),
    Fault("activation-codes-truncated", "Activation codes are rounded toward zero.",
          QuantizedExperts, instead("codes", lambda k, quotients: np.trunc(quotients)),
          when="activation_bits == 8"),
    Fault("activations-in-7-bits", "Activations get codes up to 63.",
          QuantizedExperts, after("step", lambda k, step: step * 127 / 63),
          when="activation_bits == 8"),
    Fault("int16-pairs-saturate", "Pairs of int8 products saturate 16 bits.",
          QuantizedExperts, around("dot", _saturating_pairs), when="activation_bits == 8 and bits == 8"),
    Fault("ties-to-later-token", "Ties go to the later token.",
          ExpertChoice, instead("best", highest_of_ties)),
    Fault("tanh-gelu", "GELU is the tanh form.", ExpertChoice, swapped_activation("gelu", "gelu_tanh")),
    Fault("tanh-gelu-in-bfloat16", "GELU is the tanh form, in bfloat16 only.",
          ExpertChoice, swapped_activation("gelu", "gelu_tanh"), when="dtype(x) == 'bfloat16'"),
    Fault("softmax-overflows", "Softmax does not subtract the maximum.",
          ExpertChoice, instead("softmax", unshifted_softmax)),
    Fault("capacity-rounded-up", "The default capacity is rounded up.",
          ExpertChoice, instead("capacity", lambda k, S: -(-S // 16)), when="capacity == -1"),
    Fault("capacity-at-least-1", "The capacity is never 0.",
          ExpertChoice, around("capacity", lambda k, correct, S: max(correct(S), 1))),
    Fault("first-sequences-choice", "Every sequence takes the tokens chosen in the first.",
          ExpertChoice,
          after("ranking", lambda k, probability: probability[:1].repeat(len(probability), axis=0))),
    Fault("no-residual", "x is not added.", ExpertChoice, after("residual", lambda k, x: 0 * x)),
    Fault("bias-after-weight", "The second bias is not weighted.",
          ExpertChoice, around("term", _bias_after_weight)),
]  # fmt: skip

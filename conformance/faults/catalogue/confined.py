"""Small errors that are confined to a corner. Each stands for a kind that few cases can show."""

from typing import Any

import numpy as np

from moespec.conformance.faults.defects import (
    highest_of_ties,
    replaced,
    rounded,
    swapped_activation,
    truncated,
)
from moespec.conformance.faults.fault import Change, Fault, Step, after, around, assuming, instead
from moespec.conformance.stepwise import Kernel
from moespec.conformance.stepwise.kernels.distributed import FusedLayer
from moespec.conformance.stepwise.kernels.experts import ExpertChoice, Experts, RaggedMatMul
from moespec.conformance.stepwise.kernels.quantized import QuantizedExperts
from moespec.conformance.stepwise.kernels.router import Router
from moespec.spec.tensors import Array

_BFLOAT16_SILU = "dtype(x) == 'bfloat16' and activation == 'silu'"


def _too_large(error: float, place: Any = Ellipsis) -> Change:
    """Some of the terms, which are [T, k, H], are too large."""

    def spoil(terms: Array) -> Array:
        return replaced(terms, place, terms[place] * (1 + error))

    return around("total", lambda k, correct, terms: correct(spoil(terms)))


def _with_short_counts(kernel: Kernel, correct: Step) -> Any:
    kernel.inputs["counts"] = kernel.inputs["counts"] & 0xFFFF
    return correct()


def _last_expert_too_large(kernel: Kernel, correct: Step, *arguments: Any) -> Any:
    *_, rank, expert = arguments
    return correct(*arguments) * (1.02 if expert == len(rank["weight1"]) - 1 else 1)


FAULTS = [
    Fault("no-limit-among-many-groups", "Experts of any group may be chosen.",
          Router, instead("exclude", lambda k, selection, kept: selection), when="num_groups > 64"),
    Fault("counts-in-16-bits", "Counts are cut to 16 bits.", RaggedMatMul, around("run", _with_short_counts)),
    Fault("room-in-16-bits", "No more than 65,535 rows are served.",
          FusedLayer, assuming(max_output_size=65535), when="max_output_size > 65535"),
    Fault("many-tokens-and-experts", "The last token's result is lost.",
          Experts, _too_large(-1, np.s_[-1:]), when="T > 512 and L > 16 and k > 6"),
    Fault("long-rows-1-percent", "Results are 1% too large.",
          Experts, _too_large(0.01), when=_BFLOAT16_SILU + " and I > 4096"),
    Fault("ninth-slot-2-percent", "The ninth slot's term is 2% too large.",
          Experts, _too_large(0.02, np.s_[:, 8:9]), when=_BFLOAT16_SILU + " and k > 8"),
    Fault("last-token-1-percent", "The last token's result is 1% too large.",
          Experts, _too_large(0.01, np.s_[-1:]), when=_BFLOAT16_SILU + " and T > 1024"),
    Fault("decode-1-percent", "Results are 1% too large.",
          Experts, _too_large(0.01), when="dtype(x) == 'bfloat16' and activation == 'gelu_tanh' and T == 1"),
    Fault("limit-in-bfloat16", "The limit on up is rounded to bfloat16.",
          Experts,
          around("up_factor",
              lambda k, correct, up, limit: correct(up, rounded(np.array(limit, np.float32), "bfloat16"))),
          when="dtype(w1) == 'float32' and limit != 0"),
    Fault("silu-cut-at-minus-10", "SiLU is taken for 0 below -10.",
          Experts, around("activation", lambda k, correct, z: np.where(z < -10, 0, correct(z))),
          when="dtype(x) == 'float16' and activation == 'silu'"),
    Fault("hidden-truncated", "The cast of h alone truncates.",
          Experts, after("hidden", lambda k, h: truncated(h, k.dtype)), when=_BFLOAT16_SILU),
    Fault("tanh-gelu-under-int8", "gelu is the tanh form.",
          QuantizedExperts, swapped_activation("gelu", "gelu_tanh"),
          when="activation_bits == 8 and activation == 'gelu'"),
    Fault("lowest-code-under-int8", "The code -128 is read as -127.",
          QuantizedExperts, after("levels", lambda k, codes: np.maximum(codes, -127)),
          when="activation_bits == 8 and bits == 8"),
    Fault("one-slot-ties", "Ties go to the higher id.",
          Router, instead("best", highest_of_ties), when="dtype(logits) == 'bfloat16' and k == 1"),
    Fault("many-experts-ties", "Ties go to the later token.",
          ExpertChoice, instead("best", highest_of_ties), when="E > 8"),
    Fault("last-of-many-experts-2-percent", "The last expert's outputs are 2% too large.",
          FusedLayer,
          around("expert", _last_expert_too_large),
          when="dtype(x) == 'float32' and L > 256"),
]  # fmt: skip

"""Where Paddle's and Ascend's own kernels, goldens or documents differ from this specification."""

import numpy as np

from moespec.conformance.faults.defects import DIRTY_BUFFER, replaced, spoiled_input, swapped_activation
from moespec.conformance.faults.fault import Fault, Step, after, around, instead, output
from moespec.conformance.stepwise.kernels.dispatch import Combine, PartialDispatch, RandomRouting
from moespec.conformance.stepwise.kernels.distributed import FusedLayer, GatherMatMul
from moespec.conformance.stepwise.kernels.experts import ExpertChoice
from moespec.conformance.stepwise.kernels.router import Router
from moespec.spec.tensors import Array, Tensors

_PADDLE, _ASCEND = "Paddle", "Ascend"


def _one_row_when_empty(kernel: PartialDispatch, y: Array) -> Array:
    return y if len(y) else np.zeros((1, y.shape[1]))


def _window_of_128(kernel: ExpertChoice, probability: Array) -> Array:
    return replaced(probability, np.s_[:, 128:], -1)


def _ids_overwritten(kernel: FusedLayer, correct: Step, rank: Tensors) -> Array:
    ids: Array = correct(rank)
    if "x_active_mask" in rank:
        rank["expert_idx"][~rank["x_active_mask"]] = len(kernel.ranks) * len(rank["weight1"])
    return ids


def _selu(kernel: GatherMatMul, z: Array) -> Array:
    return np.asarray(1.0507 * np.where(z > 0, z, 1.6733 * np.expm1(z)))


def _index_transposed(kernel: Combine, correct: Step, index: Array) -> Array:
    misread = kernel.inputs["index"].T.ravel()[: len(index)]
    return np.asarray(correct(misread % max(len(kernel.inputs["rows"]), 1)))


FAULTS = [
    Fault("kept-ids-zeroed", "The Custom-device kernel writes 0 for every id that it keeps.",
          RandomRouting, instead("kept_ids", lambda k, ids: np.zeros_like(ids)), source=_PADDLE),
    Fault("no-expert-counted-for-0", "The id -1 is counted for expert 0.",
          PartialDispatch,
          output("expert_offset",
              lambda k, counts: k.histogram(np.maximum(k.inputs["expert_id"].ravel(), 0))), source=_PADDLE),
    Fault("one-row-when-nothing-kept", "With nothing kept, y has one row.",
          PartialDispatch, output("y", _one_row_when_empty), source=_PADDLE),
    Fault("running-sum-offsets", "expert_offset is a running sum, as in the sibling operator.",
          PartialDispatch, output("expert_offset", lambda k, counts: counts.cumsum()), source=_PADDLE),
    Fault("no-second-sort", "Rows stay in queue order, as in the sibling operator.",
          PartialDispatch, instead("lay_out", lambda k, survivors: survivors), source=_PADDLE),
    Fault("token-major-queue", "The earliest tokens survive, not the earliest slots.",
          PartialDispatch, instead("queue", lambda k, entries: entries), when="use_pad == 0", source=_PADDLE),
    Fault("weightless-slots-read", "Slots of weight 0 are read, so a NaN in row 0 spreads.",
          Combine, instead("live", lambda k, weights, index: (index >= 0) & (index < len(k.inputs["rows"]))),
          source=_PADDLE),
    Fault("only-positive-weights", "A slot counts as absent unless its weight is above 0.",
          Combine, instead("live", lambda k, weights, index: (index >= 0) & (weights > 0)), source=_PADDLE),
    Fault("index-read-as-k-by-t", "The index is read as [k, T].",
          Combine,
          around("gather", _index_transposed),
          source=_PADDLE),
    Fault("search-starts-at-minus-1", "No selection score below -1 is ever chosen; expert 0 is.",
          Router,
          after("choose",
              lambda k, ids: np.where(np.take_along_axis(k.selection, ids, axis=1) <= -1, 0, ids)),
          source=_PADDLE),
    Fault("ranked-by-logit", "Tokens are ranked by logit, as in the upstream test's baseline.",
          ExpertChoice, instead("ranking", lambda k, probability: k.gate), source=_PADDLE),
    Fault("window-of-128", "Only the first 128 tokens of a sequence are ranked.",
          ExpertChoice, instead("ranking", _window_of_128), source=_PADDLE),
    Fault("gate-overwritten", "The gate input is overwritten with its softmax.",
          ExpertChoice, spoiled_input("gate", lambda k, gate: k.softmax(k.gate)), source=_PADDLE),
    Fault("only-the-residual", "The output is x, which the upstream test accepts.",
          ExpertChoice, instead("total", lambda k, terms: terms[:, 0]), source=_PADDLE),
    Fault("stale-rows-past-the-cut", "Slots past max_output_size read what an earlier call left.",
          FusedLayer, DIRTY_BUFFER, when="max_output_size < T * k and not present(x_active_mask)",
          source=_ASCEND),
    Fault("stale-masked-tokens", "Masked tokens read what an earlier call left.",
          FusedLayer, DIRTY_BUFFER, when="present(x_active_mask)", source=_ASCEND),
    Fault("mask-overwrites-ids", "The mask is applied by overwriting the caller's ids.",
          FusedLayer, around("active_ids", _ids_overwritten), source=_ASCEND),
    Fault("one-local-expert", "With one expert a rank, SwiGLU is skipped.",
          FusedLayer, instead("swiglu", lambda k, z, limit: np.split(z, 2, axis=1)[0]), when="L == 1",
          source=_ASCEND),
    Fault("negative-scale-misread", "A negative scale, sign-extended, asks for a 16-bit shift.",
          FusedLayer, after("scales", lambda k, scales: np.where(scales < 0, scales / 65536, scales)),
          source=_ASCEND),
    Fault("erf-gelu", "GELU is the erf form, as in the upstream goldens.",
          GatherMatMul, swapped_activation("gelu_tanh", "gelu"), source=_ASCEND),
    Fault("selu-for-silu", "SiLU is SELU, as in one upstream golden.",
          GatherMatMul, instead("activation", _selu), when="act_type == 2", source=_ASCEND),
    Fault("softmax-never-normalised", "normalize applies to sigmoid scores only.",
          Router, instead("normalize", lambda k, weights: weights), when="score == 'softmax'",
          source=_ASCEND),
]  # fmt: skip

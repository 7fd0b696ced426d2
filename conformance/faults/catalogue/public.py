"""Faults that were reported against public MoE kernels, rebuilt from the reports."""

import numpy as np

from moespec.conformance.faults.defects import (
    DIRTY_BUFFER,
    crash,
    first_of_repeats,
    highest_of_ties,
    replaced,
)
from moespec.conformance.faults.fault import Fault, Step, after, around, assuming, instead, output
from moespec.conformance.stepwise.kernels.dispatch import Combine, Dispatch
from moespec.conformance.stepwise.kernels.distributed import FusedLayer
from moespec.conformance.stepwise.kernels.experts import Experts
from moespec.conformance.stepwise.kernels.quantized import QuantizedExperts
from moespec.conformance.stepwise.kernels.router import Router
from moespec.spec.tensors import Array

_VLLM = "https://github.com/vllm-project/vllm/pull/"
_VLLM_ASCEND = "https://github.com/vllm-project/vllm-ascend/"
_SGLANG = "https://github.com/sgl-project/sglang/pull/"
_FLASHINFER = "https://github.com/flashinfer-ai/flashinfer/"
_ONNXRUNTIME = "https://github.com/microsoft/onnxruntime/"
_TINY = np.finfo(np.float32).tiny


def _nan_rows(kernel: Router) -> Array:
    return np.asarray(np.isnan(kernel.logits).any(axis=1))


def _wrapping_gather(kernel: Combine, index: Array) -> Array:
    rows = kernel.inputs["rows"]
    offsets = (index.astype(np.int64) * rows.shape[1]).astype(np.int32)
    return np.asarray(rows.reshape(-1)[offsets[:, np.newaxis] + np.arange(rows.shape[1])])


def _overlapping_rows(kernel: FusedLayer, correct: Step, z: Array, limit: float) -> Array:
    H = kernel.inputs["x"].shape[1]
    z = z.copy()
    z[:-1, H:] = z[1:, : z.shape[1] - H]
    return np.asarray(correct(z, limit))


def _even_shares(kernel: FusedLayer, received: Array, local: Array) -> Array:
    share = kernel.attrs["max_output_size"] // len(kernel.inputs["weight1"])
    place = np.arange(len(received)) - np.searchsorted(local[received], local[received])
    return np.asarray(received[place < share])


FAULTS = [
    Fault("nan-row-picks-expert-0", "A row with NaN names expert 0 in every slot.",
          Router, output("ids", lambda k, ids: replaced(ids, _nan_rows(k), 0)), source=_VLLM + "39391"),
    Fault("nan-row-picks-out-of-range", "A row with NaN names an expert that does not exist.",
          Router, output("ids", lambda k, ids: replaced(ids, (_nan_rows(k), -1), k.logits.shape[1])),
          source=_SGLANG + "30079"),
    Fault("ties-to-higher-id", "Ties go to the higher id.",
          Router, instead("best", highest_of_ties), source=_VLLM + "54403"),
    Fault("bias-in-weights", "The selection bias enters the weights too.",
          Router, instead("weights", lambda k, ids: np.take_along_axis(k.selection, ids, axis=1)),
          source=_VLLM + "12002"),
    Fault("excluded-score-zero", "Excluded groups score 0, which beats a negative score.",
          Router, instead("exclude", lambda k, selection, kept: np.where(kept, selection, 0)),
          source=_SGLANG + "3705"),
    Fault("groups-by-best-one", "Groups are ranked by their best expert, not their best two.",
          Router, assuming(group_score="max"), source=_VLLM + "13474"),
    Fault("tiny-for-minus-infinity", "The smallest positive float stands in for minus infinity.",
          Router, around("choose_groups", lambda k, correct, ranking: correct(np.maximum(ranking, _TINY))),
          source=_VLLM + "24146"),
    Fault("zero-over-zero", "Normalising scores that all underflow gives NaN.",
          Router, instead("normalize", lambda k, w: w / w.sum(axis=1, keepdims=True)),
          source=_FLASHINFER + "pull/3803"),
    Fault("logits-as-weights", "Without normalising, the logits come back as weights.",
          Router, instead("weights", lambda k, ids: np.take_along_axis(k.logits, ids, axis=1)),
          when="normalize == 0 and score == 'softmax'", source=_SGLANG + "35160"),
    Fault("large-batch-needs-power-of-two", "Large batches go to a kernel that rejects most values of E.",
          Router, instead("run", crash), when="T > 54272 and 1048576 % E != 0",
          source="https://github.com/ROCm/aiter/pull/2359"),
    Fault("buffer-overrun", "Tokens from the 2048th on get infinite weights.",
          Router, output("weights", lambda k, w: replaced(w, np.s_[2047:], np.inf)),
          source=_VLLM_ASCEND + "pull/11391"),
    Fault("accepts-too-many-slots", "A k above the number of experts is not refused.",
          Router, instead("check", lambda k: None), when="k > top_groups * (E // num_groups)",
          source=_ONNXRUNTIME + "pull/29907", invalid=True),
    Fault("repeated-expert-dropped", "A token's second slot on the same expert is lost.",
          Experts, after("local_ids", lambda k, ids: first_of_repeats(ids)),
          source="https://github.com/ggml-org/llama.cpp/pull/26295"),
    Fault("no-expert-as-index", "The id -1 is used as an index, and so names the last expert.",
          Experts,
          around("local_ids",
              lambda k, correct, ids: np.where(ids < 0, len(k.inputs["w1"]) - 1, correct(ids))),
          source=_VLLM + "42034"),
    Fault("other-shard-as-index", "The marker for another shard's expert is clamped into range.",
          Experts, after("local_ids", lambda k, ids: np.minimum(ids, len(k.inputs["w1"]) - 1)),
          when="E > expert_start + L", source="https://github.com/huggingface/transformers/pull/48653"),
    Fault("unused-slot-labelled-0", "An unused slot is labelled 0 where -1 is expected.",
          Dispatch, output("index", lambda k, index: np.maximum(index, 0)), source=_VLLM + "35161"),
    Fault("no-tokens-crash", "An empty tensor trips a null-pointer check.",
          Experts, instead("run", crash), when="T == 0", source=_SGLANG + "38780"),
    Fault("idle-rank-crash", "The exchange fails when one rank sends nothing.",
          FusedLayer, instead("run_ranks", crash), when="T == 0 and world_size > 1",
          source="https://github.com/deepseek-ai/DeepEP/pull/374"),
    Fault("int32-offsets", "Row times stride wraps around in int32.",
          Combine, instead("gather", _wrapping_gather), when="R * H > 2147483648", source=_SGLANG + "4727",
          tier="large"),
    Fault("later-shard-gives-zeros", "A shard whose first expert is not 0 returns zeros.",
          Experts, output("out", lambda k, out: np.zeros_like(out)), when="expert_start > 0",
          source=_FLASHINFER + "issues/3547"),
    Fault("corrupt-row-when-busy", "On eight busy ranks one row comes back shuffled, with the right norm.",
          FusedLayer, after("total", lambda k, out: replaced(out, 200, np.roll(out[200], 1))),
          when="world_size == 8 and T >= 256", source="https://github.com/deepseek-ai/DeepEP/issues/700"),
    Fault("up-then-gate", "Weights stored gate first are read up first.",
          Experts, after("split", lambda k, halves: halves[::-1]), when="gating != 'none'",
          source=_SGLANG + "32430"),
    Fault("one-models-swiglu", "One model's alpha and clamp are fixed in the kernel.",
          Experts, assuming(alpha=1.702, limit=7.0), when="activation == 'silu' and limit != 7",
          source=_ONNXRUNTIME + "issues/28738"),
    Fault("always-clamped-at-7", "With no limit, the kernel still clamps at 7.",
          Experts, assuming(limit=7.0), when="limit == 0 and gating != 'none'",
          source=_ONNXRUNTIME + "issues/28738"),
    Fault("zero-row-gives-nan", "The scale of a zero row is infinite, and its result NaN.",
          QuantizedExperts, after("step", lambda k, step: np.where(step == 0, np.nan, step)),
          when="activation_bits == 8", source=_FLASHINFER + "pull/5031"),
    Fault("tiny-row-gives-nan", "The reciprocal of a tiny row's scale overflows, and its result is NaN.",
          FusedLayer, after("step", lambda k, step: np.where((step > 0) & np.isinf(1 / step), np.nan, step)),
          source=_FLASHINFER + "pull/5024"),
    Fault("workspace-sized-by-h", "Rows of 2I values are stored H apart, and overlap.",
          FusedLayer, around("swiglu", _overlapping_rows), when="2 * I > H",
          source=_VLLM_ASCEND + "issues/16561"),
    Fault("uncleared-output", "Slots that no expert serves keep what an earlier call left.",
          FusedLayer, DIRTY_BUFFER, source=_VLLM_ASCEND + "issues/9170"),
    Fault("capacity-split-evenly", "A busy expert loses rows although the rank has room.",
          FusedLayer, instead("cut", _even_shares), source=_VLLM_ASCEND + "issues/14926"),
]  # fmt: skip

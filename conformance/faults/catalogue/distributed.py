"""Mistakes that are easy to make across ranks, and in the fused int8 layer."""

import numpy as np

from moespec.conformance.faults.defects import replaced, rounded, stale_input
from moespec.conformance.faults.fault import Fault, Step, after, around, assuming, instead
from moespec.conformance.stepwise.kernels.distributed import FusedLayer, GatherMatMul, ScatterMatMul
from moespec.spec.tensors import Array, Tensors


def _last_source_first(kernel: FusedLayer, correct: Step, slots: Array, local: Array) -> Array:
    ends = np.cumsum([rank["expert_idx"].size for rank in kernel.ranks])
    source = np.searchsorted(ends, slots, side="right")
    return np.asarray(correct(slots[np.argsort(-source, kind="stable")], local))


def _as_long_as_rank_0(kernel: FusedLayer, correct: Step, rank: Tensors) -> Array:
    return replaced(correct(rank), np.s_[len(kernel.inputs["x"]) :], -1)


def _stale_from_last_source(kernel: GatherMatMul, parts: Array) -> Array:
    key = (parts.shape, parts.dtype, kernel.memory.setdefault("calls", 0) % kernel.grid[0])
    earlier, kernel.memory[key] = kernel.memory.get(key, parts), parts
    kernel.memory["calls"] += 1
    return replaced(parts, np.s_[-1, :, -1, -1], earlier[-1, :, -1, -1])


def _column_major_peer(kernel: GatherMatMul | ScatterMatMul, e: int, t: int) -> Tensors:
    return kernel.ranks[t * kernel.grid[0] + e]


def _y3_activated(kernel: GatherMatMul, outputs: Tensors) -> Tensors:
    return {**outputs, "y3": outputs["y1"]}


FAULTS = [
    Fault("experts-dealt-round-robin", "Expert g lives on rank g % world_size.",
          FusedLayer, instead("placement", lambda k, ids, L: (ids % len(k.ranks), ids // len(k.ranks)))),
    Fault("counts-after-the-cut", "Counts are taken after the cut.",
          FusedLayer, around("counts", lambda k, correct, received, served: correct(served, served))),
    Fault("running-sum-counts", "Counts are a running sum.",
          FusedLayer, after("counts", lambda k, counts: counts.cumsum(dtype=np.int32))),
    Fault("sources-in-reverse", "Rows arrive from the last rank first, so the wrong ones are cut.",
          FusedLayer, around("receive", _last_source_first)),
    Fault("cut-by-source", "Rows are cut in order of source, not of expert.",
          FusedLayer, around("cut", lambda k, correct, received, local: correct(np.sort(received), local))),
    Fault("cut-off-by-one", "The row that exactly fills max_output_size is lost.",
          FusedLayer,
          instead("cut", lambda k, received, local: received[: max(k.attrs["max_output_size"] - 1, 0)]),
          when="max_output_size == world_size * T * k"),
    Fault("no-room-is-unlimited", "A max_output_size of 0 means no limit.",
          FusedLayer, assuming(max_output_size=1 << 30), when="max_output_size == 0"),
    Fault("equal-batches-assumed", "Every rank is taken to have as many tokens as rank 0.",
          FusedLayer, around("active_ids", _as_long_as_rank_0)),
    Fault("rank-0-scales", "Every rank uses the scales of rank 0.",
          FusedLayer,
          around("scales", lambda k, correct, rank, layer, expert: correct(k.inputs, layer, expert))),
    Fault("stale-rows", "The rows of an earlier call are sent again.",
          FusedLayer, stale_input("x"), when="world_size > 1"),
    Fault("tokens-not-quantised", "x is not quantised.",
          FusedLayer, instead("quantize_tokens", lambda k, x: (x, np.ones((len(x), 1), np.float32)))),
    Fault("hidden-not-quantised", "h is not quantised.",
          FusedLayer, instead("quantize_hidden", lambda k, h: (h, np.ones((len(h), 1), np.float32)))),
    Fault("codes-truncated", "Codes are rounded toward zero.",
          FusedLayer, instead("codes", lambda k, q: np.trunc(q))),
    Fault("scale-over-128", "A row's scale is its peak over 128.",
          FusedLayer, after("step", lambda k, step: step * 127 / 128)),
    Fault("scale-with-a-floor", "A row's scale is at least 1e-8.",
          FusedLayer, after("step", lambda k, step: np.maximum(step, 1e-8))),
    Fault("scales-in-bfloat16", "Weight scales pass through bfloat16.",
          FusedLayer, after("scales", lambda k, s: rounded(s, "bfloat16"))),
    Fault("gate-clamped-below", "The gate is clamped from below too.",
          FusedLayer, around("swiglu", lambda k, correct, z, limit: correct(np.maximum(z, -limit), limit))),
    Fault("ranks-numbered-by-column", "Rank (e, t) is taken for t * ep + e.",
          GatherMatMul, instead("peer", _column_major_peer)),
    Fault("sources-in-reverse", "The all-to-all delivers its sources in reverse.",
          GatherMatMul, after("exchange", lambda k, parts: parts[::-1])),
    Fault("slices-in-reverse", "The all-gather delivers its slices in reverse.",
          GatherMatMul, after("exchange", lambda k, parts: parts[:, ::-1]), when="x_shard_type == 0"),
    Fault("rows-by-slice-first", "Gathered rows are ordered by t before e.",
          GatherMatMul, after("exchange", lambda k, parts: parts.swapaxes(0, 1)), when="x_shard_type == 1"),
    Fault("ring-of-four-misordered", "With four slices, the last two change places.",
          GatherMatMul, after("exchange", lambda k, parts: parts[:, [0, 1, 3, 2]]),
          when="tp_world_size == 4"),
    Fault("stale-rows", "The last row from the last source is that of an earlier call.",
          GatherMatMul, after("exchange", _stale_from_last_source)),
    Fault("y3-activated", "y3 is taken after the activation.",
          GatherMatMul, after("outputs", _y3_activated), when="output_y3_flag == 1"),
    Fault("fast-gelu-for-gelu", "GELU is computed as FastGELU.",
          GatherMatMul, assuming(act_type=4), when="act_type == 1"),
    Fault("ranks-numbered-by-column", "Rank (e, t) is taken for t * ep + e.",
          ScatterMatMul, instead("peer", _column_major_peer)),
    Fault("bias-on-every-rank", "The bias is added before the sum, so tp times.",
          ScatterMatMul,
          around("add_bias", lambda k, correct, total, bias: correct(total, bias * k.grid[1]))),
    Fault("first-slices-bias", "Every slice takes the bias of t = 0.",
          ScatterMatMul, around("bias", lambda k, correct, rank, expert: correct(k.inputs, expert))),
    Fault("mean-over-ranks", "The reduction is a mean.",
          ScatterMatMul, instead("total", lambda k, terms: terms.mean(axis=1))),
    Fault("two-ranks-summed", "Only the first two ranks are summed.",
          ScatterMatMul, around("total", lambda k, correct, terms: correct(terms[:, :2]))),
    Fault("neighbours-share", "Each rank gets the next one's share.",
          ScatterMatMul,
          around("share", lambda k, correct, product, t: correct(product, (t + 1) % k.grid[1]))),
    Fault("experts-dealt-round-robin", "Results are ordered by local expert before rank.",
          ScatterMatMul,
          instead("exchange", lambda k, reduced, s, t: np.concatenate(reduced[:, t, :, s].swapaxes(0, 1)))),
    Fault("stale-rows", "The rows of an earlier call are multiplied again.", ScatterMatMul, stale_input("x")),
]  # fmt: skip

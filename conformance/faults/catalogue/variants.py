"""Mistakes in what some models add to a router or a layer, and in the padded layout."""

from typing import Any

import numpy as np

from moespec.conformance.faults.defects import first_of_repeats, reading, replaced, rounded, stale_input
from moespec.conformance.faults.fault import Change, Fault, Step, after, around, assuming, instead, output
from moespec.conformance.stepwise.kernels.experts import Experts, RaggedMatMul
from moespec.conformance.stepwise.kernels.router import Router
from moespec.spec.tensors import Array

_SOFTPLUS, _GIVEN, _MAP = "score == 'sqrt_softplus'", "present(given_ids)", "present(expert_map)"
_CAPS, _NORM = "gate_softcap != 0 or up_softcap != 0", "norm_epsilon != 0"


def _with_attrs(change: Step) -> Change:
    """``change(attrs)`` gives the attributes that the kernel takes in place of its own."""

    def run(kernel: Experts | Router, correct: Step) -> Any:
        kernel.attrs = {**kernel.attrs, **change(kernel.attrs)}
        return correct()

    return around("run_ranks", run)


def _softmax_of_given(kernel: Router, ids: Array) -> Array:
    return kernel.softmax(np.where(ids < 0, -np.inf, np.take_along_axis(kernel.logits, ids, axis=1)))


def _inverse(kernel: Experts, places: Array) -> Array:
    held = np.flatnonzero((places >= 0) & (places < len(places)))
    return replaced(np.full(len(places), -1), places[held], held)


def _without_aliases(kernel: Experts, places: Array) -> Array:
    firsts = np.unique(places, return_index=True)[1]
    return replaced(np.full(len(places), -1), firsts, places[firsts])


def _weighted_before_norm(kernel: Experts, correct: Step, x: Array, weight: Array, expert: int) -> Array:
    return np.asarray(correct(x, weight, expert) / np.maximum(np.abs(weight), 1e-6))


def _bias_after_norm(kernel: Experts, correct: Step, y: Array, expert: int) -> Array:
    bias = kernel.load(kernel.inputs["b2"][expert])
    return np.asarray(correct(y - bias, expert) + bias)


def _in_tiles(kernel: Experts, correct: Step, y: Array) -> Array:
    tiles = np.split(y, range(1024, y.shape[1], 1024), axis=1)
    return np.hstack([np.broadcast_to(correct(tile), tile.shape) for tile in tiles])


def _rational_cap(kernel: Experts, values: Array, cap: float) -> Array:
    z = np.clip(values / cap, -3, 3)
    return np.asarray(cap * z * (27 + z * z) / (27 + 9 * z * z))


def _with_counts(spoil: Step) -> Change:
    """The rows past the counts that the kernel believes in are left as zeros."""
    return reading("counts", lambda k, counts: spoil(counts, k.inputs["rows"].shape[1]))


def _from_other_rows(start: Step) -> Change:
    """``start(kernel, expert)`` is where an expert's rows are read from."""

    def multiply(kernel: RaggedMatMul, correct: Step, run: slice, expert: int) -> Any:
        count = run.stop - run.start
        first = min(start(kernel, expert), len(kernel.flat("rows")) - count)
        return correct(slice(first, first + count), expert)

    return around("multiply", multiply)


_ROUTERS = [
    Fault("softplus-by-log", "Softplus is log(1 + exp(x)), which loses a small exp.",
          Router, instead("softplus", lambda k, z: np.where(z > 20, z, np.log(1 + np.exp(z)))), _SOFTPLUS),
    Fault("softplus-overflows", "Softplus has no branch for large logits.",
          Router, instead("softplus", lambda k, z: np.log1p(np.exp(z))), _SOFTPLUS),
    Fault("softplus-linear-from-7", "Softplus is the logit itself from 7 on.",
          Router, around("softplus", lambda k, correct, z: np.where(z > 7, z, correct(z))), _SOFTPLUS),
    Fault("softplus-zero-below-20", "Softplus is 0 below -20.",
          Router, around("softplus", lambda k, correct, z: np.where(z < -20, 0, correct(z))), _SOFTPLUS),
    Fault("root-of-sigmoid", "The score is the root of a sigmoid.",
          Router, instead("softplus", lambda k, z: k.sigmoid(z)), _SOFTPLUS),
    Fault("no-root", "The score is softplus itself.", Router, instead("root", lambda k, values: values),
          _SOFTPLUS),
    Fault("root-with-epsilon", "1e-12 is added under the root.",
          Router, around("root", lambda k, correct, values: correct(values + np.float32(1e-12))), _SOFTPLUS),
    Fault("root-of-zero-is-nan", "The root is v times the reciprocal root of v.",
          Router, instead("root", lambda k, values: values * (1 / np.sqrt(values))), _SOFTPLUS),
    Fault("bias-under-the-root", "Experts are chosen by softplus plus the bias.",
          Router, around("add_bias", lambda k, correct, scores: correct(scores * scores)),
          f"{_SOFTPLUS} and present(bias) and not bias_on_logits"),
    Fault("logit-bias-in-weights", "The weights are the scores of the biased logits.",
          Router, around("score", lambda k, correct, logits: correct(k.add_bias(logits))), "bias_on_logits"),
    Fault("biased-logits-in-storage-type", "The biased logits are rounded to the logits' type.",
          Router, after("add_bias", lambda k, selection: rounded(selection, k.dtype)),
          "bias_on_logits and dtype(logits) != 'float32'"),
    Fault("epsilon-as-a-floor", "The sum is held above epsilon, which is not added.",
          Router, instead("divisor", lambda k, total: np.maximum(total, k.attrs["epsilon"])), "epsilon != 0"),
    Fault("small-epsilon-dropped", "An epsilon of 1e-6 is taken to be too small to matter.",
          Router, assuming(epsilon=0.0), "0 < epsilon < 1e-5"),
    Fault("epsilon-in-float16", "Epsilon is held in float16, where 1e-6 is subnormal.",
          Router, _with_attrs(lambda a: {"epsilon": float(np.float16(a["epsilon"]))}),
          "1e-7 < epsilon < 1e-5"),
    Fault("epsilon-for-each-slot", "Epsilon is added to each score before they are summed.",
          Router, _with_attrs(lambda a: {"epsilon": a["epsilon"] * a["k"]}), "epsilon != 0 and k > 1"),
    Fault("epsilon-after-scale", "Epsilon is added to the sum of the scaled scores.",
          Router, _with_attrs(lambda a: {"epsilon": a["epsilon"] / a["scale"]}),
          "epsilon != 0 and scale != 1"),
    Fault("floor-beside-epsilon", "The divisor is held above 1e-12 although there is an epsilon.",
          Router, after("divisor", lambda k, total: np.maximum(total, 1e-12)), "0 < epsilon < 1e-13"),
    Fault("given-ids-sorted", "Given ids are put in the order of their scores.",
          Router,
          after("given_ids", lambda k, ids: np.take_along_axis(ids, k.best(k.weights(ids), ids.shape[1]), 1)),
          _GIVEN),
    Fault("no-expert-has-a-weight", "The given id -1 takes the last expert's score.",
          Router, instead("weights", lambda k, ids: np.take_along_axis(k.scores, ids, axis=1)), _GIVEN),
    Fault("no-expert-returned-as-0", "The given id -1 comes back as 0.",
          Router, output("ids", lambda k, ids: np.maximum(ids, 0)), _GIVEN),
    Fault("repeated-ids-count-once", "The sum runs over a mask of experts, so a repeated id counts once.",
          Router, around("normalize", lambda k, correct, w: w / k.divisor(
              k.weights(first_of_repeats(k.given_ids())).sum(axis=1, keepdims=True))),
              f"{_GIVEN} and normalize"),
    Fault("softmax-of-given-ids", "The softmax runs over the given experts alone.",
          Router, instead("weights", _softmax_of_given),
          f"{_GIVEN} and score == 'softmax' and not normalize"),
    Fault("given-ids-cached", "The given ids are kept from an earlier call of the same shape.",
          Router, stale_input("given_ids"), _GIVEN),
]  # fmt: skip

_MAPS = [
    Fault("map-inverted", "The map is read as each local expert's id.",
          Experts, reading("expert_map", _inverse), _MAP),
    Fault("no-expert-through-the-map", "The id -1 reads the map's last entry.",
          Experts, instead("mapped", lambda k, ids, places: places[ids]), _MAP),
    Fault("map-as-a-range", "The local experts are taken to follow the first of them.",
          Experts, instead("mapped", lambda k, ids,
                           places: np.where(ids < 0, -1, ids - np.argmax(places >= 0))), _MAP),
    Fault("map-as-a-mask", "The local experts are taken to be in the order of their ids.",
          Experts, reading("expert_map", lambda k,
                           places: np.where(places < 0, -1, (places >= 0).cumsum() - 1)), _MAP),
    Fault("remote-experts-as-0", "An expert that the map places elsewhere is served by the first local one.",
          Experts, reading("expert_map", lambda k, places: np.maximum(places, 0)), _MAP),
    Fault("map-loses-aliases", "Of two entries that name one local expert, the second is lost.",
          Experts, reading("expert_map", _without_aliases), _MAP),
    Fault("map-in-int8", "The map's entries are held in int8.",
          Experts, reading("expert_map", lambda k, places: places.astype(np.int8).astype(np.int32)),
          f"{_MAP} and L > 128"),
    Fault("map-of-1024-entries", "Only the first 1024 entries of the map are loaded.",
          Experts, reading("expert_map", lambda k, places: replaced(places, np.s_[1024:], -1)),
          f"{_MAP} and E > 1024"),
    Fault("ids-checked-before-the-map",
          "An id that is not below the number of local experts is dropped first.",
          Experts, around("mapped", lambda k, correct, ids, places:
                          correct(np.where(ids < len(k.inputs["w1"]), ids, -1), places)),
                          f"{_MAP} and E > L"),
    Fault("map-cached", "The map is kept from an earlier call, although the experts were rebalanced.",
          Experts, stale_input("expert_map"), _MAP),
]  # fmt: skip

_CAPS_AND_NORMS = [
    Fault("cap-as-a-clamp", "A soft cap is a clamp.",
          Experts, instead("cap", lambda k, values, cap: np.clip(values, -cap, cap)), _CAPS),
    Fault("cap-not-scaled-back", "A soft cap is tanh(v / c).",
          Experts, around("cap", lambda k, correct, values, cap: correct(values, cap) / cap), _CAPS),
    Fault("cap-from-above-only", "A soft cap leaves negative values as they are.",
          Experts, around("cap", lambda k, correct, v, cap: np.where(v < 0, v, correct(v, cap))), _CAPS),
    Fault("cap-overflows", "tanh is (exp(2z) - 1) / (exp(2z) + 1).",
          Experts, instead("cap", lambda k, v, cap: cap * np.expm1(2 * v / cap) / (np.exp(2 * v / cap) + 1)),
          _CAPS),
    Fault("cap-by-a-short-fraction", "tanh is a fraction of degree 3, which is up to 2% off.",
          Experts, instead("cap", _rational_cap), _CAPS),
    Fault("sigmoid-of-the-capped-gate", "The sigmoid sees the gate after its cap.",
          Experts,
          around("gate_sigmoid", lambda k, correct, gate: correct(k.cap(gate, k.attrs["gate_softcap"]))),
          "gate_softcap != 0"),
    Fault("cap-loses-alpha", "With a capped gate, alpha is ignored.",
          Experts, assuming(alpha=1.0), "gate_softcap != 0 and alpha != 1"),
    Fault("one-cap-for-both", "Up has the gate's cap.",
          Experts, _with_attrs(lambda a: {"up_softcap": a["gate_softcap"]}), "gate_softcap != up_softcap"),
    Fault("cap-after-offset", "Up is capped after the offset is added.",
          Experts,
          instead("up_factor", lambda k, up, limit: k.cap(up + k.attrs["up_offset"], k.attrs["up_softcap"])),
          "up_softcap != 0 and up_offset != 0"),
    Fault("epsilon-outside-the-root", "The norm adds epsilon to the root.",
          Experts, instead("root", lambda k, square: np.sqrt(square) + k.attrs["norm_epsilon"]), _NORM),
    Fault("one-models-epsilon", "The norm's epsilon is always 1e-5.",
          Experts, assuming(norm_epsilon=1e-5), "0 < norm_epsilon < 2e-6"),
    Fault("norm-by-the-sum", "The norm divides by the root of the sum of the squares.",
          Experts, around("mean_square", lambda k, correct, y: correct(y) * y.shape[1]), _NORM),
    Fault("norm-subtracts-the-mean", "The norm is a layer norm.",
          Experts, around("norm", lambda k, correct, y, e: correct(y - y.mean(axis=1, keepdims=True), e)),
          _NORM),
    Fault("norm-unbiased", "The sum of the squares is divided by H - 1.",
          Experts, around("mean_square", lambda k, correct, y: correct(y) * y.shape[1] / (y.shape[1] - 1.0)),
          f"{_NORM} and H > 1"),
    Fault("norm-over-a-whole-tile", "The sum of the squares is divided by H rounded up to 16.",
          Experts,
          around("mean_square", lambda k, correct, y: correct(np.pad(y, ((0, 0), (0, -y.shape[1] % 16))))),
          f"{_NORM} and H % 16 != 0"),
    Fault("norm-of-each-tile", "Each 1024 columns are normed by themselves.",
          Experts, around("mean_square", _in_tiles), f"{_NORM} and H > 1024"),
    Fault("squares-in-float16", "The squares are taken in float16, where they overflow.",
          Experts, instead("mean_square", lambda k, y: rounded(y * y, "float16").mean(axis=1, keepdims=True)),
          f"{_NORM} and dtype(x) == 'float16'"),
    Fault("gain-plus-1", "The gain is 1 + gamma.", Experts, after("gain", lambda k, gain: gain + 1), _NORM),
    Fault("first-experts-gain", "Every expert has the first one's gamma.",
          Experts, around("gain", lambda k, correct, expert: correct(0)), _NORM),
    Fault("norm-after-the-weight", "The norm comes after the routing weight, and so removes it.",
          Experts, around("term", _weighted_before_norm), f"{_NORM} and not weight_on_input"),
    Fault("bias-after-the-norm", "b2 is added after the norm.",
          Experts, around("norm", _bias_after_norm), f"{_NORM} and present(b2)"),
]  # fmt: skip

_PADDED = [
    Fault("padded-rows-read-as-packed", "An expert's rows are read right after those of the expert before.",
          RaggedMatMul, _from_other_rows(lambda k, expert: k.inputs["counts"][:expert].sum()), "padded"),
    Fault("capacity-rounded-to-a-tile", "The experts' rows are taken to lie a multiple of 8 apart.",
          RaggedMatMul, _from_other_rows(lambda k, expert: expert * -(-k.inputs["rows"].shape[1] // 8) * 8),
          "padded and R % 8 != 0"),
    Fault("empty-experts-have-no-room", "An expert without rows is taken to have no padding either.",
          RaggedMatMul,
          _from_other_rows(lambda k, e: np.count_nonzero(k.inputs["counts"][:e]) * k.inputs["rows"].shape[1]),
          "padded"),
    Fault("full-expert-loses-a-row", "A count is held below the capacity.",
          RaggedMatMul, _with_counts(lambda counts, capacity: np.minimum(counts, max(capacity - 1, 0))),
          "padded"),
    Fault("capacity-shared-by-all", "No more rows are served in all than one expert has room for.",
          RaggedMatMul,
          _with_counts(lambda counts, room: np.diff(np.minimum(counts.cumsum(), room), prepend=0)),
          "padded"),
    Fault("rows-past-the-mean-lost", "The grid is sized for twice the mean count.",
          RaggedMatMul,
          _with_counts(lambda counts, room: np.minimum(counts, 2 * counts.sum() // len(counts) + 1)),
          "padded"),
]  # fmt: skip

FAULTS = [*_ROUTERS, *_MAPS, *_CAPS_AND_NORMS, *_PADDED]

"""Mistakes that are easy to make in choosing experts and moving rows."""

import numpy as np

from moespec.conformance.faults.defects import (
    DIRTY_BUFFER,
    first_of_repeats,
    highest_of_ties,
    replaced,
    rounded,
    unshifted_softmax,
)
from moespec.conformance.faults.fault import Fault, Step, after, around, assuming, instead, output
from moespec.conformance.stepwise.kernels.dispatch import Combine, Dispatch, PartialDispatch, RandomRouting
from moespec.conformance.stepwise.kernels.router import Router
from moespec.spec.tensors import Array


def _strided_groups(kernel: Router, correct: Step, selection: Array) -> Array:
    order = np.arange(selection.shape[1]).reshape(-1, kernel.attrs["num_groups"]).T.ravel()
    return np.asarray(correct(selection[:, order])[:, np.argsort(order)])


def _by_score_alone(kernel: Router, ids: Array) -> Array:
    return np.take_along_axis(ids, kernel.best(kernel.weights(ids), ids.shape[1]), axis=1)


def _second_largest_distinct(kernel: Router, ascending: Array) -> Array:
    top = ascending[..., -1:]
    lower = np.where(ascending < top, ascending, ascending[..., :1])
    return np.asarray(top[..., 0] + lower.max(axis=-1))


def _flushed(values: Array) -> Array:
    return np.where(np.abs(values.astype(np.float64)) < 2.0**-126, 0, values).astype(values.dtype)


FAULTS = [
    Fault("group-ties-to-higher", "Ties between groups go to the higher one.",
          Router,
          instead("choose_groups", lambda k, ranking: highest_of_ties(k, ranking, k.attrs["top_groups"]))),
    Fault("slots-by-id", "Slots are in order of id.", Router, after("choose", lambda k, ids: np.sort(ids))),
    Fault("slots-by-weight", "Slots are in order of score without the bias.",
          Router, after("choose", _by_score_alone)),
    Fault("groups-without-bias", "Groups are ranked without the bias.",
          Router, around("in_kept_groups", lambda k, correct, selection: correct(k.scores))),
    Fault("strided-groups", "Groups take every n-th expert.",
          Router, around("in_kept_groups", _strided_groups)),
    Fault("best-two-distinct", "A group's two best scores cannot be equal.",
          Router, instead("group_scores", _second_largest_distinct), when="group_score == 'top2_sum'"),
    Fault("excluded-score-minus-1e9", "Excluded groups score -1e9.",
          Router, instead("exclude", lambda k, selection, kept: np.where(kept, selection, -1e9))),
    Fault("bias-on-logits", "The bias is added before the score function.",
          Router, instead("add_bias", lambda k, scores: k.score(k.logits + k.inputs.get("bias", 0)))),
    Fault("bias-in-storage-type", "The bias is rounded to the logits' type.",
          Router, instead("add_bias", lambda k, scores: scores + rounded(k.inputs["bias"], k.dtype)),
          when="present(bias)"),
    Fault("scores-in-storage-type", "Scores are rounded to the logits' type.",
          Router, after("score", lambda k, scores: rounded(scores, k.dtype))),
    Fault("selection-in-float16", "Experts are chosen on float16 scores; weights stay float32.",
          Router, after("add_bias", lambda k, selection: rounded(selection, "float16"))),
    Fault("softmax-overflows", "Softmax does not subtract the maximum.",
          Router, instead("softmax", unshifted_softmax)),
    Fault("softmax-maximum-from-0", "The running maximum of softmax starts at 0.",
          Router,
          instead("softmax", lambda k, z: unshifted_softmax(k, z - z.max(axis=1, keepdims=True, initial=0)))),
    Fault("sigmoid-overflows", "Sigmoid is exp(x) / (1 + exp(x)).",
          Router, instead("sigmoid", lambda k, z: np.exp(z) / (1 + np.exp(z)))),
    Fault("minus-infinity-is-nan", "A logit of -inf scores NaN.",
          Router, after("score", lambda k, scores: np.where(k.logits == -np.inf, np.nan, scores))),
    Fault("epsilon-in-normalising", "1e-6 is added to the sum of the weights.",
          Router, instead("normalize", lambda k, w: w / (w.sum(axis=1, keepdims=True) + np.float32(1e-6)))),
    Fault("one-slot-not-normalised", "With one slot, normalize is skipped.",
          Router, assuming(normalize=0), when="k == 1"),
    Fault("scale-lost-in-normalising", "The scale comes before normalising, which removes it.",
          Router, assuming(scale=1.0), when="normalize == 1"),
    Fault("ids-in-8-bits", "Ids pass through 8 bits.", Router, output("ids", lambda k, ids: ids % 256)),
    Fault("drops-on-equality", "An entry is dropped on equality too.",
          RandomRouting, instead("drops", lambda k, value, prob: 2 * value <= prob)),
    Fault("drops-on-nan", "An entry is dropped when either side is NaN.",
          RandomRouting, instead("drops", lambda k, value, prob: ~(2 * value >= prob))),
    Fault("compares-in-float32", "The comparison is made in float32.",
          RandomRouting,
          around("drops", lambda k, correct, value, prob: correct(k.load(value), k.load(prob))),
          when="dtype(prob) == 'float64'"),
    Fault("every-later-column", "Every column after the first may be dropped.",
          RandomRouting, instead("columns", lambda k, count: range(1, count))),
    Fault("last-column", "The last column is dropped, not the second.",
          RandomRouting, instead("columns", lambda k, count: range(count - 1, count))),
    Fault("ids-in-32-bits", "Ids pass through int32.",
          RandomRouting, output("out", lambda k, ids: ids.astype(np.int32))),
    Fault("unstable-sort", "An expert's rows are in reverse order.",
          Dispatch, around("sort", lambda k, correct, slots, ids: correct(slots[::-1], ids))),
    Fault("sort-key-in-8-bits", "The sort looks at 8 bits of an id.",
          Dispatch, around("sort", lambda k, correct, slots, ids: correct(slots, ids % 256))),
    Fault("index-not-inverted", "The index gives each row's slot, not each slot's row.",
          Dispatch,
          instead("index", lambda k, order: np.resize(order, k.inputs["ids"].size).astype(np.int32))),
    Fault("index-in-16-bits", "Row numbers pass through 16 bits.",
          Dispatch, output("index", lambda k, index: np.where(index < 0, -1, index % 65536))),
    Fault("counts-in-16-bits", "Counts pass through 16 bits.",
          Dispatch, output("counts", lambda k, counts: counts % 65536)),
    Fault("running-sum-counts", "Counts are a running sum.",
          Dispatch, output("counts", lambda k, counts: counts.cumsum())),
    Fault("repeated-expert-dropped", "A token's second slot on the same expert is lost.",
          Dispatch, around("flat_ids", lambda k, correct, ids: correct(first_of_repeats(ids)))),
    Fault("subnormals-flushed", "Moving a row flushes its subnormals.",
          Dispatch, after("move", lambda k, rows: _flushed(rows))),
    Fault("moved-by-product", "Rows are moved by a one-hot product, so one infinity spoils a column.",
          Dispatch, after("move", lambda k, rows: rows + (0 * k.inputs["x"]).sum(axis=0))),
    Fault("capacity-off-by-one", "An expert keeps one row too few.",
          PartialDispatch,
          around("cut", lambda k, correct, queue, capacity: correct(queue, max(capacity - 1, 0)))),
    Fault("capacity-0-unlimited", "A capacity of 0 means no limit.",
          PartialDispatch, assuming(capacity=1 << 31), when="capacity == 0 and use_pad == 0"),
    Fault("capacity-in-32-bits", "The capacity passes through int32.",
          PartialDispatch,
          around("cut", lambda k, correct, queue, capacity: correct(queue, capacity % (1 << 32)))),
    Fault("heaviest-survive", "The entries of largest weight survive.",
          PartialDispatch,
          instead("queue",
              lambda k, queue: queue[k.best(k.inputs["combine_weights"].ravel()[queue], len(queue))])),
    Fault("weightless-entries-dropped", "An entry of weight 0 takes no row.",
          PartialDispatch,
          after("queue", lambda k, entries: entries[k.inputs["combine_weights"].ravel()[entries] != 0])),
    Fault("dropped-weights-kept", "Dropped entries keep their weights.",
          PartialDispatch, instead("kept_weights", lambda k, entries: k.inputs["combine_weights"].ravel())),
    Fault("weights-masked-by-product", "Dropped weights are multiplied by 0, which keeps a NaN.",
          PartialDispatch,
          after("kept_weights", lambda k, weights: weights + 0 * k.inputs["combine_weights"].ravel())),
    Fault("padding-token-0", "Padding rows claim to come from token 0.",
          PartialDispatch, instead("padding_token", lambda k: 0)),
    Fault("padding-not-cleared", "Padding rows hold ones.",
          PartialDispatch, after("buffer", lambda k, y: y + 1)),
    Fault("padded-counts-cut", "With padding, the local counts are taken after the cut.",
          PartialDispatch, instead("local_counts", lambda k, asked, kept: kept)),
    Fault("index-not-transposed", "scatter_index is laid out as [T, k].",
          PartialDispatch, output("scatter_index", lambda k, index: index.T.reshape(index.shape))),
    Fault("float64-through-float32", "float64 rows pass through float32.",
          PartialDispatch, after("move", lambda k, rows: rounded(rows, "float32"))),
    Fault("no-row-as-index", "The index -1 names the last row.",
          Combine, instead("live", lambda k, weights, index: (weights != 0) & (len(k.inputs["rows"]) > 0))),
    Fault("row-0-skipped", "Row 0 counts as absent.",
          Combine, around("live", lambda k, correct, weights, index: correct(weights, index - 1))),
    Fault("small-weights-skipped", "Slots of weight below 1e-6 are skipped.",
          Combine, after("live", lambda k, live: live & (np.abs(k.inputs["weights"]) > 1e-6))),
    Fault("eight-slots-at-most", "Slots after the eighth are lost.",
          Combine, after("live", lambda k, live: replaced(live, np.s_[:, 8:], False))),
    Fault("one-slot-unweighted", "With one slot, the weight is taken for 1.",
          Combine, instead("weigh", lambda k, rows, weights: rows), when="k == 1"),
    Fault("uncleared-terms", "Slots that add nothing keep what an earlier call left.", Combine, DIRTY_BUFFER),
]  # fmt: skip

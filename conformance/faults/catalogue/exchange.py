"""Mistakes in the round trip of ExpertParallelExperts."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from moespec.conformance.faults.defects import crash, first_of_repeats, replaced, rounded, stale_input
from moespec.conformance.faults.fault import Change, Fault, Step, after, around, assuming, both, instead
from moespec.conformance.stepwise.kernels.expert_parallel import ExpertParallel
from moespec.spec.tensors import Array, Tensors

_DEEP_EP = "https://github.com/deepseek-ai/DeepEP/"
_RANGES = "not present(placement)"
_UNEVEN = f"{_RANGES} and E % world_size != 0"
_SENT = "transport_scheme != 'none'"
_AS_GIVEN = "transport_scheme == 'none' and activation_scheme == 'none' and activation_bits == 0"


def _fault(label: str, what: str, change: Change, when: str = "", **others: Any) -> Fault:
    """On several ranks."""
    when = " and ".join(filter(None, ("world_size > 1", when)))
    return Fault(label, what, ExpertParallel, change, when, **others)


def _of_replies(spoil: Step) -> Change:
    """``spoil(kernel, source, target, terms)`` is what arrives."""
    return instead("reply", spoil)


def _of_slots(keep: Step) -> Change:
    """``keep(kernel, source, target, slots)`` are the slots that are sent."""
    return around("sent", lambda k, correct, source, target: keep(k, source, target, correct(source, target)))


def _of_messages(name: str, spoil: Step) -> Change:
    """``spoil(kernel, source, target, array)`` takes the place of one part of each message."""

    def message(kernel: ExpertParallel, correct: Step, source: int, target: int) -> Tensors:
        parts = correct(source, target)
        return {**parts, name: spoil(kernel, source, target, parts[name])}

    return around("message", message)


def _crash_if(strikes: Step) -> Change:
    return around("serve", lambda k, correct, rank: crash() if strikes(k, rank) else correct(rank))


def _no_result_if(strikes: Step) -> Change:
    return around(
        "combine", lambda k, correct, rank, replies: correct(rank, replies) * (not strikes(k, rank))
    )


def _tokens(kernel: ExpertParallel, rank: int) -> int:
    return len(kernel.ranks[rank]["x"])


def _received(kernel: ExpertParallel, rank: int) -> int:
    return sum(len(slots) for (_, target), slots in kernel.slots_for.items() if target == rank)


def _slot_weights(kernel: ExpertParallel, source: int, target: int) -> Array:
    return kernel.ranks[source]["weights"].reshape(-1, 1)[kernel.slots_for[source, target]]


def _all_reduced(kernel: ExpertParallel, outputs: list[Tensors]) -> list[Tensors]:
    outs = [kernel.load(each["out"]) for each in outputs]
    sums = (np.sum([other for other in outs if other.shape == own.shape], axis=0) for own in outs)
    return [{"out": kernel.store(each)} for each in sums]


def _sum_for_each_slot(kernel: ExpertParallel, source: int, target: int, terms: Array) -> Array:
    tokens = kernel.slots_for[source, target] // kernel.ids[source].shape[1]
    return np.asarray(terms * np.bincount(tokens)[tokens, np.newaxis].astype(terms.dtype))


def _by_received_ids(kernel: ExpertParallel, correct: Step, source: int, replies: list[Array]) -> Any:
    """Combine skips the slots that are -1 in the ids that came in, as other ranks' experts are."""
    own = kernel.ids[source]
    arrived = np.concatenate([ids[(kernel.targets(ids) == source).any(axis=1)] for ids in kernel.ids])
    counts = (kernel.targets(np.resize(arrived, own.shape)) == source).reshape(-1, 1)
    kept = [reply * counts[kernel.slots_for[source, target]] for target, reply in enumerate(replies)]
    return correct(source, kept)


def _received_weights(kernel: ExpertParallel, source: int, target: int, weights: Array) -> Array:
    arrived = np.concatenate([_slot_weights(kernel, other, source) for other in range(len(kernel.ranks))])
    return np.resize(arrived, kernel.ids[source].size)[kernel.slots_for[source, target], np.newaxis]


def _in_order_of_experts(kernel: ExpertParallel, correct: Step, source: int, target: int) -> Any:
    slots = correct(source, target)
    return slots[np.argsort(kernel.ids[source].reshape(-1)[slots], kind="stable")]


def _split_evenly(kernel: ExpertParallel, terms: Array, counts: list[int]) -> list[Array]:
    share = len(terms) // len(counts)
    return [np.roll(terms, -share * source, axis=0)[:count] for source, count in enumerate(counts)]


def _first_rows_of_each_expert(room: Step) -> Change:
    """``room(kernel, source)`` is how many rows a source may send one expert."""

    def keep(kernel: ExpertParallel, source: int, target: int, slots: Array) -> Array:
        ids = kernel.ids[source].reshape(-1)[slots]
        order = np.argsort(ids, kind="stable")
        places = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
        return np.sort(slots[order[places < room(kernel, source)]])

    return _of_slots(keep)


def _overflowing(kernel: ExpertParallel, correct: Step, target: int) -> list[Array]:
    replies, room = correct(target), len(kernel.ranks) * max(kernel.ids[target].size, 1)
    terms = replaced(np.concatenate(replies), np.s_[room:], 0)
    return kernel.split_by_source(terms, [len(each) for each in replies])


def _as_fp8(kernel: ExpertParallel, rows: Array) -> Array:
    attrs = {**kernel.attrs, "activation_scheme": "none", "transport_scheme": "fp8_block"}
    uncalibrated = {name: kernel.inputs[name] for name in ("x", "w1")}
    return ExpertParallel([uncalibrated], attrs, kernel.style, {}).transported(rows)


def _as_given_at_home(kernel: ExpertParallel, source: int, target: int, rows: Array) -> Array:
    tokens = kernel.slots_for[source, target] // kernel.ids[source].shape[1]
    return kernel.load(kernel.ranks[source]["x"][tokens]) if source == target else rows


def _stale_when_empty(kernel: ExpertParallel, correct: Step, source: int, target: int) -> Array:
    """A rank that has nothing to send writes no count, so the last one stands."""
    slots, key = correct(source, target), (len(kernel.ranks), kernel.ids[source].shape, source, target)
    if len(slots):
        kernel.memory[key] = slots
    return np.asarray(kernel.memory.get(key, slots))


def _kept(step: str, key: Step, calls_ago: int = 0) -> Change:
    """A step's result is that of the first call with its key, or of the one so many ``calls_ago``."""

    def remember(kernel: ExpertParallel, correct: Step, *arguments: Any) -> Any:
        result = correct(*arguments)
        earlier = kernel.memory.setdefault((len(kernel.ranks), key(kernel, result, *arguments)), [])
        earlier.append(result)
        return earlier[-1 - calls_ago if 0 < calls_ago < len(earlier) else -bool(calls_ago)]

    return around(step, remember)


def _stale_counts(kernel: ExpertParallel, source: int, target: int, slots: Array) -> Array:
    return slots[
        : kernel.memory.setdefault((len(kernel.ranks), kernel.ids[source].shape, source, target), len(slots))
    ]


def _reused(kernel: ExpertParallel, source: int, shape: tuple[int, ...]) -> Any:
    return kernel.memory.setdefault((source, shape), kernel.buffer(shape))


def _added(kernel: ExpertParallel, terms: Array, slots: Array, reply: Array) -> None:
    terms[slots] += reply


def _ranges(of: Step) -> Change:
    """``of(ids, experts, ranks)`` is the rank of each expert."""
    return instead("holders", lambda k, experts: of(np.arange(experts), experts, len(k.ranks)))


def _without_remainder(kernel: ExpertParallel, holder: Array) -> Array:
    return replaced(holder, np.s_[len(holder) - len(holder) % len(kernel.ranks) :], -1)


def _scales_of_rank_0(kernel: ExpertParallel, correct: Step, letter: str, layer: str) -> Any:
    own = correct(letter, layer)
    return np.resize(kernel.ranks[0]["a1"], len(own)) if letter + layer == "a1" else own


def _with_foreign_slots(kernel: ExpertParallel, correct: Step, x: Array, weight: Array, expert: int) -> Array:
    return np.asarray(correct(x, weight, expert) + 0 * correct(x, weight, 0))


def _into_next_expert(kernel: ExpertParallel, correct: Step, layer: str, expert: int) -> Array:
    following = min(expert + 1, len(kernel.inputs["w1"]) - 1)
    return np.asarray(correct(layer, expert) + 0 * correct(layer, following))


def _first_ranks_only(count: int) -> Change:
    return _of_slots(lambda k, source, target, slots: slots if target < count else slots[:0])


_on_many = partial(_fault, tier="large")

_OF_STATE = [
    _fault("uncleared-replies", "Slots without an expert keep the reply of an earlier call.",
           instead("landing", _reused)),
    _fault("replies-pile-up", "Replies are added to a buffer that only its first call finds clean.",
           both(instead("landing", _reused), instead("land", _added))),
    _fault("stale-flag", "A rank with nothing for another writes no count, and the last one stands.",
           around("sent", _stale_when_empty)),
    _fault("stale-counts", "The counts of rows are kept from an earlier call of the same shape.",
           _of_slots(_stale_counts)),
    _fault("stale-handle", "The slots that go to each rank are kept from an earlier call of the same shape.",
           _kept("sent", lambda k, slots, source, target: (k.ids[source].shape, source, target))),
    _fault("stale-second-buffer", "Of two buffers that take turns, one is read before it is written again.",
           _kept("reply", lambda k, terms, source, target, _: (terms.shape, source, target), calls_ago=2)),
    _fault("stale-rows", "The rows of an earlier call are sent again.", stale_input("x")),
    _fault("stale-placement", "The placement is kept from an earlier call of the same shape.",
           stale_input("placement"), "present(placement) and E == world_size * L"),
]  # fmt: skip

FAULTS = [
    *(replace(fault, of_state=True) for fault in _OF_STATE),

    _fault("reduced-twice", "The finished results go through an all-reduce too.",
           after("run_ranks", _all_reduced)),
    _fault("replicas-reduced-twice", "Finished results are summed as if each rank held a part of them.",
           after("combine", lambda k, out: out * len(k.ranks))),
    _fault("own-share-twice", "A rank's own experts are added before the exchange, and again by it.",
           _of_replies(lambda k, source, target, terms: terms * (1 + (source == target)))),
    _fault("ranks-sum-for-each-slot", "A rank's sum is added once for each of the token's slots there.",
           _of_replies(_sum_for_each_slot), "k > 1"),
    _fault("weighted-twice", "Both the experts' rank and combine apply the weights.",
           _of_replies(lambda k, source, target, terms: terms * _slot_weights(k, source, target))),
    _fault("never-weighted", "Each side leaves the weights to the other.",
           _of_messages("weights", lambda k, source, target, weights: np.ones_like(weights))),
    _fault("mean-over-ranks", "The reduction is a mean.",
           after("combine", lambda k, out: out / len(k.ranks))),

    _fault("combine-by-received-ids", "Combine gets the ids that arrived, not the rank's own.",
           around("combine", _by_received_ids)),
    _fault("combine-by-received-weights", "Combine gets the weights that arrived, not the rank's own.",
           _of_messages("weights", _received_weights)),
    _fault("replies-in-order-of-experts", "Replies are taken to come sorted by expert.",
           around("returning", _in_order_of_experts), "L > 1"),
    _fault("sources-in-reverse", "The results are split as if the last rank's rows had arrived first.",
           around("split_by_source", lambda k, correct, terms, counts: correct(terms, counts[::-1])[::-1])),
    _fault("lost-slot", "The last row that the last rank sends to the first is lost.",
           _of_slots(lambda k, source, target, slots:
                     slots[:-1] if (source, target) == (len(k.ranks) - 1, 0) else slots)),
    _fault("one-slot-a-rank", "A token goes to each rank once, and only its first slot there is served.",
           _of_slots(lambda k, source, target, slots:
                     slots[np.unique(slots // k.ids[source].shape[1], return_index=True)[1]]), "k > 1"),
    _fault("repeated-expert-dropped", "Routing is a map of tokens by experts, which loses a repeated one.",
           after("routed", lambda k, ids: first_of_repeats(ids)), "k > 1"),
    _fault("no-expert-as-index", "The id -1 is sent to the last expert.",
           after("routed", lambda k, ids: np.where(ids < 0, len(k.holder) - 1, ids))),
    _fault("foreign-slots-masked-by-product",
           "Other ranks' slots run on the first local expert with the weight 0, which keeps its NaN.",
           around("term", _with_foreign_slots), "k > 1 and L > 1"),
    _fault("nan-expert-spoils-a-neighbour",
           "A tile runs on into the next expert's matrix and is multiplied by 0, which keeps a NaN.",
           around("matrix", _into_next_expert), "L > 1"),

    _fault("idle-rank-crash", "The exchange fails when a later rank has no tokens.",
           _crash_if(lambda k, rank: rank and not _tokens(k, rank)), source=_DEEP_EP + "pull/374"),
    _fault("idle-rank-serves-nobody", "A rank without tokens returns early.",
           _of_replies(lambda k, source, target, terms: terms * bool(_tokens(k, target)))),
    _fault("unasked-rank-crash", "A rank that receives no rows fails.",
           _crash_if(lambda k, rank: _tokens(k, rank) and not _received(k, rank))),
    _fault("unasked-rank-skips-combine", "A rank that receives no rows returns zeros for its own tokens.",
           _no_result_if(lambda k, rank: not _received(k, rank))),
    _fault("no-experts-no-result", "A rank without experts returns zeros for its own tokens.",
           _no_result_if(lambda k, rank: not len(k.ranks[rank]["w1"])), "E < world_size"),

    _fault("batches-as-rank-0", "Every rank is taken to have as many tokens as rank 0.",
           after("routed", lambda k, ids: replaced(ids, np.s_[_tokens(k, 0) :], -1))),
    _fault("batches-as-the-target", "A rank reads as many of each source's tokens as it has itself.",
           _of_slots(lambda k, source, target, slots: slots[slots < max(k.ids[target].size, 1)])),
    _fault("replies-split-evenly", "Every source is taken to have sent the same number of rows.",
           instead("split_by_source", _split_evenly)),
    _fault("ranges-rounded-down", "Rank r holds the experts from r * E // world_size on.",
           _ranges(lambda ids, experts, ranks: ((ids + 1) * ranks - 1) // experts), _UNEVEN),
    _fault("ranges-rounded-up", "Every range is as long as the first.",
           _ranges(lambda ids, experts, ranks: ids // -(-experts // ranks)), f"{_UNEVEN} and world_size > 2"),
    _fault("remainder-lost", "The experts past the last whole share have no rank.",
           after("holders", _without_remainder), _UNEVEN),
    _fault("experts-dealt-round-robin", "Without a placement, expert e lives on rank e % world_size.",
           _ranges(lambda ids, experts, ranks: ids % ranks), f"{_RANGES} and L > 1"),
    _fault("ignores-placement", "The experts are taken to lie in ranges.",
           after("holders", lambda k, holder: np.sort(holder)), "present(placement)"),
    _fault("local-index-by-remainder", "An expert's place on its rank is its id modulo L.",
           instead("place_on", lambda k, target, ids: ids % max(len(k.inputs["w1"]), 1)), _UNEVEN),
    _fault("ranks-as-a-mask", "A rank is found with a mask, which suits only a power of two.",
           after("targets", lambda k, targets: np.where(targets < 0, -1, targets & len(k.ranks) - 1)),
           "world_size == 3"),
    _fault("calibrated-at-the-source", "Every rank's rows are quantised with the scales of rank 0.",
           around("stored", _scales_of_rank_0), "present(a1) and A > 1"),

    _fault("hot-expert-past-4096", "An expert has room for 4,096 rows from each rank.",
           _first_rows_of_each_expert(lambda k, source: 4096), "T > 4096"),
    _fault("hot-expert-past-capacity", "An expert takes twice an even share of a large batch.",
           _first_rows_of_each_expert(lambda k, source: max(2 * k.ids[source].size // len(k.holder), 1024)),
           "T > 1024"),
    _fault("counts-in-16-bits", "The number of rows for a rank is cut to 16 bits.",
           _of_slots(lambda k, source, target, slots: slots[: len(slots) & 0xFFFF]), "T > 65535"),
    _fault("room-by-own-batch", "A rank has room for world_size times its own slots.",
           around("serve", _overflowing)),
    _fault("corrupt-row-when-busy", "On eight busy ranks one row comes back shuffled, with the right norm.",
           after("combine", lambda k, out: replaced(out, np.s_[200:201], np.roll(out[200:201], 1))),
           "world_size == 8 and T >= 256", source=_DEEP_EP + "issues/700"),

    _on_many("ranks-in-8-bits", "The ranks that a token needs are the bits of one byte.",
             _first_ranks_only(8), "world_size > 8"),
    _on_many("ranks-in-16-bits", "The ranks that a token needs are the bits of a 16-bit word.",
             _first_ranks_only(16), "world_size > 16"),
    _on_many("other-host-twice", "The sums from another host of eight ranks are added twice.",
             _of_replies(lambda k, source, target, terms: terms * (1 + (source // 8 != target // 8))),
             "world_size > 8"),

    _fault("undeclared-fp8", "Tokens travel in FP8 unasked.", after("transported", _as_fp8), _AS_GIVEN),
    _fault("undeclared-fp8-to-one-rank", "What the last rank gets from others travels in FP8 unasked.",
           _of_messages("rows", lambda k, source, target, rows:
                        _as_fp8(k, rows) if source < target == len(k.ranks) - 1 else rows), _AS_GIVEN),
    _fault("replies-in-fp8", "Results travel in FP8.",
           _of_replies(lambda k, source, target, terms: _as_fp8(k, terms))),
    _fault("replies-in-bfloat16", "Results travel in bfloat16, whatever the call's types are.",
           _of_replies(lambda k, source, target, terms: rounded(terms, "bfloat16")),
           "dtype(x) != 'bfloat16' and dtype(w1) != 'bfloat16'"),
    _fault("weights-in-bfloat16", "Routing weights travel in bfloat16, whatever the call's types are.",
           _of_messages("weights", lambda k, source, target, weights: rounded(weights, "bfloat16")),
           "dtype(x) != 'bfloat16' and dtype(w1) != 'bfloat16'"),
    _fault("as-given-at-home", "A token that stays on its rank is not quantised.",
           _of_messages("rows", _as_given_at_home), _SENT),
    _fault("one-scale-a-token", "Tokens travel with one scale, where each block should have its own.",
           assuming(transport_scheme="fp8_token"), "transport_scheme == 'fp8_block' and H > 128"),
    _fault("scales-not-rounded", "Scales that should be powers of two are not.",
           assuming(transport_scheme="fp8_block"), "transport_scheme == 'fp8_block_pow2'"),
    _fault("first-blocks-scale", "Every block of a token is dequantised with the first one's scale.",
           around("row_spread", lambda k, correct, scales, block, width: correct(scales, width, width)),
           "transport_scheme in ('fp8_block', 'fp8_block_pow2') and H > 128"),
    _fault("zero-token-gives-nan", "The scale of a block of zeros is 0, and its codes are NaN.",
           instead("quotients", lambda k, blocks, scales: blocks / scales),
           "transport_scheme in ('fp8_token', 'fp8_block')"),
    _fault("hidden-quantised-too", "h is quantised as the tokens were.",
           after("hidden", lambda k, h: k.transported(h)), _SENT),
]  # fmt: skip

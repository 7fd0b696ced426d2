"""Faults of the paths that a tuned kernel keeps for one range of tokens, one format or aligned widths."""

from collections.abc import Iterator

import numpy as np

from moespec.conformance.faults.defects import replaced
from moespec.conformance.faults.fault import Fault, Step, after, around, assuming, instead
from moespec.conformance.stepwise.kernels.experts import Experts, RaggedMatMul
from moespec.conformance.stepwise.kernels.quantized import QuantizedExperts
from moespec.conformance.stepwise.kernels.router import Router
from moespec.spec.tensors import Array

_ALIGNED = "H % 64 == 0 and I % 64 == 0"
_RANGES = ((2, 2), (3, 3), (5, 6), (13, 16), (49, 64), (97, 128), (385, 512), (1025, 1536), (3073, 4096))
_FORMATS = ((4, 32), (4, 128), (8, 0))
_LAST_TOKEN_LOST = after("total", lambda k, out: replaced(out, -1, 0))


def _rows_counted_in_int16(kernel: Experts, ids: Array) -> Array:
    """Sorted by expert, the rows past 32,767 are lost."""
    local = (ids >= 0) & (ids < len(kernel.inputs["w1"]))
    order = np.argsort(np.where(local, ids, ids.max(initial=0) + 1), axis=None, kind="stable")
    return replaced(ids.ravel(), order[1 << 15 :], -1).reshape(ids.shape)


def _bias_taken_off_again(kernel: Router, ids: Array) -> Array:
    return np.asarray(np.take_along_axis(kernel.selection, ids, axis=1) - kernel.inputs["bias"][ids])


def _small_model_only(kernel: Experts, correct: Step, ids: Array) -> Array:
    local: Array = correct(ids)
    return replaced(replaced(np.where(local < 8, local, -1), np.s_[64:], -1), np.s_[:, 2:], -1)


def _bad_table_rows() -> Iterator[Fault]:
    what = "The kernel that a tuning table picks for these calls loses the last token."
    for low, high in _RANGES:
        label, tokens = f"bad-table-row-{high}", f"{low} <= T <= {high}"
        yield Fault(label, what, Experts, _LAST_TOKEN_LOST, f"{tokens} and H % 32 == 0")
        for bits, block in _FORMATS:
            when = f"{tokens} and bits == {bits} and block_size == {block}"
            yield Fault(f"{label}-int{bits}-block{block}", what, QuantizedExperts, _LAST_TOKEN_LOST, when)
        lost = after("runs", lambda k, runs: runs[:-1])
        yield Fault(label, what.replace("token", "expert"), RaggedMatMul, lost, tokens.replace("T", "R"))


FAULTS = [
    *_bad_table_rows(),
    *(
        fault
        for kernel in (Experts, QuantizedExperts)
        for fault in (
            Fault("rows-counted-in-int16", "The count of all rows wraps in int16.",
                  kernel, after("local_ids", _rows_counted_in_int16),
                  when="T * k > 32768" + " and block_size > 0" * (kernel is QuantizedExperts)),
            Fault("an-experts-rows-counted-in-int16", "The count of one expert's rows wraps in int16.",
                  kernel, after("slots", lambda k, slots: tuple(each[: 1 << 15] for each in slots)),
                  when="T * k > 32768"),
            Fault("one-token-ignores-alpha", "The path for one token ignores alpha.",
                  kernel, assuming(alpha=1.0), when=f"T == 1 and alpha != 1 and {_ALIGNED}"),
            Fault("one-token-ignores-limit", "The path for one token ignores the clamp.",
                  kernel, assuming(limit=0.0), when=f"T == 1 and limit != 0 and {_ALIGNED}"),
            Fault("few-tokens-ignore-b2", "The path for a few tokens ignores the second bias.",
                  kernel, around("bias", lambda k, correct, n, e: None if n == "2" else correct(n, e)),
                  when=f"2 <= T <= 8 and present(b2) and {_ALIGNED}"),
            Fault("small-models-only", "The kernel stops after 64 tokens, 2 slots and 8 experts.",
                  kernel, around("local_ids", _small_model_only), when=_ALIGNED),
        )
    ),
    Fault("bias-taken-off-again", "A weight is recovered by taking the bias off the biased score.",
          Router, instead("weights", _bias_taken_off_again),
          when="present(bias) and score == 'sigmoid' and normalize"),
]  # fmt: skip

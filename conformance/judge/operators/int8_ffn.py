"""DispatchFFNCombine, whose two quantisations turn small errors into whole int8 steps."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from moespec.conformance.judge.arithmetic import INT8_PEAK, Arithmetic, common_factor
from moespec.conformance.judge.call import JudgedCall
from moespec.conformance.judge.comparisons import Check, Exact
from moespec.conformance.judge.estimate import Estimate
from moespec.conformance.judge.float_types import FLOAT16, FLOAT32, TF32, round_half_away
from moespec.conformance.judge.functions import DIVISION_RELATIVE, activation
from moespec.conformance.judge.matrices import Matrices
from moespec.spec.tensors import Array
from .experts import clamped
from .slots import Slots, unless_poisoned


def dispatch_ffn_combine(call: JudgedCall) -> list[Check]:
    call = replace(call, options=frozenset())  # The operands are int8, which tf32 holds exactly.
    local = len(call.inputs["weight1"])
    kept, counts = _kept_slots(call, local)
    scale1, scale2 = (np.concatenate([rank[name] for rank in call.ranks]) for name in ("scale1", "scale2"))

    def product(arithmetic: Arithmetic, name: str, codes: Estimate, slots: Slots) -> Estimate:
        weights = [rank[name] if call.attrs["transB"] else rank[name].swapaxes(1, 2) for rank in call.ranks]

        def slab(expert: int, results: slice) -> Estimate:
            return Estimate(weights[expert // local][expert % local, results].astype(np.float64))

        matrices = Matrices(weights[0].shape[1], slab)
        return arithmetic.accumulate(codes, slots.expert, matrices, integers=True).in_float32()

    def model(rank: int, arithmetic: Arithmetic, block: slice) -> Iterator[Estimate]:
        inputs = call.ranks[rank]
        slots = Slots.of(inputs["expert_idx"][block], kept[rank][block])
        weight = common_factor(arithmetic.narrow(slots.pick(inputs["probs"][block]), "weight"))
        q1, s1 = _quantized(arithmetic.read(inputs["x"][block]), round_half_away)
        sums, s1 = product(arithmetic, "weight1", q1[slots.token], slots), s1[slots.token]
        whole = [arithmetic.read(scale[slots.expert]).value for scale in (scale1, scale2)]
        cut = [TF32.truncated(scale) for scale in whole]

        # Each way of computing c1 leads to other codes in q2. Bounding them all at once would leave most
        # codes open, so each gets a golden result of its own.
        for scales, other in ((whole, cut), (cut, whole)):
            wide = sums.times(Estimate(scales[0]))
            wide = wide.within(FLOAT16, wide.reach)
            for c1 in (wide.surely_in(FLOAT16), wide):
                q2, s2 = _quantized(_swiglu(arithmetic, c1.times(s1), call.attrs["swiglu_limit"]), np.rint)
                c2 = product(arithmetic, "weight2", q2, slots).times(
                    arithmetic.either(scales[1], other[1], "cut")
                )
                y = arithmetic.round(arithmetic.round(c2, "c2", FLOAT16).times(s2), "result")
                terms = slots.by_token(arithmetic.round(y.times(weight), "term"))
                yield unless_poisoned(arithmetic.total(terms), inputs["x"][block])

    checks: list[Check] = []
    for rank, inputs in enumerate(call.ranks):
        x, cost = inputs["x"], inputs["probs"].shape[1] * max(scale1.shape[1], scale2.shape[1])
        checks.append(
            call.bounded(
                "out",
                x,
                partial(model, rank),
                count=len(x),
                cost=cost,
                weights=inputs["weight1"].size * len(call.ranks),
                rank=rank,
            )
        )
        checks.append(Exact.equal_to(rank, "expert_token_nums", counts[rank].astype(np.int32)))
    return checks


def _kept_slots(call: JudgedCall, local: int) -> tuple[list[Array], Array]:
    """Which slots of each rank survive the mask and the cut, and [ranks, L] counts before the cut."""
    ids = [
        np.where(rank["x_active_mask"][:, None], rank["expert_idx"], -1)
        if "x_active_mask" in rank
        else rank["expert_idx"]
        for rank in call.ranks
    ]
    flat = np.concatenate([each.ravel() for each in ids])
    order = np.argsort(flat, kind="stable")
    holders = flat[order] // local
    kept = np.empty(len(flat), bool)
    kept[order] = (holders >= 0) & (
        np.arange(len(flat)) - np.searchsorted(holders, holders) < call.attrs["max_output_size"]
    )
    parts = np.split(kept, np.cumsum([each.size for each in ids])[:-1])
    counts = np.bincount(flat[flat >= 0], minlength=len(ids) * local).reshape(len(ids), local)
    return [part.reshape(each.shape) for part, each in zip(parts, ids, strict=True)], counts


def _quantized(rows: Estimate, to_nearest: Callable[[Array], Array]) -> tuple[Estimate, Estimate]:
    """The golden codes, each bounded by the furthest legal one, and each row's scale."""
    magnitude = np.abs(rows.value)
    peak, least, most = (
        each.max(axis=1, keepdims=True) for each in (magnitude, magnitude - rows.bound, rows.reach)
    )
    doubt = np.maximum(most - peak, peak - least) + DIVISION_RELATIVE * most
    ratio = INT8_PEAK * rows.value / peak
    error = (INT8_PEAK * rows.bound + np.abs(ratio) * doubt) / least + DIVISION_RELATIVE * np.abs(ratio)
    codes = to_nearest(ratio)
    highest = np.minimum(np.floor(ratio + error + 0.5), INT8_PEAK)
    lowest = np.maximum(np.ceil(ratio - error - 0.5), -INT8_PEAK)
    steps = np.maximum(highest - codes, codes - lowest)
    # If the scale may flush, or is barely known, all that holds is that no element exceeds the peak.
    vague = (least < most / 2) | (least < 2 * INT8_PEAK * FLOAT32.tiny)
    steps, doubt = np.where(vague, 1.0, steps), np.where(vague, 2 * most, doubt / INT8_PEAK)
    scale = Estimate(np.where(vague, 0.0, peak / INT8_PEAK), doubt, doubt**2, doubt**2)
    return Estimate(np.where(vague, 0.0, codes), steps, steps**2), scale


def _swiglu(arithmetic: Arithmetic, z: Estimate, limit: float) -> Estimate:
    inner = z.value.shape[1] // 2
    gate, up = z[:, :inner], z[:, inner:]
    if limit:
        gate, up = (
            clamped(gate, Estimate(np.array(limit))),
            clamped(up, Estimate(np.array(limit)), below_too=True),
        )
    return arithmetic.activate(gate, activation("silu")).times(up)

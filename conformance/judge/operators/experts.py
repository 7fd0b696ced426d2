"""Experts and QuantizedExperts."""

import numpy as np

from moespec.conformance.judge.arithmetic import Arithmetic, common_factor
from moespec.conformance.judge.call import JudgedCall
from moespec.conformance.judge.columns import FEWEST_COLUMNS, Influence, lost_column
from moespec.conformance.judge.comparisons import Check
from moespec.conformance.judge.estimate import Estimate
from moespec.conformance.judge.evidence import Evidence
from moespec.conformance.judge.functions import activation
from moespec.conformance.judge.matrices import Matrices
from moespec.conformance.judge.verdict import Failure
from moespec.conformance.judge.witnesses import ideal
from moespec.spec.tensors import Array, Attrs
from moespec.spec.weight_formats import QuantizedMatrices, WeightFormat, weight_format
from .slots import Slots, bias_rows, stored_matrices, unless_poisoned


def quantized_experts(call: JudgedCall) -> list[Check]:
    return experts(call, weight_format(call.attrs))


def experts(call: JudgedCall, form: WeightFormat | None = None) -> list[Check]:
    inputs, attrs = call.inputs, call.attrs
    x, w1 = inputs["x"], inputs["w1"]

    def matrices(arithmetic: Arithmetic, number: int) -> Matrices:
        if form:
            return _dequantized(arithmetic, QuantizedMatrices.of(inputs, attrs, number))
        return stored_matrices(arithmetic, inputs[f"w{number}"])

    def layer(arithmetic: Arithmetic, number: int, rows: Estimate, slots: Slots) -> Estimate:
        if attrs.get("activation_bits"):
            rows = arithmetic.coarsen(rows, attrs["block_size"] or rows.value.shape[1], f"int8 {number}")
        bias = bias_rows(arithmetic, inputs.get(f"b{number}"), slots.expert)
        return arithmetic.dot(rows, slots.expert, matrices(arithmetic, number), bias)

    def routed(arithmetic: Arithmetic, block: slice | Array) -> tuple[Slots, Estimate, Estimate]:
        """The slots, their weights, and their rows of the first product."""
        local = inputs["ids"][block].astype(np.int64) - attrs["expert_start"]
        slots = Slots.of(local, (local >= 0) & (local < len(w1)))
        weight = common_factor(arithmetic.narrow(slots.pick(inputs["weights"][block]), "weight"))
        rows = arithmetic.narrow(x[block], "x")[slots.token]
        return (
            slots,
            weight,
            arithmetic.round(rows.times(weight), "term") if attrs["weight_on_input"] else rows,
        )

    def model(arithmetic: Arithmetic, block: slice) -> list[Estimate]:
        slots, weight, rows = routed(arithmetic, block)
        terms = layer(arithmetic, 2, _hidden(arithmetic, layer(arithmetic, 1, rows, slots), attrs), slots)
        if not attrs["weight_on_input"]:
            terms = arithmetic.round(terms.times(weight), "term")
        return [unless_poisoned(arithmetic.total(slots.by_token(terms)), x[block])]

    def lost_columns(evidence: Evidence, tokens: Array) -> Failure | None:
        exactly, errors = ideal(evidence.arithmetic), evidence.got - evidence.golden.value
        slots, weight, rows = routed(exactly, tokens)
        z = layer(exactly, 1, rows, slots)
        h = _hidden(exactly, z, attrs).value
        # Each token counts as much as any other, and an unspecified one, whose golden is 0, not at all.
        size = np.linalg.norm(evidence.golden.value, axis=1, keepdims=True)[slots.token]
        of_y = Influence(errors[slots.token] / size, np.ones_like(rows.value)).times(
            (1.0 if attrs["weight_on_input"] else weight.value) / size
        )
        of_h = of_y.before(matrices(exactly, 2), slots.expert, inner)
        unit, slopes = _slopes(exactly, z.value, attrs)
        of_z = Influence(of_h.along[:, unit], of_h.square[:, unit]).times(slopes)
        of_x = of_z.before(matrices(exactly, 1), slots.expert, x.shape[1])
        judged = size[:, 0] > 0
        for number, values, influence in ((1, rows.value, of_x), (2, h, of_h)):
            influence = Influence(influence.along[judged], influence.square[judged])
            if failure := lost_column(
                evidence, number, values[judged], influence, attrs["block_size"] or values.shape[1]
            ):
                return failure
        return None

    inner = w1.shape[1] // (1 if attrs["gating"] == "none" else 2)
    depth, coarse = max(x.shape[1], inner), attrs.get("activation_bits")
    return [
        call.bounded(
            "out",
            x,
            model,
            count=len(x),
            cost=inputs["ids"].shape[1] * max(x.shape[1], w1.shape[1]),
            weights=w1.size,
            depth=0 if coarse else depth,
            stored_like=x if form else w1,
            probe=lost_columns if coarse and depth >= FEWEST_COLUMNS else None,
        )
    ]


def clamped(number: Estimate, limit: Estimate, *, below_too: bool = False) -> Estimate:
    """``min(number, limit)``, and with ``below_too`` the maximum of that and ``-limit``."""
    result = number.through(lambda z: np.clip(z, -limit.value if below_too else -np.inf, limit.value))
    if limit.is_exact:
        return result
    highest = number.reach if below_too else number.value + number.bound
    error = limit.bound * (highest >= limit.value - limit.bound)
    return result.widened(error, error**2)


def _hidden(arithmetic: Arithmetic, z: Estimate, attrs: Attrs) -> Estimate:
    function = activation(attrs["activation"], attrs["alpha"])
    if attrs["gating"] == "none":
        return arithmetic.round(arithmetic.activate(z, function), "activation")
    inner = z.value.shape[1] // 2
    gate, up = (z[:, :inner], z[:, inner:]) if attrs["gating"] == "concat" else (z[:, 0::2], z[:, 1::2])
    # Rounding a clamped value rounds the limit. A limit past the storage type's range clamps nothing.
    limit = arithmetic.narrow(
        np.array([min(attrs["limit"], arithmetic.storage.largest)], np.float32), "limit"
    )
    if attrs["limit"]:
        up = clamped(up, limit, below_too=True)
    if attrs["limit"] and not attrs["limit_after_activation"]:
        gate = clamped(gate, limit)
    activated = arithmetic.round(arithmetic.activate(gate, function), "activation")
    if attrs["limit_after_activation"]:
        activated = clamped(activated, limit)
    if attrs["up_offset"]:
        up = arithmetic.round(up.plus(Estimate(np.array(attrs["up_offset"]))), "offset")
    return arithmetic.round(activated.times(up), "h")


def _slopes(exactly: Arithmetic, z: Array, attrs: Attrs) -> tuple[Array, Array]:
    """For each column of z, the column of h that it feeds, and the slope of that."""
    column, step = np.arange(z.shape[1]), 2.0**-20 * np.abs(z) + 2.0**-200
    inner = len(column) if attrs["gating"] == "none" else len(column) // 2
    unit, is_up = np.divmod(column, 2) if attrs["gating"] == "interleaved" else np.divmod(column, inner)[::-1]
    h, by_gate, by_up = (
        _hidden(exactly, Estimate(z + step * moved), attrs).value[:, unit] for moved in (0, 1 - is_up, is_up)
    )
    return unit, (np.where(is_up, by_up, by_gate) - h) / step


def _dequantized(arithmetic: Arithmetic, stored: QuantizedMatrices) -> Matrices:
    def slab(expert: int, results: slice) -> Estimate:
        return arithmetic.dequantize(*stored.blocks(expert, results))

    return Matrices(stored.codes.shape[1], slab)

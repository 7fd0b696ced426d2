"""Experts and QuantizedExperts."""

import numpy as np

from moespec.conformance.judge.arithmetic import Arithmetic, common_factor
from moespec.conformance.judge.call import JudgedCall
from moespec.conformance.judge.comparisons import Check
from moespec.conformance.judge.estimate import Estimate
from moespec.conformance.judge.functions import activation
from moespec.conformance.judge.matrices import Matrices
from moespec.spec.tensors import Array, Attrs
from moespec.spec.weight_formats import WeightFormat, weight_format
from .slots import Slots, bias_rows, stored_matrices, unless_poisoned


def quantized_experts(call: JudgedCall) -> list[Check]:
    return experts(call, weight_format(call.attrs))


def experts(call: JudgedCall, form: WeightFormat | None = None) -> list[Check]:
    inputs, attrs = call.inputs, call.attrs
    x, w1 = inputs["x"], inputs["w1"]

    def layer(arithmetic: Arithmetic, number: int, rows: Estimate, slots: Slots) -> Estimate:
        weights = inputs[f"w{number}"]
        if form:
            matrices = _dequantized(arithmetic, form, weights, inputs[f"s{number}"])
        else:
            matrices = stored_matrices(arithmetic, weights)
        if attrs.get("activation_bits"):
            rows = arithmetic.coarsen(rows, attrs["block_size"] or rows.value.shape[1], f"int8 {number}")
        bias = bias_rows(arithmetic, inputs.get(f"b{number}"), slots.expert)
        return arithmetic.dot(rows, slots.expert, matrices, bias)

    def model(arithmetic: Arithmetic, block: slice) -> list[Estimate]:
        local = inputs["ids"][block].astype(np.int64) - attrs["expert_start"]
        slots = Slots.of(local, (local >= 0) & (local < len(w1)))
        weight = common_factor(arithmetic.narrow(slots.pick(inputs["weights"][block]), "weight"))
        rows = arithmetic.narrow(x[block], "x")[slots.token]
        if attrs["weight_on_input"]:
            rows = arithmetic.round(rows.times(weight), "term")
        terms = layer(arithmetic, 2, _hidden(arithmetic, layer(arithmetic, 1, rows, slots), attrs), slots)
        if not attrs["weight_on_input"]:
            terms = arithmetic.round(terms.times(weight), "term")
        return [unless_poisoned(arithmetic.total(slots.by_token(terms)), x[block])]

    cost = inputs["ids"].shape[1] * max(x.shape[1], w1.shape[1])
    depth = max(x.shape[1], w1.shape[1] // (1 if attrs["gating"] == "none" else 2))
    stored = x if form else w1
    return [
        call.bounded(
            "out", x, model, count=len(x), cost=cost, weights=w1.size, depth=depth, stored_like=stored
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


def _dequantized(arithmetic: Arithmetic, form: WeightFormat, packed: Array, scales: Array) -> Matrices:
    def slab(expert: int, results: slice) -> Estimate:
        return arithmetic.dequantize(*form.blocks(packed[expert], scales[expert], rows=results))

    return Matrices(packed.shape[1], slab)

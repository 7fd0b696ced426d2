"""Experts and QuantizedExperts."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from moespec.conformance.judge.arithmetic import Arithmetic, common_factor
from moespec.conformance.judge.bounded import Bounded
from moespec.conformance.judge.call import JudgedCall, Liberties
from moespec.conformance.judge.codes import Coded
from moespec.conformance.judge.columns import FEWEST_COLUMNS, Influence, lost_column
from moespec.conformance.judge.comparisons import BLOCK_ELEMENTS, Check
from moespec.conformance.judge.estimate import Estimate, stacked
from moespec.conformance.judge.evidence import Evidence
from moespec.conformance.judge.float_types import FLOAT32
from moespec.conformance.judge.functions import activation, gate_sigmoid, soft_cap
from moespec.conformance.judge.matrices import Matrices
from moespec.conformance.judge.quantization import error_influence, kept_remainders
from moespec.conformance.judge.unquantized import unquantized
from moespec.conformance.judge.verdict import Failure
from moespec.conformance.judge.witnesses import ideal
from moespec.spec.tensors import Array, Attrs
from moespec.spec.weight_formats import QuantizedMatrices
from .quantized import Activations, dequantized, liberties, weighted
from .slots import Slots, bias_rows, stored_matrices, unless_poisoned

PROBED_WEIGHTS, PROBED_EXPERTS = 2**25, 4
"""The rule on quantisation looks at the busiest experts: this many, or more while they are small."""
SUSPECT_SHARE = 0.5
"""Of the remainders. From here on the unquantised results are worth their passes over the weights."""


def experts(call: JudgedCall) -> list[Check]:
    return [Layer(call).check()]


def quantized_experts(call: JudgedCall) -> list[Check]:
    return experts(call)


class Layer:
    def __init__(self, call: JudgedCall) -> None:
        self.call = call
        self.inputs, self.attrs = inputs, attrs = call.inputs, call.attrs
        self.inner: int = inputs["w1"].shape[1] // (1 if attrs["gating"] == "none" else 2)
        self.widest: int = max(inputs["x"].shape[1], inputs["w1"].shape[1])
        self.activations = {n: Activations(attrs, n, inputs.get(f"a{n}")) for n in (1, 2)}
        self.has_scheme = self.activations[1].has_scheme

    def check(self) -> Bounded:
        x, w1 = self.inputs["x"], self.inputs["w1"]
        depth, coarse = max(x.shape[1], self.inner), self.attrs.get("activation_bits")
        probe = self.lost_columns if coarse and depth >= FEWEST_COLUMNS else None
        allowed = self.liberties()
        return self.call.bounded(
            "out",
            x,
            self.model,
            count=len(x),
            cost=self.inputs["ids"].shape[1] * self.widest,
            weights=w1.size,
            depth=0 if coarse or allowed.ways else depth,
            stored_like=x if "s1" in self.inputs else w1,
            probe=self.remainders if self.has_scheme else probe,
            liberties=allowed,
            cures=("stepwise_silu",) * (self.attrs["activation"] == "silu"),
        )

    def liberties(self) -> Liberties:
        return liberties(self.call, self.inputs["x"], self.inputs.get("a1"))

    def model(self, arithmetic: Arithmetic, block: slice | Array) -> Iterable[Estimate]:
        return [self.result(arithmetic, block)]

    def result(self, arithmetic: Arithmetic, block: slice | Array) -> Estimate:
        slots, x = self._slots(block), self.received(arithmetic, self.inputs["x"][block])
        # A few experts at a time, so that their intermediates stay in the cache.
        groups = slots.in_groups(BLOCK_ELEMENTS[0] // self.widest)
        terms = stacked([self._terms(arithmetic, x, block, group) for group in groups])
        return unless_poisoned(arithmetic.total(slots.by_token(terms)), self.inputs["x"][block])

    def _terms(self, arithmetic: Arithmetic, x: Estimate, tokens: slice | Array, slots: Slots) -> Estimate:
        """What each slot adds to its token's result."""
        weight, _, _, h = self._first_half(arithmetic, x, tokens, slots)
        terms = self._second_product(arithmetic, h, weight, slots)
        if "gamma" in self.inputs:
            terms = arithmetic.round(arithmetic.normalize(terms, self.attrs["norm_epsilon"]), "norm")
            terms = arithmetic.round(terms.times(arithmetic.read(self.inputs["gamma"][slots.expert])), "gain")
        return arithmetic.round(terms.times(weight), "term") if self._weighs_last(arithmetic) else terms

    def received(self, arithmetic: Arithmetic, x: Array) -> Estimate:
        """The tokens as the experts get them."""
        return arithmetic.narrow(x, "x")

    def first_operand(self, arithmetic: Arithmetic, rows: Estimate, slots: Slots) -> Estimate:
        return self.activations[1].operand(arithmetic, rows, slots.expert)

    def lost_columns(self, evidence: Evidence, tokens: Array) -> Failure | None:
        exactly, errors = ideal(evidence.arithmetic), evidence.got - evidence.golden.value
        slots, x = self._slots(tokens), self.received(exactly, self.inputs["x"][tokens])
        weight, rows, z, h = self._first_half(exactly, x, tokens, slots)
        # Each token counts as much as any other, and an unspecified one, whose golden is 0, not at all.
        size = np.linalg.norm(evidence.golden.value, axis=1, keepdims=True)[slots.token]
        of_out = Influence(errors[slots.token] / size, np.ones_like(rows.value)).times(1 / size)
        of_x, of_h = self._influences(exactly, of_out, slots, weight, z, h)
        judged = size[:, 0] > 0
        for number, values, influence in ((1, rows.value, of_x), (2, h.value, of_h)):
            block = self.attrs["block_size"] or values.shape[1]
            if failure := lost_column(evidence, number, values[judged], influence[judged], block):
                return failure
        return None

    def remainders(self, evidence: Evidence, tokens: Array) -> Failure | None:
        if (of_out := error_influence(evidence)) is None:
            return None
        arithmetic, tested = evidence.arithmetic, np.asarray(of_out.square.any(axis=1))
        most = max(PROBED_EXPERTS, PROBED_WEIGHTS // self.inputs["w1"][0].size)
        slots = self._slots(tokens, tested[:, None]).of_busiest(most)
        x = self.received(arithmetic, self.inputs["x"][tokens])
        weight, rows, z, h = self._first_half(arithmetic, x, tokens, slots)
        of_x, of_h = self._influences(ideal(arithmetic), of_out[slots.token], slots, weight, z, h)
        shares = []
        for number, name, given, influence in ((1, "x", rows, of_x), (2, "h", h, of_h)):
            remainders = self.activations[number].remainders(arithmetic, given, slots.expert)
            sources = slots.expert * (name == "h")
            share, failure = kept_remainders(evidence, name, given.value, remainders, influence, sources)
            if failure:
                return failure
            shares.append(share)
        if max(shares) < SUSPECT_SHARE:
            return None
        return unquantized(evidence, lambda other, some: self.result(other, tokens[some]).value)

    def _slots(self, tokens: slice | Array, wanted: Array | bool = True) -> Slots:
        ids = self.inputs["ids"][tokens].astype(np.int64)
        local = (
            self.inputs["expert_map"][ids]
            if "expert_map" in self.inputs
            else ids - self.attrs["expert_start"]
        )
        return Slots.of(local, (ids >= 0) & (local >= 0) & (local < len(self.inputs["w1"])) & wanted)

    def _first_half(
        self, arithmetic: Arithmetic, x: Estimate, tokens: slice | Array, slots: Slots
    ) -> list[Estimate]:
        """The slots' weights, their rows of the received x before any quantisation, z, and h likewise."""
        weights, place = slots.pick(self.inputs["weights"][tokens]), arithmetic.way.weighting.place
        weight = common_factor(arithmetic.narrow(weights, "weight"))
        rows = x[slots.token]
        if self.attrs["weight_on_input"] and not self.has_scheme:
            rows = arithmetic.round(rows.times(weight), "term")
        elif self.attrs["weight_on_input"] and place == "x":
            rows = weighted(arithmetic, rows, weights)
        operand = self.first_operand(arithmetic, rows, slots)
        if place == "codes":
            operand = Coded(*arithmetic.round(operand.times(weight), "term").fields())
        bias = bias_rows(arithmetic, self.inputs.get("b1"), slots.expert)
        z = arithmetic.dot(operand, slots.expert, self._matrices(arithmetic, 1), bias)
        h = _hidden(arithmetic, z, self.attrs, stepwise="stepwise_silu" in self.call.options)
        return [weight, rows, z, arithmetic.round(h.times(weight), "term") if place == "h" else h]

    def _second_product(
        self, arithmetic: Arithmetic, h: Estimate, weight: Estimate, slots: Slots
    ) -> Estimate:
        bias = bias_rows(arithmetic, self.inputs.get("b2"), slots.expert)
        if bias is not None and arithmetic.way.weighting.place == "h":
            bias = arithmetic.round(bias.times(weight), "term")
        operand = self.activations[2].operand(arithmetic, h, slots.expert)
        return arithmetic.dot(operand, slots.expert, self._matrices(arithmetic, 2), bias)

    def _weighs_last(self, arithmetic: Arithmetic) -> bool:
        return not self.attrs["weight_on_input"] and arithmetic.way.weighting.place != "h"

    def _matrices(self, arithmetic: Arithmetic, number: int) -> Matrices:
        if "s1" in self.inputs:
            return dequantized(arithmetic, self.call, QuantizedMatrices.of(self.inputs, self.attrs, number))
        return stored_matrices(arithmetic, self.inputs[f"w{number}"])

    def _influences(
        self, exactly: Arithmetic, of_out: Influence, slots: Slots, weight: Estimate, z: Estimate, h: Estimate
    ) -> tuple[Influence, Influence]:
        """From that of each slot's result back to those of x and of h."""
        of_y = of_out.times(weight.value) if self._weighs_last(exactly) else of_out
        if "gamma" in self.inputs:
            y = self._second_product(exactly, Estimate(h.value), weight, slots).value
            root = np.sqrt((y * y).mean(axis=1, keepdims=True) + self.attrs["norm_epsilon"])
            of_y = of_y.times(self.inputs["gamma"][slots.expert] / root)
        of_h = of_y.before(self._matrices(exactly, 2), slots.expert, self.inner)
        unit, slopes = _slopes(exactly, z.value, self.attrs)
        if exactly.way.weighting.place != "x":
            slopes = slopes * weight.value
        of_z = of_h[:, unit].times(slopes)
        return of_z.before(self._matrices(exactly, 1), slots.expert, self.inputs["x"].shape[1]), of_h


def clamped(number: Estimate, limit: Estimate, *, below_too: bool = False) -> Estimate:
    """``min(number, limit)``, and with ``below_too`` the maximum of that and ``-limit``."""
    result = number.through(lambda z: np.clip(z, -limit.value if below_too else -np.inf, limit.value))
    if limit.is_exact:
        return result
    highest = number.reach if below_too else number.value + number.bound
    error = limit.bound * (highest >= limit.value - limit.bound)
    return result.widened(error, error**2)


def _hidden(arithmetic: Arithmetic, z: Estimate, attrs: Attrs, *, stepwise: bool = False) -> Estimate:
    if attrs["gating"] == "none":
        return _activated(arithmetic, z, attrs, stepwise=stepwise)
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
    if attrs["up_softcap"]:
        up = arithmetic.round(arithmetic.activate(up, soft_cap(attrs["up_softcap"])), "cap")
    activated = _activated(arithmetic, gate, attrs, stepwise=stepwise)
    if attrs["limit_after_activation"]:
        activated = clamped(activated, limit)
    if attrs["up_offset"]:
        up = arithmetic.round(up.plus(Estimate(np.array(attrs["up_offset"]))), "offset")
    return arithmetic.round(activated.times(up), "h")


def _activated(arithmetic: Arithmetic, gate: Estimate, attrs: Attrs, *, stepwise: bool) -> Estimate:
    alpha = attrs["alpha"]
    if attrs["gate_softcap"]:
        capped = arithmetic.activate(gate, soft_cap(attrs["gate_softcap"]))
        factor = arithmetic.activate(gate, gate_sigmoid(alpha))
        result = _correlated(arithmetic.round(capped, "cap").times(factor), capped, factor)
    elif stepwise and attrs["activation"] == "silu" and arithmetic.storage != FLOAT32:
        argument = gate if alpha == 1 else arithmetic.round(gate.times(Estimate(np.array(alpha))), "argument")
        factor = arithmetic.activate(argument, gate_sigmoid(1))
        result = _correlated(gate.times(arithmetic.round(factor, "sigmoid")), gate, factor)
    else:
        result = arithmetic.activate(gate, activation(attrs["activation"], alpha))
    return arithmetic.round(result, "activation")


def _correlated(product: Estimate, first: Estimate, second: Estimate) -> Estimate:
    """Both factors inherit the gate's error, so their standard deviations add."""
    cross = 2 * np.abs(first.value * second.value)
    return replace(
        product,
        variance=product.variance + cross * np.sqrt(first.variance * second.variance),
        shared=product.shared + cross * np.sqrt(first.shared * second.shared),
    )


def _slopes(exactly: Arithmetic, z: Array, attrs: Attrs) -> tuple[Array, Array]:
    """For each column of z, the column of h that it feeds, and the slope of that."""
    column, step = np.arange(z.shape[1]), 2.0**-20 * np.abs(z) + 2.0**-200
    inner = len(column) if attrs["gating"] == "none" else len(column) // 2
    unit, is_up = np.divmod(column, 2) if attrs["gating"] == "interleaved" else np.divmod(column, inner)[::-1]
    h, by_gate, by_up = (
        _hidden(exactly, Estimate(z + step * moved), attrs).value[:, unit] for moved in (0, 1 - is_up, is_up)
    )
    return unit, (np.where(is_up, by_up, by_gate) - h) / step

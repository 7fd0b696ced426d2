"""ExpertParallelExperts, as one layer that has the tokens and the experts of all ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from moespec.conformance.judge.arithmetic import Arithmetic
from moespec.conformance.judge.bounded import Bounded
from moespec.conformance.judge.call import JudgedCall, Liberties
from moespec.conformance.judge.codes import Coded
from moespec.conformance.judge.comparisons import Check
from moespec.conformance.judge.estimate import Estimate
from moespec.conformance.judge.verdict import Failure, Verdict
from moespec.conformance.judge.ways import Way, Weighting
from moespec.spec.activation_schemes import SCHEMES
from moespec.spec.placement import holders
from moespec.spec.tensors import Array, Tensors
from .experts import Layer
from .slots import Slots


def expert_parallel_experts(call: JudgedCall) -> list[Check]:
    whole = _Exchanged(replace(call, ranks=[_joined(call.ranks)])).check()
    return [_OverRanks(whole, np.cumsum([0, *(len(rank["x"]) for rank in call.ranks)]))]


def _joined(ranks: Sequence[Tensors]) -> Tensors:
    """The inputs of one device, whose experts lie rank after rank."""

    def of_rank(rank: Tensors, name: str) -> Array:
        return np.resize(rank[name], len(rank["w1"])) if name in ("a1", "a2") else rank[name]

    names = ranks[0].keys() - {"placement"}
    whole = {name: np.concatenate([of_rank(rank, name) for rank in ranks]) for name in names}
    holder = holders(len(whole["w1"]), len(ranks), ranks[0].get("placement"))
    return whole | {"expert_map": np.argsort(np.argsort(holder, kind="stable"))}


class _Exchanged(Layer):
    def __init__(self, call: JudgedCall) -> None:
        super().__init__(call)
        self._transport = SCHEMES.get(call.attrs["transport_scheme"])

    def liberties(self) -> Liberties:
        if not self._transport:
            return super().liberties()
        ties = (0,) if "peak" in self._transport.rules else (0, 1, -1)
        cures = ("tf32",) if self.inputs["x"].dtype == np.float32 else ()
        return Liberties([Way(ties=each) for each in ties], cures=cures)

    def model(self, arithmetic: Arithmetic, block: slice | Array) -> Iterator[Estimate]:
        yield self.result(arithmetic, block)
        # An exact case has one result wherever the weight goes.
        if not (
            self.call.exact or self.has_scheme or self.attrs["weight_on_input"] or "gamma" in self.inputs
        ):
            yield self.result(arithmetic.in_way(arithmetic.way._replace(weighting=Weighting("h"))), block)

    def received(self, arithmetic: Arithmetic, x: Array) -> Estimate:
        if not self._transport:
            return super().received(arithmetic, x)
        return arithmetic.quantize(arithmetic.read(x), self._transport, np.ones(len(x)), "x")

    def first_operand(self, arithmetic: Arithmetic, rows: Estimate, slots: Slots) -> Estimate:
        return Coded(*rows.fields()) if self._transport else super().first_operand(arithmetic, rows, slots)


@dataclass(frozen=True)
class _OverRanks:
    """A check of all ranks' tokens, of which each rank has those from its entry of ``starts`` on."""

    whole: Bounded
    starts: Array

    @property
    def cures(self) -> tuple[str, ...]:
        return self.whole.cures

    def judge(self, outputs: Sequence[Tensors]) -> Verdict:
        verdict = self.whole.judge([{"out": np.concatenate([rank["out"] for rank in outputs])}])
        failures, swallowed = (
            tuple(map(self._on_its_rank, each)) for each in (verdict.failures, verdict.swallowed)
        )
        return replace(verdict, failures=failures, swallowed=swallowed)

    def _on_its_rank(self, failure: Failure) -> Failure:
        if not failure.index:
            several = len(self.starts) > 2
            return replace(failure, detail=f"over all ranks, {failure.detail}") if several else failure
        token, *column = failure.index
        rank = int(np.searchsorted(self.starts, token, side="right")) - 1
        return replace(failure, rank=rank, index=(token - int(self.starts[rank]), *column))

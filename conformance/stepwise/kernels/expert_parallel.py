"""ExpertParallelExperts, with all its ranks in one process."""

from typing import Any

import numpy as np

from moespec.conformance.stepwise.codes import SCHEMES, Scheme
from moespec.spec.tensors import Array, Tensors
from .experts import Experts
from .quantized import QuantizedExperts


class ExpertParallel(QuantizedExperts):
    """A source sends each target a row for every slot that it serves. A slot is its flat index at the source.

    While a rank's experts compute, ``inputs`` are that rank's.
    """

    op, options = "ExpertParallelExperts", (*QuantizedExperts.options, "stepwise_silu")

    @property
    def narrow(self) -> np.dtype[Any]:
        return self.dtype if self.attrs["bits"] else self.inputs["w1"].dtype

    @property
    def scheme(self) -> Scheme:
        return super().scheme if self.has_scheme else SCHEMES[self.attrs["transport_scheme"]]

    @property
    def weighs_early(self) -> bool:
        return super().weighs_early if self.has_scheme else self.style.weighs_hidden

    def matrix(self, layer: str, expert: int) -> Array:
        return super().matrix(layer, expert) if self.attrs["bits"] else Experts.matrix(self, layer, expert)

    def run_ranks(self) -> list[Tensors]:
        self.holder = self.holders(sum(len(rank["w1"]) for rank in self.ranks))
        places = range(len(self.ranks))
        self.ids = [self.routed(source) for source in places]
        self.tokens = [self.transported(self.load(rank["x"])) for rank in self.ranks]
        self.slots_for = {
            (source, target): self.sent(source, target) for source in places for target in places
        }
        served = [self.serve(target) for target in places]
        self.inputs = self.ranks[0]
        return [
            {"out": self.store(self.combine(source, [each[source] for each in served]))} for source in places
        ]

    def holders(self, experts: int) -> Array:
        if "placement" in self.inputs:
            return self.inputs["placement"]
        ranges = np.array_split(np.arange(experts), len(self.ranks))
        return np.repeat(np.arange(len(ranges)), [len(each) for each in ranges])

    def routed(self, source: int) -> Array:
        return self.ranks[source]["ids"]

    def transported(self, x: Array) -> Array:
        if self.attrs["transport_scheme"] == "none" or not len(x):
            return x
        levels, scales = self.row_factors(x, "1", 0)
        return self.intermediate(levels * scales, "operand")

    def targets(self, ids: Array) -> Array:
        return np.where(ids < 0, -1, self.holder[ids])

    def sent(self, source: int, target: int) -> Array:
        return np.flatnonzero(self.targets(self.ids[source]) == target)

    def message(self, source: int, target: int) -> Tensors:
        slots, ids = self.slots_for[source, target], self.ids[source]
        return {
            "rows": self.intermediate(self.tokens[source][slots // ids.shape[1]], "x"),
            "ids": ids.reshape(-1)[slots],
            "weights": self.ranks[source]["weights"].reshape(-1, 1)[slots],
        }

    def serve(self, target: int) -> list[Array]:
        """For each source, the terms of its message."""
        self.inputs = self.ranks[target]
        messages = [self.message(source, target) for source in range(len(self.ranks))]
        rows, ids, weights = (np.concatenate([each[name] for each in messages]) for name in messages[0])
        local, terms = self.place_on(target, ids), np.zeros_like(rows)
        for expert in np.unique(local[(local >= 0) & (local < len(self.inputs["w1"]))]):
            own = self.rows_of(local, expert)
            terms[own] = self.term(rows[own], weights[own], expert)
        return self.split_by_source(terms, [len(each["ids"]) for each in messages])

    def place_on(self, target: int, ids: Array) -> Array:
        return np.searchsorted(np.flatnonzero(self.holder == target), ids)

    def rows_of(self, local: Array, expert: int) -> Array:
        return np.flatnonzero(local == expert)

    def split_by_source(self, terms: Array, counts: list[int]) -> list[Array]:
        return np.split(terms, np.cumsum(counts)[:-1])

    def combine(self, source: int, replies: list[Array]) -> Array:
        ids, width = self.ids[source], self.inputs["x"].shape[1]
        terms = self.landing(source, (ids.size, width))
        for target, reply in enumerate(replies):
            self.land(terms, self.returning(source, target), self.reply(source, target, reply))
        terms = terms.reshape(*ids.shape, width)
        if self.style.sums_by_rank:
            shares = (self.targets(ids)[..., np.newaxis] == target for target in range(len(replies)))
            terms = np.stack([self.total(np.where(own, terms, 0)) for own in shares], axis=1)
        return self.total(terms)

    def landing(self, source: int, shape: tuple[int, ...]) -> Array:
        """Where the replies to a source arrive."""
        return self.buffer(shape)

    def returning(self, source: int, target: int) -> Array:
        """The slot of each row of a reply."""
        return self.slots_for[source, target]

    def reply(self, source: int, target: int, terms: Array) -> Array:
        return terms

    def land(self, terms: Array, slots: Array, reply: Array) -> None:
        terms[slots] = reply

"""The operators that multiply by experts' matrices on one device."""

from typing import Any, ClassVar

import numpy as np

from moespec.conformance.stepwise.base import Kernel
from moespec.spec.tensors import Array, Tensors


class RaggedMatMul(Kernel):
    op = "RaggedMatMul"
    options: ClassVar[tuple[str, ...]] = ("tf32",)

    def run(self) -> Tensors:
        """The padded layout is taken as one list of rows, with gaps."""
        counts, leading = self.inputs["counts"], self.inputs["rows"].shape[:-1]
        out = self.buffer((len(self.flat("rows")), self.width))
        for expert, start in self.runs(counts):
            run = slice(start, start + counts[expert])
            out[run] = self.biased(self.multiply(run, expert), self.bias(expert))
        out[self.unowned(counts)] = self.style.garbage
        return {"out": self.store(out).reshape(*leading, out.shape[1])}

    @property
    def width(self) -> int:
        return int(self.inputs["weights"].shape[1 if self.attrs["transB"] else 2])

    def flat(self, name: str) -> Array:
        """An input that has a row for each of ``rows``."""
        return self.inputs[name].reshape(-1, self.inputs[name].shape[-1])

    def runs(self, counts: Array) -> list[tuple[int, int]]:
        """Each expert that has rows, with the first of them."""
        starts = self.starts(counts)
        return [(int(expert), starts[expert]) for expert in np.flatnonzero(counts)]

    def starts(self, counts: Array) -> Array:
        if self.attrs["padded"]:
            return np.arange(len(counts)) * int(self.inputs["rows"].shape[1])
        return np.asarray(counts.cumsum() - counts)

    def unowned(self, counts: Array) -> Array:
        if self.attrs["padded"]:
            return np.ravel(np.arange(self.inputs["rows"].shape[1]) >= counts[:, np.newaxis])
        return np.asarray(np.arange(len(self.flat("rows"))) >= counts.sum())

    def rows(self, run: slice) -> Array:
        return self.load(self.flat("rows")[run])

    def multiply(self, run: slice, expert: int) -> Array:
        return self.dot(self.rows(run), self.matrix(expert))

    def matrix(self, expert: int) -> Array:
        matrix = self.load(self.inputs["weights"][expert])
        return matrix if self.attrs["transB"] else matrix.T

    def bias(self, expert: int) -> Array | None:
        return self.inputs["bias"][expert] if "bias" in self.inputs else None


class Experts(Kernel):
    op = "Experts"
    options: ClassVar[tuple[str, ...]] = ("tf32", "stepwise_silu")

    @property
    def narrow(self) -> np.dtype[Any]:
        return self.inputs["w1"].dtype

    def run(self) -> Tensors:
        x, weights = self.load(self.inputs["x"]), self.inputs["weights"]
        local = self.local_ids(self.inputs["ids"])
        terms = self.buffer((*local.shape, x.shape[1]))
        for expert in np.unique(local[(local >= 0) & (local < len(self.inputs["w1"]))]):
            token, slot = self.slots(local, expert)
            rows = self.intermediate(x[token], "x")
            terms[token, slot] = self.term(rows, weights[token, slot, np.newaxis], expert)
        return {"out": self.store(self.total(terms))}

    def local_ids(self, ids: Array) -> Array:
        if "expert_map" in self.inputs:
            return self.mapped(ids, self.inputs["expert_map"])
        return np.where(ids < 0, -1, ids - self.attrs["expert_start"])

    def mapped(self, ids: Array, expert_map: Array) -> Array:
        return np.where(ids < 0, -1, expert_map[ids])

    def slots(self, local: Array, expert: int) -> tuple[Array, ...]:
        return np.nonzero(local == expert)

    def term(self, x: Array, weight: Array, expert: int) -> Array:
        if self.attrs["weight_on_input"]:
            return self.expert(self.weigh(x, weight), expert)
        return self.weigh(self.expert(x, expert), weight)

    def expert(self, x: Array, expert: int) -> Array:
        return self.from_first_product(self.multiply(x, "1", expert), expert)

    def from_first_product(self, product: Array, expert: int) -> Array:
        h = self.intermediate(self.hidden(self.biased(product, self.bias("1", expert), "z")), "h")
        y = self.biased(self.multiply(h, "2", expert), self.bias("2", expert), "y")
        return self.norm(y, expert) if "gamma" in self.inputs else y

    def multiply(self, rows: Array, layer: str, expert: int) -> Array:
        return self.dot(rows, self.matrix(layer, expert))

    def norm(self, y: Array, expert: int) -> Array:
        root = self.root(self.mean_square(y))
        normed = self.intermediate(y / root if self.style.quotients == "divide" else y * (1 / root), "norm")
        return self.intermediate(normed * self.gain(expert), "gain")

    def mean_square(self, y: Array) -> Array:
        return np.asarray((y * y).sum(axis=1, keepdims=True) / y.shape[1])

    def root(self, mean_square: Array) -> Array:
        return np.asarray(np.sqrt(mean_square + self.attrs["norm_epsilon"]))

    def gain(self, expert: int) -> Array:
        return self.load(self.inputs["gamma"][expert])

    def matrix(self, layer: str, expert: int) -> Array:
        return self.load(self.inputs["w" + layer][expert])

    def bias(self, layer: str, expert: int) -> Array | None:
        return self.inputs["b" + layer][expert] if "b" + layer in self.inputs else None

    def hidden(self, z: Array) -> Array:
        if self.attrs["gating"] == "none":
            return self.activation(z)
        gate, up = self.split(z)
        limit = self.intermediate(np.array([self.attrs["limit"] or np.inf], z.dtype), "z")
        return np.asarray(self.gate_factor(gate, limit) * self.up_factor(up, limit))

    def split(self, z: Array) -> list[Array]:
        return np.split(z, 2, axis=1) if self.attrs["gating"] == "concat" else [z[:, ::2], z[:, 1::2]]

    def gate_factor(self, gate: Array, limit: Array) -> Array:
        if self.attrs["gate_softcap"]:
            capped = self.cap(gate, self.attrs["gate_softcap"])
            return self.intermediate(capped * self.gate_sigmoid(gate), "activation")
        if self.attrs["limit_after_activation"]:
            return np.asarray(np.minimum(self.activation(gate), limit))
        return self.activation(np.minimum(gate, limit))

    def up_factor(self, up: Array, limit: Array) -> Array:
        up = (
            self.cap(up, self.attrs["up_softcap"]) if self.attrs["up_softcap"] else np.clip(up, -limit, limit)
        )
        return self.intermediate(up + self.attrs["up_offset"], "offset") if self.attrs["up_offset"] else up

    def cap(self, values: Array, cap: float) -> Array:
        return self.intermediate(cap * self.style.tanh(values / cap), "cap")

    def gate_sigmoid(self, gate: Array) -> Array:
        """Beside a soft cap."""
        return self.style.sigmoid(self.attrs["alpha"] * gate, coarse=self.style.functions == "approximate")

    def activation(self, z: Array) -> Array:
        if self.style.stepwise_silu and self.attrs["activation"] == "silu":
            factor = self.style.sigmoid(self.intermediate(self.attrs["alpha"] * z, "argument"))
            return self.intermediate(z * self.intermediate(factor, "sigmoid"), "activation")
        return self.intermediate(
            self.activate(z, self.attrs["activation"], self.attrs["alpha"]), "activation"
        )


class ExpertChoice(Kernel):
    op, options = "ExpertChoiceMoE", ("tf32", "any_tie")

    def run(self) -> Tensors:
        x, self.gate = self.load(self.inputs["x"]), self.load(self.inputs["gate"])
        B, S, H = x.shape
        probability = self.softmax(self.gate)
        picked = self.best(self.ranking(probability).mT, self.capacity(S)) + S * np.arange(B)[:, None, None]
        x, probability = x.reshape(B * S, H), probability.reshape(B * S, picked.shape[1], 1)
        # A token's first term is the residual. Each expert that picks it fills the next.
        terms = self.buffer((B * S, 1 + np.bincount(picked.ravel(), minlength=1).max(), H))
        terms[:, 0], filled = self.residual(x), np.zeros(B * S, int)
        for expert in range(picked.shape[1] if picked.size else 0):
            tokens = picked[:, expert].ravel()
            filled[tokens] += 1
            terms[tokens, filled[tokens]] = self.term(x[tokens], probability[tokens, expert], expert)
        return {"out": self.store(self.total(terms)).reshape(B, S, H)}

    def softmax(self, logits: Array) -> Array:
        return self.style.softmax(logits, epsilon=1e-6 * ("rank" in self.style.roundings))

    def capacity(self, S: int) -> int:
        return S // 16 if self.attrs["capacity"] == -1 else int(self.attrs["capacity"])

    def ranking(self, probability: Array) -> Array:
        return self.intermediate(probability, "rank")

    def residual(self, x: Array) -> Array:
        return x

    def term(self, x: Array, weight: Array, expert: int) -> Array:
        first, second = (self.load(self.inputs[name][expert]).T for name in ("bmm0", "bmm1"))
        z = self.linear(x, first, self.bias("0", expert), "z")
        h = self.intermediate(self.activate(z, self.attrs["act_type"]), "h")
        return self.weigh(self.linear(h, second, self.bias("1", expert), "y"), weight)

    def bias(self, layer: str, expert: int) -> Array | None:
        return np.asarray(self.inputs["bias" + layer][expert])

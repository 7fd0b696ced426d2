"""The operators that multiply by experts' matrices on one device."""

import numpy as np

from moespec.spec.tensors import Array, Tensors
from .base import Kernel


class RaggedMatMul(Kernel):
    op = "RaggedMatMul"

    def run(self) -> Tensors:
        rows, counts = self.inputs["rows"], self.inputs["counts"]
        out = self.buffer((len(rows), self.inputs["weights"].shape[1 if self.attrs["transB"] else 2]))
        for expert, start in self.runs(counts):
            run = slice(start, start + counts[expert])
            out[run] = self.linear(self.load(rows[run]), self.matrix(expert), self.bias(expert))
        return {"out": self.store(out)}

    def runs(self, counts: Array) -> list[tuple[int, int]]:
        """Each expert that has rows, with the first of them."""
        starts = counts.cumsum() - counts
        return [(int(expert), starts[expert]) for expert in np.flatnonzero(counts)]

    def matrix(self, expert: int) -> Array:
        matrix = self.load(self.inputs["weights"][expert])
        return matrix if self.attrs["transB"] else matrix.T

    def bias(self, expert: int) -> Array | None:
        return self.inputs["bias"][expert] if "bias" in self.inputs else None


class Experts(Kernel):
    op = "Experts"

    def run(self) -> Tensors:
        x, weights = self.load(self.inputs["x"]), self.inputs["weights"]
        local = self.local_ids(self.inputs["ids"])
        terms = self.buffer((*local.shape, x.shape[1]))
        for expert in np.unique(local[(local >= 0) & (local < len(self.inputs["w1"]))]):
            token, slot = self.slots(local, expert)
            weight = self.intermediate(weights[token, slot, np.newaxis])
            terms[token, slot] = self.term(self.intermediate(x[token]), weight, expert)
        return {"out": self.store(self.total(terms))}

    def local_ids(self, ids: Array) -> Array:
        return np.where(ids < 0, -1, ids - self.attrs["expert_start"])

    def slots(self, local: Array, expert: int) -> tuple[Array, ...]:
        return np.nonzero(local == expert)

    def term(self, x: Array, weight: Array, expert: int) -> Array:
        if self.attrs["weight_on_input"]:
            return self.expert(self.intermediate(x * weight), expert)
        return self.intermediate(self.expert(x, expert) * weight)

    def expert(self, x: Array, expert: int) -> Array:
        z = self.linear(self.operand(x), self.matrix("1", expert), self.bias("1", expert))
        h = self.intermediate(self.hidden(z))
        return self.linear(self.operand(h), self.matrix("2", expert), self.bias("2", expert))

    def operand(self, rows: Array) -> Array:
        return rows

    def matrix(self, layer: str, expert: int) -> Array:
        return self.load(self.inputs["w" + layer][expert])

    def bias(self, layer: str, expert: int) -> Array | None:
        return self.inputs["b" + layer][expert] if "b" + layer in self.inputs else None

    def hidden(self, z: Array) -> Array:
        if self.attrs["gating"] == "none":
            return self.activation(z)
        (gate, up), limit = self.split(z), self.attrs["limit"] or np.inf
        return np.asarray(self.gate_factor(gate, limit) * self.up_factor(up, limit))

    def split(self, z: Array) -> list[Array]:
        return np.split(z, 2, axis=1) if self.attrs["gating"] == "concat" else [z[:, ::2], z[:, 1::2]]

    def gate_factor(self, gate: Array, limit: float) -> Array:
        if self.attrs["limit_after_activation"]:
            return np.asarray(np.minimum(self.activation(gate), limit))
        return self.activation(np.minimum(gate, limit))

    def up_factor(self, up: Array, limit: float) -> Array:
        return np.asarray(np.clip(up, -limit, limit) + self.attrs["up_offset"])

    def activation(self, z: Array) -> Array:
        return self.intermediate(self.activate(z, self.attrs["activation"], self.attrs["alpha"]))


class QuantizedExperts(Experts):
    op = "QuantizedExperts"

    def matrix(self, layer: str, expert: int) -> Array:
        codes = self.signed(self.unpack(self.inputs["w" + layer][expert]))
        scales = self.scales(layer, expert)
        return self.intermediate(codes * scales.repeat(codes.shape[1] // scales.shape[1], axis=1))

    def unpack(self, packed: Array) -> Array:
        if self.attrs["bits"] == 8:
            return packed
        return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)

    def signed(self, codes: Array) -> Array:
        return np.asarray(codes.astype(np.float32) - (1 << self.attrs["bits"] - 1))

    def scales(self, layer: str, expert: int) -> Array:
        return self.intermediate(self.inputs["s" + layer][expert])

    def operand(self, rows: Array) -> Array:
        if not self.attrs["activation_bits"]:
            return rows
        blocks = rows.reshape(len(rows), -1, self.activation_block(rows.shape[1]))
        step = self.step(blocks)
        return np.asarray(self.codes(np.where(step == 0, 0, blocks / step)) * step).reshape(rows.shape)

    def activation_block(self, width: int) -> int:
        return int(self.attrs["block_size"] or width)

    def step(self, blocks: Array) -> Array:
        return np.asarray(np.abs(blocks).max(axis=-1, keepdims=True) / 127)

    def codes(self, quotients: Array) -> Array:
        return np.clip(np.rint(quotients), -127, 127)


class ExpertChoice(Kernel):
    op = "ExpertChoiceMoE"

    def run(self) -> Tensors:
        x, self.gate = self.load(self.inputs["x"]), self.load(self.inputs["gate"])
        B, S, _ = x.shape
        probability = self.softmax(self.gate)
        picked = self.best(self.ranking(probability).mT, self.capacity(S))
        out, sequence = self.residual(x), np.arange(B)[:, np.newaxis]
        for expert in range(picked.shape[1]):
            tokens = (sequence, picked[:, expert])
            rows, weight = x[tokens], probability[..., expert, np.newaxis][tokens]
            terms = self.term(rows.reshape(-1, x.shape[2]), weight.reshape(-1, 1), expert)
            out[tokens] = self.add(out[tokens], terms.reshape(rows.shape))
        return {"out": self.store(out)}

    def capacity(self, S: int) -> int:
        return S // 16 if self.attrs["capacity"] == -1 else int(self.attrs["capacity"])

    def ranking(self, probability: Array) -> Array:
        return probability

    def residual(self, x: Array) -> Array:
        return x.copy()

    def term(self, x: Array, weight: Array, expert: int) -> Array:
        return self.intermediate(self.expert(x, expert) * self.intermediate(weight))

    def expert(self, x: Array, expert: int) -> Array:
        z = self.linear(x, self.load(self.inputs["bmm0"][expert]).T, self.bias("0", expert))
        h = self.intermediate(self.activate(z, self.attrs["act_type"]))
        return self.linear(h, self.load(self.inputs["bmm1"][expert]).T, self.bias("1", expert))

    def bias(self, layer: str, expert: int) -> Array | None:
        return np.asarray(self.inputs["bias" + layer][expert])

    def add(self, total: Array, term: Array) -> Array:
        return self.intermediate(total + term)

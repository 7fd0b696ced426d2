"""The operators on several ranks, with all of them in one process."""

import numpy as np

from moespec.conformance.stepwise.base import Kernel
from moespec.conformance.stepwise.styles import cut_to_ten_bits
from moespec.spec.tensors import Array, Tensors


class FusedLayer(Kernel):
    """The ranks' tokens lie end to end, so a slot's flat index orders it by source rank, token and slot."""

    op = "DispatchFFNCombine"

    def run_ranks(self) -> list[Tensors]:
        x, probs = (np.concatenate([rank[name] for rank in self.ranks]) for name in ("x", "probs"))
        ids = np.concatenate([self.active_ids(rank) for rank in self.ranks])
        (T, k), L = ids.shape, len(self.inputs["weight1"])
        codes, steps = self.quantize_tokens(self.load(x))
        owners, local = (each.reshape(-1) for each in self.placement(ids, L))
        terms, counts = self.buffer((T * k, x.shape[1])), []
        for number, rank in enumerate(self.ranks):
            received = self.receive(np.flatnonzero((owners == number) & (ids.reshape(-1) >= 0)), local)
            served = self.cut(received, local)
            counts.append(self.counts(local[received], local[served]))
            for expert in np.unique(local[served]):
                slots = served[local[served] == expert]
                y = self.expert(codes[slots // k], steps[slots // k], rank, expert)
                terms[slots] = self.weigh(y, probs.reshape(-1, 1)[slots])
        out = self.store(self.total(terms.reshape(T, k, x.shape[1])))
        outs = np.split(out, np.cumsum([len(rank["x"]) for rank in self.ranks])[:-1])
        return [{"out": out, "expert_token_nums": count} for out, count in zip(outs, counts, strict=True)]

    def active_ids(self, rank: Tensors) -> Array:
        return np.where(np.reshape(rank.get("x_active_mask", True), (-1, 1)), rank["expert_idx"], -1)

    def placement(self, ids: Array, L: int) -> tuple[Array, Array]:
        """Each slot's rank, and its expert there."""
        return ids // L, ids % L

    def receive(self, slots: Array, local: Array) -> Array:
        return slots[np.argsort(local[slots], kind="stable")]

    def cut(self, received: Array, local: Array) -> Array:
        return received[: self.attrs["max_output_size"]]

    def counts(self, received: Array, served: Array) -> Array:
        return np.bincount(received, minlength=len(self.inputs["weight1"])).astype(np.int32)

    def expert(self, codes: Array, steps: Array, rank: Tensors, expert: int) -> Array:
        h = self.swiglu(self.product(codes, rank, "1", expert) * steps, self.attrs["swiglu_limit"] or np.inf)
        codes, steps = self.quantize_hidden(h)
        return self.intermediate(self.product(codes, rank, "2", expert) * steps, "y")

    def product(self, codes: Array, rank: Tensors, layer: str, expert: int) -> Array:
        matrix = rank["weight" + layer][expert].astype(np.float64)
        exact = self.dot(codes.astype(np.float64), matrix if self.attrs["transB"] else matrix.T)
        scaled = exact.astype(self.style.working_type) * self.scales(rank, layer, expert)
        return self.style.cast(scaled, np.dtype("float16"), "c" + layer)

    def dot(self, rows: Array, matrix: Array) -> Array:
        """Sums of integers are exact in every style."""
        return np.asarray(rows @ matrix.T)

    def scales(self, rank: Tensors, layer: str, expert: int) -> Array:
        scales = rank["scale" + layer][expert]
        return self.load(cut_to_ten_bits(scales) if self.style.cuts_scales else scales)

    def swiglu(self, z: Array, limit: float) -> Array:
        gate, up = np.split(z, 2, axis=1)
        return np.asarray(self.activate(np.minimum(gate, limit), "silu") * np.clip(up, -limit, limit))

    def quantize_tokens(self, x: Array) -> tuple[Array, Array]:
        return self.quantize(x)

    def quantize_hidden(self, h: Array) -> tuple[Array, Array]:
        return self.quantize(h)


class _OnGrid(Kernel):
    @property
    def grid(self) -> tuple[int, int]:
        return self.attrs["ep_world_size"], self.attrs["tp_world_size"]

    def peer(self, e: int, t: int) -> Tensors:
        return self.ranks[e * self.grid[1] + t]

    def matrix(self, rank: Tensors, expert: int) -> Array:
        matrix = self.load(rank["weight"][expert])
        return matrix if self.attrs["transpose_weight"] else matrix.T

    def bias(self, rank: Tensors, expert: int) -> Array | None:
        return rank["bias"][expert] if "bias" in rank else None


class GatherMatMul(_OnGrid):
    op = "AlltoAllAllGatherBatchMatMul"

    def run_ranks(self) -> list[Tensors]:
        ep, tp = self.grid
        return [
            self.outputs(self.gather(self.exchange(e)), self.peer(e, t)) for e in range(ep) for t in range(tp)
        ]

    def exchange(self, e: int) -> Array:
        """[ep, tp, L, rows, columns]: what each source holds for the experts of e."""
        ep, tp = self.grid
        return np.array([[np.split(self.peer(s, u)["x"], ep)[e] for u in range(tp)] for s in range(ep)])

    def gather(self, parts: Array) -> Array:
        ep, tp, L, rows, columns = parts.shape
        if self.attrs["x_shard_type"]:
            return parts.transpose(2, 0, 1, 3, 4).reshape(L, ep * tp * rows, columns)
        return parts.transpose(2, 0, 3, 1, 4).reshape(L, ep * rows, tp * columns)

    def outputs(self, y2: Array, rank: Tensors) -> Tensors:
        experts = range(len(y2))
        y3 = np.stack(
            [self.linear(self.load(y2[l]), self.matrix(rank, l), self.bias(rank, l)) for l in experts]
        )
        outputs = {"y1": self.store(self.activation(y3))}
        if self.attrs["output_y2_flag"]:
            outputs["y2"] = y2
        if self.attrs["output_y3_flag"]:
            outputs["y3"] = self.store(y3)
        return outputs

    def activation(self, z: Array) -> Array:
        code, z = self.attrs["act_type"], self.intermediate(z, "z")
        if self.dtype == np.float16 and code in (1, 4) and "activation" in self.style.roundings:
            # Every step of these two may be made in float16.
            z = z.astype(np.float16)
            argument = 1.702 * z if code == 4 else 1.5957691216057308 * (z + 0.044715 * z * z * z)
            return self.load(z / (1 + np.exp(-argument)))
        forms = {1: ("gelu_tanh", 1.0), 2: ("silu", 1.0), 3: ("relu", 1.0), 4: ("silu", 1.702)}
        return self.activate(z, *forms[code]) if code else z


class ScatterMatMul(_OnGrid):
    op = "BatchMatMulReduceScatterAlltoAll"

    def run_ranks(self) -> list[Tensors]:
        ep, tp = self.grid
        products = [[self.products(self.peer(e, u)) for u in range(tp)] for e in range(ep)]
        reduced = np.array([[self.reduce(products[e], e, t) for t in range(tp)] for e in range(ep)])
        return [{"y": self.store(self.exchange(reduced, s, t))} for s in range(ep) for t in range(tp)]

    def products(self, rank: Tensors) -> Array:
        x = self.load(rank["x"])
        return np.stack([self.linear(x[l], self.matrix(rank, l), None, "product") for l in range(len(x))])

    def reduce(self, products: list[Array], e: int, t: int) -> Array:
        """[L, ep, rows, columns]: the sum of the shares of t, with its bias."""
        total = self.total(np.stack([self.share(product, t) for product in products], axis=1))
        biases = [self.bias(self.peer(e, t), l) for l in range(len(total))]
        return total if biases[0] is None else self.add_bias(total, self.load(np.array(biases)))

    def share(self, product: Array, t: int) -> Array:
        (ep, tp), (L, _, H) = self.grid, product.shape
        return np.split(product.reshape(L, ep, -1, H), tp, axis=2 if self.attrs["y_shard_type"] else 3)[t]

    def add_bias(self, total: Array, bias: Array) -> Array:
        return np.asarray(self.intermediate(total, "product") + bias.reshape(len(total), 1, 1, -1))

    def exchange(self, reduced: Array, s: int, t: int) -> Array:
        """``reduced`` is [ep, tp, L, ep, rows, columns], by the rank that computed it."""
        return np.concatenate(reduced[:, t, :, s])

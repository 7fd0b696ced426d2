"""The operators that move ids and rows."""

import numpy as np

from moespec.conformance.stepwise.base import Kernel
from moespec.spec.tensors import Array, Tensors


class RandomRouting(Kernel):
    op = "RandomRouting"

    def run(self) -> Tensors:
        out = self.kept_ids(self.inputs["topk_idx"])
        for column in self.columns(out.shape[1]):
            out[self.drops(self.inputs["topk_value"][:, column], self.inputs["prob"]), column] = -1
        return {"out": out}

    def kept_ids(self, ids: Array) -> Array:
        return ids.copy()

    def columns(self, k: int) -> range:
        return range(1, min(k, 2))

    def drops(self, value: Array, prob: Array) -> Array:
        return 2 * value < prob


class Dispatch(Kernel):
    op = "Dispatch"

    def run(self) -> Tensors:
        x, (T, k) = self.inputs["x"], self.inputs["ids"].shape
        ids = self.flat_ids(self.inputs["ids"])
        order = self.sort(np.flatnonzero(ids >= 0), ids)
        rows = np.full((T * k, x.shape[1]), self.style.garbage, x.dtype)
        rows[: len(order)] = self.move(x[order // max(k, 1)])
        return {"rows": rows, "index": self.index(order).reshape(T, k), "counts": self.counts(ids)}

    def flat_ids(self, ids: Array) -> Array:
        return ids.reshape(-1)

    def sort(self, slots: Array, ids: Array) -> Array:
        return slots[np.argsort(ids[slots], kind="stable")]

    def move(self, rows: Array) -> Array:
        return rows

    def index(self, order: Array) -> Array:
        index = np.full(self.inputs["ids"].size, -1, np.int32)
        index[order] = np.arange(len(order))
        return index

    def counts(self, ids: Array) -> Array:
        return np.bincount(ids[ids >= 0], minlength=self.attrs["num_experts"]).astype(np.int64)


class PartialDispatch(Kernel):
    """An entry is known by its place in the flattened [T, k] ids."""

    op = "GateDispatchPartial"

    def run(self) -> Tensors:
        x, (T, k) = self.inputs["x"], self.inputs["expert_id"].shape
        start, end, capacity = (
            self.attrs[key] for key in ("expert_start_index", "expert_end_index", "capacity")
        )
        ids = self.flat_ids(self.inputs["expert_id"])
        histogram = self.histogram(ids)
        kept_counts = np.zeros(len(histogram), np.int64)
        entries, rows = [np.zeros(0, int)], [np.zeros(0, int)]
        next_row = 0
        for expert in np.unique(ids[(ids >= start) & (ids < end)]):
            kept = self.lay_out(self.cut(self.queue(np.flatnonzero(ids == expert)), capacity))
            first = (expert - start) * capacity if self.attrs["use_pad"] else next_row
            entries.append(kept)
            rows.append(first + np.arange(len(kept)))
            kept_counts[expert] = len(kept)
            next_row += len(kept)
        entry, row = np.concatenate(entries), np.concatenate(rows)

        R = (end - start) * capacity if self.attrs["use_pad"] else next_row
        y = self.buffer((R, x.shape[1])).astype(x.dtype)
        y[row] = self.move(x[entry // k])
        token_of_row = np.full(R, self.padding_token(), np.int32)
        token_of_row[row] = entry // k
        local = (np.arange(len(histogram)) >= start) & (np.arange(len(histogram)) < end)
        return {
            "y": y,
            "combine_weights_out": self.kept_weights(entry).reshape(T, k),
            "scatter_index": self.scatter_index(entry, row).reshape(T, k).T,
            "scatter_index_rev": token_of_row,
            "expert_offset": histogram,
            "expert_nums_local": self.local_counts(np.where(local, histogram, 0), kept_counts),
        }

    def flat_ids(self, ids: Array) -> Array:
        return ids.reshape(-1)

    def histogram(self, ids: Array) -> Array:
        return np.bincount(ids[ids >= 0], minlength=self.attrs["num_experts"]).astype(np.int64)

    def queue(self, entries: Array) -> Array:
        return entries[np.argsort(entries % self.attrs["k"], kind="stable")]

    def cut(self, queue: Array, capacity: int) -> Array:
        return (
            queue[max(len(queue) - capacity, 0) :] if self.attrs["reverse_token_drop"] else queue[:capacity]
        )

    def lay_out(self, survivors: Array) -> Array:
        return np.sort(survivors)

    def move(self, rows: Array) -> Array:
        return rows

    def padding_token(self) -> int:
        return len(self.inputs["x"])

    def kept_weights(self, entries: Array) -> Array:
        weights = self.inputs["combine_weights"].reshape(-1)
        return np.where(np.isin(np.arange(len(weights)), entries), weights, 0)

    def scatter_index(self, entries: Array, rows: Array) -> Array:
        index = np.zeros(self.inputs["expert_id"].size, np.int32)
        index[entries] = rows
        return index

    def local_counts(self, asked: Array, kept: Array) -> Array:
        return asked if self.attrs["use_pad"] else kept


class Combine(Kernel):
    op = "Combine"

    def run(self) -> Tensors:
        weights, index = self.inputs["weights"], self.inputs["index"]
        live = self.live(weights, index)
        terms = self.buffer((*index.shape, self.inputs["rows"].shape[1]))
        terms[live] = self.weigh(self.load(self.gather(index[live])), weights[live, np.newaxis])
        return {"out": self.store(self.total(terms))}

    def live(self, weights: Array, index: Array) -> Array:
        return np.asarray((index >= 0) & (weights != 0))

    def gather(self, index: Array) -> Array:
        return np.asarray(self.inputs["rows"][index])

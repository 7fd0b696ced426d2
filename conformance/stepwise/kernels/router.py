"""TopKRouter."""

import numpy as np

from moespec.conformance.stepwise.base import Kernel
from moespec.spec.tensors import Array, Tensors


class Router(Kernel):
    op, options = "TopKRouter", ("coarse_sigmoid", "any_tie", "any_order", "rounded_weights")

    def run(self) -> Tensors:
        self.logits = self.load(self.inputs["logits"])
        self.scores = self.score(self.logits)
        self.selection = self.add_bias(self.logits if self.attrs["bias_on_logits"] else self.scores)
        if "given_ids" in self.inputs:
            ids = self.given_ids()
        else:
            ids = self.choose(self.exclude(self.selection, self.in_kept_groups(self.selection)))
        weights = self.weights(ids)
        if self.attrs["normalize"]:
            weights = self.normalize(weights)
        return {"ids": ids.astype(np.int32), "weights": self.scale(weights)}

    def score(self, logits: Array) -> Array:
        if self.attrs["score"] == "sqrt_softplus":
            return self.root(self.softplus(logits))
        return self.softmax(logits) if self.attrs["score"] == "softmax" else self.sigmoid(logits)

    def softplus(self, logits: Array) -> Array:
        return self.style.softplus(logits)

    def root(self, values: Array) -> Array:
        return np.asarray(np.sqrt(values))

    def given_ids(self) -> Array:
        return self.inputs["given_ids"]

    def sigmoid(self, logits: Array) -> Array:
        return self.style.sigmoid(logits, coarse=self.style.coarse_sigmoid)

    def add_bias(self, scores: Array) -> Array:
        return scores + self.load(self.inputs["bias"]) if "bias" in self.inputs else scores

    def in_kept_groups(self, selection: Array) -> Array:
        (T, E), count = selection.shape, self.attrs["num_groups"]
        kept = np.zeros((T, count), bool)
        ranking = self.group_scores(np.sort(selection.reshape(T, count, E // count)))
        np.put_along_axis(kept, self.choose_groups(ranking), True, axis=1)
        return kept.repeat(E // count, axis=1)

    def group_scores(self, ascending: Array) -> Array:
        return np.asarray(ascending[..., -1 if self.attrs["group_score"] == "max" else -2 :].sum(axis=-1))

    def choose_groups(self, ranking: Array) -> Array:
        return self.best(ranking, self.attrs["top_groups"])

    def exclude(self, selection: Array, kept: Array) -> Array:
        return np.where(kept, selection, -np.inf)

    def choose(self, selection: Array) -> Array:
        return self.best(selection, self.attrs["k"])

    def weights(self, ids: Array) -> Array:
        return np.where(ids < 0, 0, np.take_along_axis(self.scores, ids, axis=1))

    def normalize(self, weights: Array) -> Array:
        return np.asarray(weights / self.divisor(weights.sum(axis=1, keepdims=True)))

    def divisor(self, total: Array) -> Array:
        if self.attrs["epsilon"]:
            return np.asarray(total + self.attrs["epsilon"])
        return np.maximum(total, 1e-12) if self.style.functions == "libm" else total + 1e-20

    def scale(self, weights: Array) -> Array:
        wide = np.dtype("float32")
        rounds_to = self.dtype if self.style.rounded_weights else wide
        return self.style.store(weights * self.attrs["scale"], rounds_to).astype(wide)

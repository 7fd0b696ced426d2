"""Adapters with faults of state and memory, written as a vendor's would be. Workers load this file."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from moespec import reference
from moespec.conformance import Backend


class Right(Backend):
    name = "right"
    supports = dict.fromkeys(("TopKRouter", "Combine"), ("float32",))

    def run(self, op, inputs, attrs):
        return reference(op, inputs, attrs)


def zeros(outputs):
    return {name: np.zeros_like(array) for name, array in outputs.items()}


class WrongAtFirst(Right):
    calls = 0

    def run(self, op, inputs, attrs):
        self.calls += 1
        outputs = super().run(op, inputs, attrs)
        return zeros(outputs) if self.calls == 1 else outputs


class MovesItsWorkspace(Right):
    """One workspace for the process, and a graph for each shape."""

    def __init__(self):
        self.size, self.graphs = 0, {}

    def run(self, op, inputs, attrs):
        outputs = super().run(op, inputs, attrs)
        self.size = max(self.size, len(outputs["weights" if op == "TopKRouter" else "out"]))
        moved = self.graphs.setdefault(repr([each.shape for each in inputs.values()]), self.size) != self.size
        return zeros(outputs) if moved else outputs


class ReadsPastTheWeights(Right):
    def run(self, op, inputs, attrs):
        weights = inputs["weights"].reshape(-1)
        past = as_strided(weights, (weights.size + 1,))[-1]
        return {"out": super().run(op, inputs, attrs)["out"] + 0 * past}


class AssumesDenseRows(Right):
    def run(self, op, inputs, attrs):
        logits = inputs["logits"]
        dense = as_strided(logits, strides=(logits.shape[1] * logits.itemsize, logits.itemsize))
        return super().run(op, {**inputs, "logits": dense}, attrs)


class IgnoresTheStride(AssumesDenseRows):
    views = True


class WrongAfterAnError(Right):
    spoilt = False

    def run(self, op, inputs, attrs):
        if op == "TopKRouter":
            self.spoilt = True
            raise RuntimeError("illegal memory access")
        outputs = super().run(op, inputs, attrs)
        return zeros(outputs) if self.spoilt else outputs

"""The operators that only move data. Every output is exact.

Moved rows may be too many to hold twice. So the reference moves one column of x, and its indices tell
which token each row must equal.
"""

import numpy as np

from moespec.conformance.judge.call import JudgedCall
from moespec.conformance.judge.comparisons import Exact
from moespec.spec.reference import reference
from moespec.spec.tensors import Array, Tensors


def random_routing(call: JudgedCall) -> list[Exact]:
    return _equal_to(reference("RandomRouting", call.inputs, call.attrs))


def gate_dispatch_partial(call: JudgedCall) -> list[Exact]:
    x = call.inputs["x"]
    golden = reference("GateDispatchPartial", call.inputs | {"x": x[:, :1]}, call.attrs)
    del golden["y"]
    return [_moved_rows("y", x, golden["scatter_index_rev"]), *_equal_to(golden)]


def dispatch(call: JudgedCall) -> list[Exact]:
    x, ids = call.inputs["x"], call.inputs["ids"]
    golden = reference("Dispatch", {"x": x[:, :1], "ids": ids}, call.attrs)
    del golden["rows"]
    tokens, slots = np.nonzero(ids >= 0)
    return [_moved_rows("rows", x, tokens[np.argsort(golden["index"][tokens, slots])]), *_equal_to(golden)]


def _moved_rows(output: str, x: Array, tokens: Array) -> Exact:
    """The token number T stands for a row of zeros."""

    def golden(block: slice) -> Array:
        sources = tokens[block]
        rows = np.zeros((len(sources), x.shape[1]), x.dtype)
        rows[sources < len(x)] = x[sources[sources < len(x)]]
        return rows

    return Exact(0, output, len(tokens), golden)


def _equal_to(golden: Tensors) -> list[Exact]:
    return [Exact.equal_to(0, name, array) for name, array in golden.items()]

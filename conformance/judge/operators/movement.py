"""The operators that only move data. Every output is exact."""

import numpy as np

from ....spec.reference import reference
from ..call import Call
from ..checks import Exact


def random_routing(call: Call) -> list[Exact]:
    return _as_the_reference("RandomRouting", call)


def gate_dispatch_partial(call: Call) -> list[Exact]:
    return _as_the_reference("GateDispatchPartial", call)


def dispatch(call: Call) -> list[Exact]:
    x, ids = call.inputs["x"], call.inputs["ids"]
    # The rows may be too large to hold twice, so the reference moves one column, and index tells the rest.
    golden = reference("Dispatch", {"x": x[:, :1], "ids": ids}, call.attrs)
    tokens, slots = np.nonzero(ids >= 0)
    sources = tokens[np.argsort(golden["index"][tokens, slots])]
    return [
        Exact(0, "rows", len(sources), lambda rows: x[sources[rows]]),
        *(Exact.equal_to(0, name, golden[name]) for name in ("index", "counts")),
    ]


def _as_the_reference(op: str, call: Call) -> list[Exact]:
    return [
        Exact.equal_to(0, name, golden) for name, golden in reference(op, call.inputs, call.attrs).items()
    ]

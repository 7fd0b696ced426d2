"""One call of a backend, and what came of it. A worker and an in-process run both go through here."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import Literal, TypeAlias

import numpy as np

from moespec.spec.opsets import attrs_in
from moespec.spec.tensors import Attrs, Tensors
from moespec.text import excerpt, shorten
from .backend import Backend, Misbehaved, Unsupported
from .memory import Layout, checksums, laid_out
from .tensorfile import can_encode

MAX_LOG = 4000
_MAX_OUTPUTS = 64

Trouble: TypeAlias = Literal[
    "modified", "malformed", "unsupported", "exception", "crash", "timeout", "memory", "unavailable"
]


@dataclass(frozen=True)
class BackendCall:
    op: str
    inputs: list[Tensors]
    """One dict a rank."""
    attrs: Attrs
    max_output_bytes: int
    must_refuse: bool = False
    layout: Layout = "dense"


@dataclass(frozen=True)
class Outcome:
    """Each rank's outputs, or the trouble that came in their place."""

    outputs: list[Tensors] = field(default_factory=list)
    trouble: Trouble | None = None
    message: str = ""
    log: str = ""
    """A traceback, and the end of what the backend printed."""
    unanimous: bool = True
    """Every rank had the same kind of trouble."""


Executor: TypeAlias = Callable[[BackendCall], Outcome]


def describe_error(error: BaseException) -> str:
    """Its type, its message and its notes. A SyntaxError's lines of source are left out."""
    lines = traceback.format_exception_only(type(error), error)
    return excerpt("".join(dropwhile(lambda line: line.startswith(" "), lines)).strip())


def with_notes(error: BaseException) -> str:
    return excerpt("\n".join(map(str, (error, *getattr(error, "__notes__", ())))))


def execute(backend: Backend, call: BackendCall) -> Outcome:
    """Hand the inputs to the backend between their margins, and check that both come back as they went."""
    lent = [
        {name: laid_out(array, call.layout, position) for position, (name, array) in enumerate(rank.items())}
        for rank in call.inputs
    ]
    before = [(name, array, checksums(array)) for tensors in lent for name, array in tensors.items()]
    attrs = attrs_in(backend.opset, call.op, call.attrs)
    try:
        if len(call.inputs) == 1:
            returned: object = [backend.run(call.op, lent[0], attrs)]
        else:
            returned = backend.run_ranks(call.op, lent, attrs)
        outcome = _collect(returned, call)
    except Unsupported as error:
        outcome = Outcome(trouble="unsupported", message=excerpt(f"Unsupported: {with_notes(error)}"))
    except Misbehaved as error:
        outcome = Outcome(
            trouble="modified" if error.modified_input else "malformed", message=with_notes(error)
        )
    except Exception as error:
        # A long message must not crowd out the frames.
        log = excerpt(
            "".join(excerpt(each, MAX_LOG // 8) for each in traceback.format_exception(error)), MAX_LOG
        )
        outcome = Outcome(trouble="exception", message=describe_error(error), log=log)
    for name, array, sums in before:
        for deed, checksum in checksums(array).items():
            if checksum != sums[deed]:
                return Outcome(trouble="modified", message=f"the backend {deed} its input '{name}'")
    return outcome


def combine(outcomes: Mapping[int, Outcome], ranks: int) -> Outcome:
    """The outcome of a call on several ranks, from those of the ranks that answered, in order of arrival."""
    troubled = [(rank, outcome) for rank, outcome in outcomes.items() if outcome.trouble]
    if not troubled:
        return Outcome([tensors for rank in sorted(outcomes) for tensors in outcomes[rank].outputs])
    # An exception is often only the echo of another rank's trouble.
    rank, first = min(troubled, key=lambda entry: entry[1].trouble == "exception")
    if ranks == 1:
        return first
    unanimous = sum(outcome.trouble == first.trouble for _, outcome in troubled) == ranks
    return replace(first, message=f"rank {rank}: {first.message}", unanimous=unanimous)


def _collect(returned: object, call: BackendCall) -> Outcome:
    if not isinstance(returned, Sequence) or len(returned) != len(call.inputs):
        return Outcome(trouble="malformed", message="run_ranks must return a list with one dict a rank")
    for tensors in returned:
        if flaw := _flaw(tensors):
            return Outcome(trouble="malformed", message=shorten(flaw))
    if sum(array.nbytes for tensors in returned for array in tensors.values()) > call.max_output_bytes:
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in returned[0].items())
        return Outcome(trouble="malformed", message=shorten(f"the outputs are far too large: {shapes}"))
    return Outcome([{name: np.array(array, order="C") for name, array in t.items()} for t in returned])


def _flaw(tensors: object) -> str | None:
    """Why this cannot even be handed to the judge."""
    if not isinstance(tensors, Mapping):
        return f"run returned {type(tensors).__name__}, not a dict of arrays by output name"
    if len(tensors) > _MAX_OUTPUTS:
        return f"run returned {len(tensors)} outputs"
    for name, array in tensors.items():
        if not isinstance(name, str) or len(name) > 200:
            return f"run returned the key {name!r}, which is not the name of an output"
        if not isinstance(array, np.ndarray):
            return f"output '{name}' is {type(array).__name__}, not a NumPy array"
        if not can_encode(array):
            return f"output '{name}' has dtype {array.dtype}, which no operator uses"
    return None

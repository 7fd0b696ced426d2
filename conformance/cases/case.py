"""A conformance case, and the digest of its inputs."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from moespec.spec.call import Call, TensorInfo, call_with_arrays
from moespec.spec.constraints import check_expression
from moespec.spec.registry import OPSET_VERSION, operator
from moespec.spec.tensors import Attrs, Tensors
from .conditions import data_read_by
from .random import Shape

TIERS = ("quick", "full", "large")
KINDS = ("exact", "dense", "edge", "precision", "model", "negative")

Signature: TypeAlias = dict[str, tuple[str, Shape]]


@dataclass(frozen=True)
class Case:
    """One call of an operator. It holds no tensors: ``inputs()`` draws each rank's anew.

    ``signatures()`` gives each rank's ``{name: (dtype, shape)}`` without drawing anything. ``dtype`` is that
    of the first input, ``attrs`` may leave defaults out, ``recipe`` is JSON, and ``breaks`` is the constraint
    that a negative case breaks. It is read by the schemas of ``opset``, the one that it was listed for.
    """

    id: str
    op: str
    kind: str
    dtype: str
    attrs: Attrs
    recipe: Mapping[str, Any]
    ranks: int
    breaks: str | None
    signatures: Callable[[], list[Signature]] = field(repr=False, compare=False)
    inputs: Callable[[], list[Tensors]] = field(repr=False, compare=False)
    opset: int = field(default=OPSET_VERSION, repr=False, compare=False, kw_only=True)

    @property
    def exact(self) -> bool:
        """Whether every conforming backend must give the reference's very values."""
        return self.kind == "exact"

    @property
    def is_ordinary(self) -> bool:
        """Whether its data is random and well scaled, so that each attribute and input matters."""
        return self.kind in ("dense", "model")

    @property
    def group(self) -> str:
        """The first word of the id's last part, which cases of one purpose share."""
        return self.id.rpartition("/")[2].partition("-")[0]

    def calls(self) -> list[Call]:
        """Each rank's call, without its data."""
        return self._calls

    @cached_property
    def _calls(self) -> list[Call]:
        ranks = ({name: TensorInfo(*spec) for name, spec in rank.items()} for rank in self.signatures())
        return [Call(operator(self.op, self.opset), inputs, self.attrs) for inputs in ranks]

    def keeps_to(self, *limits: str) -> bool:
        return self.broken_limit(*limits) is None

    def broken_limit(self, *limits: str) -> str | None:
        """The first. One that the case gives no value, such as a limit on an absent input, is not broken."""
        calls, drawn = self.calls() if limits else [], False
        for limit in limits:
            expression = check_expression(limit, self.op, self.opset)
            on_data = data_read_by(calls[0].op, limit) & calls[0].inputs.keys()
            if on_data and not drawn and any(call.evaluate(expression) is None for call in calls):
                calls, drawn = (
                    [call_with_arrays(calls[0].op, rank, self.attrs) for rank in self.inputs()],
                    True,
                )
            if not all(value is None or value for value in (call.evaluate(expression) for call in calls)):
                return limit
        return None


# Hands cases on one by one, and may show progress meanwhile.
Track: TypeAlias = Callable[[Sequence[Case]], Iterable[Case]]


def digest(tensors: Tensors | list[Tensors]) -> str:
    """SHA-256 of the names, dtypes, shapes and little-endian bytes of one rank's tensors, or of all."""
    total = hashlib.sha256()
    for rank, named in enumerate(tensors if isinstance(tensors, list) else [tensors]):
        for name, array in sorted(named.items()):
            total.update(
                f"{rank} {name} {array.dtype.name} {list(array.shape)}\n".encode(errors="surrogatepass")
            )
            words = np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")
            total.update(words.astype(f"<u{array.itemsize}", copy=False).data)
    return total.hexdigest()

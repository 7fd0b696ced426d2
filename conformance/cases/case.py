"""A conformance case, and what an operator's generator supplies to make one."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ...spec.tensors import Array, Attrs, Tensors, dtype_of
from .random import Random, Shape

TIERS = ("quick", "full", "large")
KINDS = ("exact", "dense", "edge", "precision", "model", "negative")

Recipe: TypeAlias = Mapping[str, Any]
Signature: TypeAlias = dict[str, tuple[str, Shape]]


@dataclass(frozen=True)
class Plan:
    """A case before it has an operator and a seed. ``tier`` is the first tier that holds it."""

    kind: str
    dtype: str
    label: str
    attrs: Attrs
    recipe: Recipe
    tier: str = "full"
    ranks: int = 1
    breaks: str | None = None


@dataclass(frozen=True)
class Generator:
    """One operator's cases: which there are, then one rank's input types and shapes, then its values.

    ``draw`` may return any numeric dtype, and inputs that the signature leaves out.
    """

    plans: Callable[[Random], Iterable[Plan]]
    signature: Callable[["Case", int], Signature]
    draw: Callable[["Case", int, Random], Tensors]


@dataclass(frozen=True)
class Case:
    """One call of an operator. It holds no tensors: ``inputs`` draws them anew each time.

    ``dtype`` is that of the first input, ``attrs`` leaves defaults out, ``recipe`` is JSON, and ``breaks``
    is the constraint that a negative case breaks.
    """

    id: str
    op: str
    kind: str
    dtype: str
    attrs: Attrs
    recipe: Recipe
    ranks: int
    breaks: str | None
    generator: Generator = field(repr=False, compare=False)

    @property
    def exact(self) -> bool:
        """Whether every conforming backend must give the reference's very values."""
        return self.kind == "exact"

    def signatures(self) -> list[Signature]:
        """Each rank's ``{name: (dtype, shape)}``, as `infer` takes them, without drawing any data."""
        return [self.generator.signature(self, rank) for rank in range(self.ranks)]

    def inputs(self) -> list[Tensors]:
        """Each rank's inputs."""
        ranks = []
        for rank, signature in enumerate(self.signatures()):
            values = self.generator.draw(self, rank, Random(self.recipe["seed"], self.id, rank))
            ranks.append({name: _stored(values[name], *spec) for name, spec in signature.items()})
        return ranks


def _stored(values: Array, dtype: str, shape: Shape) -> Array:
    if dtype in ("float16", "bfloat16") and values.dtype != dtype_of(dtype):
        # Libraries differ in whether they round a wider type once or through float32.
        values = values.astype(np.float32, copy=False)
    return values.astype(dtype_of(dtype), order="C", copy=False).reshape(shape)


def digest(tensors: Tensors | list[Tensors]) -> str:
    """SHA-256 of the names, dtypes, shapes and little-endian bytes of one rank's tensors, or of every rank's."""
    total = hashlib.sha256()
    for rank, named in enumerate(tensors if isinstance(tensors, list) else [tensors]):
        for name, array in sorted(named.items()):
            total.update(f"{rank} {name} {array.dtype.name} {list(array.shape)}\n".encode())
            words = np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")
            total.update(words.astype(f"<u{array.itemsize}", copy=False).data)
    return total.hexdigest()

"""What all the kernels share: one call's inputs, and the steps of arithmetic."""

from typing import Any, ClassVar

import numpy as np

from moespec.spec.constraints import validate
from moespec.spec.reference.functions import activate
from moespec.spec.tensors import Array, Attrs, Tensors


class Kernel:
    """One call of an operator. ``memory`` outlives the call, as a workspace or a cache would."""

    op: ClassVar[str]

    def __init__(self, ranks: list[Tensors], attrs: Attrs, memory: dict[Any, Any]) -> None:
        self.ranks, self.attrs, self.memory = ranks, attrs, memory
        self.inputs = ranks[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return next(
            self.inputs[name].dtype for name in ("x", "rows", "logits", "prob") if name in self.inputs
        )

    def check(self) -> None:
        validate(self.op, self.ranks if len(self.ranks) > 1 else self.inputs, self.attrs)

    def run_ranks(self) -> list[Tensors]:
        return [self.run()]

    def run(self) -> Tensors:
        raise NotImplementedError

    def load(self, values: Array) -> Array:
        return values.astype(np.float32)

    def buffer(self, shape: tuple[int, ...]) -> Array:
        """Space for results that not every slot will write."""
        return np.zeros(shape, np.float32)

    def dot(self, rows: Array, matrix: Array) -> Array:
        """[R, K] by [N, K]."""
        return np.asarray(rows @ matrix.T)

    def linear(self, rows: Array, matrix: Array, bias: Array | None) -> Array:
        product = self.intermediate(self.dot(rows, matrix))
        return product if bias is None else self.intermediate(product + self.load(bias))

    def activate(self, z: Array, name: str, alpha: float = 1.0) -> Array:
        return activate(name, z.astype(np.float64), alpha).astype(np.float32)

    def intermediate(self, values: Array) -> Array:
        """Each place where the specification lets a value round to the storage type. This one does not."""
        return values

    def total(self, terms: Array) -> Array:
        """The sum over axis 1: a token's slots."""
        return np.asarray(terms.sum(axis=1))

    def store(self, values: Array) -> Array:
        return values.astype(self.dtype)

    def best(self, keys: Array, count: int) -> Array:
        """The indices of each row's largest keys, best first, with ties to the lower index."""
        return np.argsort(-keys, axis=-1, kind="stable")[..., :count]

    def softmax(self, logits: Array) -> Array:
        powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=-1, keepdims=True))

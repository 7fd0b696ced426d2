"""What all the kernels share: one call's inputs, and the steps of arithmetic."""

from typing import Any, ClassVar

import numpy as np

from moespec.spec.constraints import validate
from moespec.spec.registry import operator
from moespec.spec.tensors import Array, Attrs, Tensors
from .styles import Style

KERNELS: dict[str, type["Kernel"]] = {}


class Kernel:
    """One call of an operator. ``memory`` outlives the call, as a workspace or a cache would."""

    op: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()
    """Those that can change its results."""

    def __init_subclass__(cls) -> None:
        if "op" in vars(cls):
            KERNELS[cls.op] = cls

    def __init__(self, ranks: list[Tensors], attrs: Attrs, style: Style, memory: dict[Any, Any]) -> None:
        self.ranks, self.attrs, self.style, self.memory = ranks, attrs, style, memory
        self.inputs = ranks[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.inputs[next(iter(operator(self.op).inputs))].dtype

    @property
    def narrow(self) -> np.dtype[Any]:
        """The type that intermediates may be rounded to."""
        return self.dtype

    def check(self) -> None:
        validate(self.op, self.ranks if len(self.ranks) > 1 else self.inputs, self.attrs)

    def run_ranks(self) -> list[Tensors]:
        return [self.run()]

    def run(self) -> Tensors:
        raise NotImplementedError

    def load(self, values: Array) -> Array:
        return self.style.read(values)

    def buffer(self, shape: tuple[int, ...]) -> Array:
        """Space for results that not every slot will write."""
        return np.zeros(shape, self.style.working_type)

    def dot(self, rows: Array, matrix: Array) -> Array:
        """[R, K] by [N, K]."""
        return self.style.dot(rows, matrix, self.narrow)

    def linear(self, rows: Array, matrix: Array, bias: Array | None, site: str = "") -> Array:
        return self.biased(self.dot(rows, matrix), bias, site)

    def biased(self, product: Array, bias: Array | None, site: str = "") -> Array:
        if bias is not None:
            product = self.intermediate(product, "product") + self.load(bias)
        return self.intermediate(product, site)

    def activate(self, z: Array, name: str, alpha: float = 1.0) -> Array:
        return self.style.activate(z, name, alpha)

    def softmax(self, logits: Array) -> Array:
        return self.style.softmax(logits)

    def intermediate(self, values: Array, site: str) -> Array:
        """Each place where the specification lets a value round. The style says whether it does."""
        return self.style.cast(values, self.narrow, site)

    def weigh(self, rows: Array, weights: Array) -> Array:
        return self.intermediate(rows * self.intermediate(self.load(weights), "weight"), "term")

    def total(self, terms: Array) -> Array:
        """The sum over axis 1: a token's slots."""
        return self.style.total(terms.swapaxes(0, 1), self.narrow) if terms.size else terms.sum(axis=1)

    def store(self, values: Array) -> Array:
        return self.style.store(values, self.dtype)

    def best(self, keys: Array, count: int) -> Array:
        return self.style.best(keys, count)

    def quantize(self, rows: Array) -> tuple[Array, Array]:
        """Symmetric int8 codes and their step, along the last axis."""
        steps = self.step(rows)
        return self.codes(np.where(steps == 0, 0, rows / steps)), steps

    def step(self, rows: Array) -> Array:
        return self.load(np.abs(rows).max(axis=-1, keepdims=True) / 127)

    def codes(self, quotients: Array) -> Array:
        nearest = np.rint(quotients.astype(np.float64) * (1 + 2.0**-40 * self.style.ties_away))
        return np.asarray(np.clip(nearest, -127, 127), quotients.dtype)

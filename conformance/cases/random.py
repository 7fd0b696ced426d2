"""Random numbers that are the same bytes on every platform and NumPy version.

NumPy promises a stable stream only for a bit generator's raw output. Everything here is made from that with
integer arithmetic and correctly rounded float operations: no distribution method, BLAS or libm.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from moespec.spec.tensors import Array, dtype_of

Shape: TypeAlias = tuple[int, ...]
Item = TypeVar("Item")

_CHUNK = 1 << 16
_ALTERNATE_WORDS = np.uint64(0x0000FFFF0000FFFF)
# The mean and the deviation of a sum of four uniform 16-bit words.
_MEAN, _DEVIATION = 2 * 65535, 65536 / math.sqrt(3)


class Random:
    """A stream named by its key. Ranges include both ends."""

    def __init__(self, *key: object) -> None:
        name = "/".join(map(str, key)).encode()
        self._bits = np.random.PCG64(int.from_bytes(hashlib.sha256(name).digest(), "little"))

    def integer(self, low: int, high: int) -> int:
        return low + int(self._bits.random_raw()) % (high - low + 1)

    def pick(self, items: Sequence[Item]) -> Item:
        return items[self.integer(0, len(items) - 1)]

    def shuffled(self, items: Sequence[Item]) -> list[Item]:
        return [items[i] for i in self.permutations((len(items),))]

    def integers(self, low: int, high: int, shape: Shape) -> Array:
        return (self._raw(shape) % np.uint64(high - low + 1)).astype(np.int64) + low

    def choices(self, items: Sequence[float] | Array, shape: Shape) -> Array:
        chosen: Array = np.asarray(items)[self.integers(0, len(items) - 1, shape)]
        return chosen

    def chances(self, probability: float, shape: Shape) -> Array:
        return self.uniform(0, 1, shape) < probability

    def permutations(self, shape: Shape) -> Array:
        """Each line along the last axis is a permutation of its indices."""
        return np.argsort(self._raw(shape), axis=-1, kind="stable")

    def uniform(self, low: float, high: float, shape: Shape) -> Array:
        unit = (self._raw(shape) >> np.uint64(11)).astype(np.float64) / (1 << 53)
        return low + (high - low) * unit

    def powers_of_two(self, low: int, high: int, shape: Shape) -> Array:
        words: Array = (self.integers(low, high, shape) + 1023) << 52
        return words.view(np.float64)

    def octets(self, shape: Shape) -> Array:
        size = math.prod(shape)
        words: Array = self._raw((-(-size // 8),)).astype("<u8", copy=False)
        return words.view(np.uint8)[:size].reshape(shape)

    def normal(self, shape: Shape, deviation: float = 1.0, dtype: str = "float32") -> Array:
        """A bell curve cut at 3.5 deviations, drawn in pieces so that gigabytes need no wider copy."""
        values = np.empty(math.prod(shape), dtype_of(dtype))
        step = np.array(deviation / _DEVIATION, np.float64 if dtype == "float64" else np.float32)
        for start in range(0, values.size, _CHUNK):
            raw = self._raw((min(_CHUNK, values.size - start),))
            halves = (raw & _ALTERNATE_WORDS) + ((raw >> np.uint64(16)) & _ALTERNATE_WORDS)
            total = (halves + (halves >> np.uint64(32))).astype(np.uint32).view(np.int32)
            values[start : start + _CHUNK] = (total - _MEAN).astype(step.dtype) * step
        return values.reshape(shape)

    def _raw(self, shape: Shape) -> Array:
        return self._bits.random_raw(math.prod(shape)).reshape(shape)

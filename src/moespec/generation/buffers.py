"""Keys and values that the graph appends to in place."""

import sys
from collections.abc import Mapping

import numpy as np

from moespec.spec.tensors import Array

_SPARE_POSITIONS = 256
# The kernel reads blocks of positions, and none may straddle the end of a ring.
_BLOCK = 64
# How far before a prompt's end the next prompt may differ from it, and still find the window there.
_SLACK = 64


class Buffers:
    """Arrays of [batch, heads, capacity, width] with one capacity.

    With a `window` they are rings, in which position p lies at p modulo the capacity.
    """

    def __init__(self, empty: Mapping[str, Array], window: int | None) -> None:
        self.arrays, self._window = dict(empty), window
        self.is_bound = True
        """False from when the arrays begin to move until the session has been given the new ones."""
        self._capacity = self._oldest = 0
        self._bookmark: int | None = None
        self._saved: tuple[range, dict[str, Array]] | None = None

    def reserve(self, length: int, total: int) -> None:
        """Make room for a step from `length` positions to `total`."""
        most = self._window + _SLACK + total - length if self._window else sys.maxsize
        if min(total, most) > self._capacity:
            wanted = min(total + max(_SPARE_POSITIONS, total // 8), most + _SPARE_POSITIONS)
            self._move(length, -(-wanted // _BLOCK) * _BLOCK)
        elif not self.is_bound:
            # Ctrl-C or a lack of memory stopped a move, which may have left arrays of two capacities.
            self._move(length, self._capacity)
        if (oldest := total - self._capacity) > self._oldest:
            if self._bookmark is not None and oldest > (first := self._first_seen(self._bookmark - _SLACK)):
                kept = range(max(first, self._oldest), min(self._bookmark, length))
                rows = {name: array[:, :, self._slots(kept, array)] for name, array in self.arrays.items()}
                self._saved, self._bookmark = (kept, rows), None
            self._oldest = oldest

    def bookmark(self, length: int) -> None:
        """A chat's next turn often goes back to about here. A ring copies this window before it loses it."""
        self._bookmark, self._saved = length, None

    def reachable(self, length: int) -> int:
        """The most positions, up to `length`, from which a sequence can go on."""
        if self._first_seen(length) >= self._oldest:
            return length
        length = min(length, self._saved[0].stop) if self._saved else 0
        return length if self._saved and self._first_seen(length) >= self._saved[0].start else 0

    def rewind(self, length: int) -> None:
        """To a length that is reachable."""
        if self._saved and self._first_seen(length) < self._oldest:
            kept, rows = self._saved
            for name, array in self.arrays.items():
                array[:, :, self._slots(kept, array)] = rows[name]
            self._oldest = kept.start

    def _first_seen(self, position: int) -> int:
        return max(position + 1 - self._window, 0) if self._window else 0

    def _slots(self, positions: range, array: Array) -> slice | Array:
        if self._window:
            slots: Array = np.arange(positions.start, positions.stop) % max(array.shape[2], 1)
            return slots
        return slice(positions.start, positions.stop)

    def _move(self, length: int, capacity: int) -> None:
        kept, self.is_bound = range(self._oldest, length), False
        for name, old in self.arrays.items():
            new = np.zeros((*old.shape[:2], capacity, old.shape[3]), old.dtype)
            new[:, :, self._slots(kept, new)] = old[:, :, self._slots(kept, old)]
            self.arrays[name] = new
        self._capacity = capacity

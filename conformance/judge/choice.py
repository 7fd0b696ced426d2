"""Legal answers to "take the best few", when rounding leaves each score anywhere in an interval."""

from typing import NamedTuple

import numpy as np

from moespec.spec.tensors import Array


class Ranking(NamedTuple):
    """Each row ranks its columns. One column must precede another if its score is surely higher, or if the
    two tie exactly and it has the lower index.
    """

    low: Array
    high: Array
    tie: Array
    """The lowest column that ties exactly with this one. Tied columns have the same interval."""

    def with_betters(self, chosen: Array) -> Array:
        """The chosen columns, and all that must precede one of them."""
        worst = np.where(chosen, self.high, np.inf).min(axis=1, keepdims=True)
        closed: Array = (self.low > worst) | _ties_with_later(chosen, self.tie)
        return closed

    def with_worse(self, refused: Array) -> Array:
        """The refused columns, and all that must follow one of them."""
        best = np.where(refused, self.low, -np.inf).max(axis=1, keepdims=True)
        closed: Array = (self.high < best) | _ties_with_later(refused[:, ::-1], self.tie[:, ::-1])[:, ::-1]
        return closed

    def allows(self, chosen: Array, refused: Array, count: int) -> Array:
        """Which rows have a legal best ``count`` that holds all the chosen columns and no refused one."""
        inside, outside = self.with_betters(chosen), self.with_worse(refused)
        fits = (inside.sum(axis=1) <= count) & ((~outside).sum(axis=1) >= count)
        return np.asarray(fits & ~(inside & outside).any(axis=1))

    def certainties(self, count: int) -> tuple[Array, Array]:
        """The columns that every legal best ``count`` holds, and those that none holds."""
        size = self.low.shape[1]
        earlier_ties = _earlier_ties(self.tie)
        later_ties = _earlier_ties(self.tie[:, ::-1])[:, ::-1]
        followers = _count_below(self.high, self.low) + later_ties
        leaders = _count_below(-self.low, -self.high) + earlier_ties
        return followers >= size - count, leaders >= count


def exact_ties(*keys: Array) -> Array:
    """For each column, the lowest column of its row that is equal in every key."""
    order = np.lexsort(keys, axis=1)
    differs = np.zeros(order.shape, bool)
    for key in keys:
        ordered = np.take_along_axis(key, order, axis=1)
        differs[:, 1:] |= ordered[:, 1:] != ordered[:, :-1]
    return _unsorted(np.take_along_axis(order, _run_starts(differs), axis=1), order)


def no_ties(shape: tuple[int, ...]) -> Array:
    """With the option any_tie, equal columns are like any others whose intervals overlap."""
    return np.broadcast_to(np.arange(shape[1]), shape)


def _ties_with_later(marked: Array, tie: Array) -> Array:
    """The marked columns, and those that tie with a later marked one."""
    last = np.full(marked.shape, -1)
    rows, columns = np.nonzero(marked)
    np.maximum.at(last, (rows, tie[rows, columns]), columns)
    return np.arange(marked.shape[1]) <= np.take_along_axis(last, tie, axis=1)


def _earlier_ties(tie: Array) -> Array:
    order = np.argsort(tie, axis=1, kind="stable")
    differs = np.diff(np.take_along_axis(tie, order, axis=1), axis=1, prepend=-1) != 0
    return _unsorted(np.arange(tie.shape[1]) - _run_starts(differs), order)


def _count_below(values: Array, limits: Array) -> Array:
    """For each limit, how many values of its row are strictly below it."""
    size = values.shape[1]
    order = np.argsort(np.concatenate([limits, values], axis=1), axis=1, kind="stable")
    return _unsorted(np.cumsum(order >= size, axis=1), order)[:, :size]


def _run_starts(differs: Array) -> Array:
    return np.maximum.accumulate(differs * np.arange(differs.shape[1]), axis=1)


def _unsorted(ordered: Array, order: Array) -> Array:
    result = np.empty_like(ordered)
    np.put_along_axis(result, order, ordered, axis=1)
    return result

"""Shrinking a failing call to a small one. It knows the operators only by their schemas."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from moespec.spec.call import Call, TensorInfo
from moespec.spec.constraints import sizes, violations
from moespec.spec.registry import operator
from moespec.spec.tensors import Array, Attrs, Tensors

Predicate = Callable[[list[Tensors], Attrs], bool]

_INDEX_TYPES = ("int32", "int64")


class _OutOfAttempts(Exception):
    pass


def shrink(
    op: str, inputs: Sequence[Tensors], attrs: Attrs, still_fails: Predicate, *, attempts: int = 200
) -> tuple[list[Tensors], dict[str, Any]]:
    """The smallest call found on which ``still_fails(inputs, attrs)`` holds, or else the given one.

    ``still_fails`` is called at most ``attempts`` times, on valid calls only, with defaults filled in.
    The number of ranks is kept, and the given tensors are not modified.
    """
    search = _Search(op, list(inputs), operator(op).with_defaults(attrs), still_fails, attempts)
    with suppress(_OutOfAttempts):
        # Coarse cuts in every size come first, because attempts are few and large calls are slow.
        while search.cut_sizes(finest=False) | search.drop_features():
            pass
        while search.cut_sizes(finest=True):
            search.drop_features()
        search.round_values()
    return search.ranks, search.attrs


class _Search:
    def __init__(
        self, op: str, ranks: list[Tensors], attrs: dict[str, Any], still_fails: Predicate, attempts: int
    ) -> None:
        self.op = operator(op)
        self.ranks, self.attrs = ranks, attrs
        self.still_fails, self.attempts = still_fails, attempts
        self._tried: set[int] = set()

    def cut_sizes(self, *, finest: bool) -> bool:
        """Lower each free size and each integer attribute, the largest first. True if any went down."""
        names = [name for name, size in self.op.sizes.items() if size.value is None]
        names += [
            name
            for name, each in self.op.attributes.items()
            if each.type == "integer" and "enum" not in each.schema
        ]
        progress = False
        for name in sorted(names, key=self._extent, reverse=True):
            while any(self._cut(name, smaller) for smaller in _smaller(self._extent(name), finest)):
                progress = True
        return progress

    def drop_features(self) -> bool:
        """Leave out optional inputs, and return attributes to their defaults.

        Some can only go together: z1 with z2, and gamma with the attribute that asks for it.
        """
        progress = False
        optional = [name for name, tensor in self.op.inputs.items() if tensor.optional]
        pairs = [[name, name[:-1] + "2"] for name in optional if name.endswith("1")]
        groups = [*([name] for name in optional), *pairs]
        for names in groups:
            if names[0] in self.ranks[0]:
                progress |= self._adopt(_without(self.ranks, names), self.attrs)
        for name, attribute in self.op.attributes.items():
            if not attribute.required and self.attrs[name] != attribute.default:
                attrs = self.attrs | {name: attribute.default}
                resized = self._resized(attrs, {}, from_end=False)
                candidates = (_without(resized, names) for names in ([], *groups))
                if valid := next(filter(None, (self._made_valid(each, attrs) for each in candidates)), None):
                    progress |= self._try(valid, attrs)
        return progress

    def round_values(self) -> None:
        """Give each float input values that are short to write."""
        for name, array in self.ranks[0].items():
            if "float" in array.dtype.name:
                for step in (1, 1 / 8):
                    if self._adopt(
                        [rank | {name: _rounded(rank[name], step)} for rank in self.ranks], self.attrs
                    ):
                        break

    def _extent(self, name: str) -> int:
        if name in self.attrs:
            return int(self.attrs[name])
        return max(sizes(self.op.name, rank, self.attrs).get(name, 0) for rank in self.ranks)

    def _cut(self, name: str, value: int) -> bool:
        attrs, limits = (
            (self.attrs | {name: value}, {}) if name in self.attrs else (self.attrs, {name: value})
        )
        return any(self._adopt(self._resized(attrs, limits, from_end=end), attrs) for end in (False, True))

    def _resized(self, attrs: Attrs, limits: dict[str, int], *, from_end: bool) -> list[Tensors]:
        """The inputs cut to the shapes that the signature gives them under these attributes and sizes."""
        resized = []
        for rank in self.ranks:
            now = sizes(self.op.name, rank, self.attrs)
            presets = {name: min(size, limits.get(name, size)) for name, size in now.items()}
            call = Call(self.op, {name: TensorInfo.of(array) for name, array in rank.items()}, attrs, presets)
            shapes = {name: call.shape(self.op.inputs[name]) or () for name in rank}
            resized.append({name: _cropped(array, shapes[name], from_end) for name, array in rank.items()})
        return resized

    def _adopt(self, ranks: list[Tensors], attrs: dict[str, Any]) -> bool:
        if (fingerprint := _fingerprint(ranks, attrs)) in self._tried:
            return False
        valid = self._made_valid(ranks, attrs)
        adopted = valid is not None and self._try(valid, attrs)
        self._tried.add(fingerprint)
        return adopted

    def _try(self, valid: list[Tensors], attrs: dict[str, Any]) -> bool:
        if (fingerprint := _fingerprint(valid, attrs)) in self._tried:
            return False
        if self.attempts <= 0:
            raise _OutOfAttempts
        self.attempts -= 1
        self._tried.add(fingerprint)
        if not self.still_fails(
            [{name: array.copy() for name, array in rank.items()} for rank in valid], dict(attrs)
        ):
            return False
        self.ranks, self.attrs = valid, attrs
        return True

    def _made_valid(self, ranks: list[Tensors], attrs: Attrs) -> list[Tensors] | None:
        """A cut can leave ids or counts too large, so halve them until they fit. Halving keeps -1."""
        on_data = {each.id for each in self.op.constraints if each.check == "data"}
        for _ in range(32):
            broken = {error.constraint for error in violations(self.op.name, ranks, attrs)}
            if not broken or not broken <= on_data:
                return None if broken else ranks
            halved = [
                {
                    name: array // 2 if array.dtype.name in _INDEX_TYPES else array
                    for name, array in rank.items()
                }
                for rank in ranks
            ]
            if _fingerprint(halved, attrs) == _fingerprint(ranks, attrs):
                break
            ranks = halved
        return None


def _without(ranks: list[Tensors], names: Sequence[str]) -> list[Tensors]:
    return [{name: array for name, array in rank.items() if name not in names} for rank in ranks]


def _smaller(size: int, finest: bool) -> Iterator[int]:
    """Sizes to try, the smallest first. Powers of two are among them, as sizes must often divide."""
    power = 1 << max(size - 1, 1).bit_length() - 1
    options = {1, (size + 1) // 2, power}
    if finest:
        options |= {
            0,
            2,
            size - 2,
            *(size - (size >> shift) for shift in range(2, size.bit_length())),
            size - 1,
        }
    return (option for option in sorted(options) if 0 <= option < size)


def _cropped(array: Array, shape: Sequence[object], from_end: bool) -> Array:
    kept = [
        new if isinstance(new, int) and 0 <= new < old else old
        for new, old in zip(shape, array.shape, strict=False)
    ]
    window = (
        slice(old - new, old) if from_end else slice(new) for new, old in zip(kept, array.shape, strict=False)
    )
    return np.ascontiguousarray(array[tuple(window)])


def _rounded(array: Array, step: float) -> Array:
    with np.errstate(all="ignore"):
        return (np.rint(array.astype(np.float64) / step) * step + 0.0).astype(array.dtype)


def _fingerprint(ranks: list[Tensors], attrs: Attrs) -> int:
    tensors = [(name, array.shape, hash(array.tobytes())) for rank in ranks for name, array in rank.items()]
    return hash((*tensors, *attrs.items()))

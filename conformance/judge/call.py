"""A valid call, as the operators' checks see it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from moespec.spec.tensors import Array, Attrs, Tensors
from .arithmetic import Arithmetic
from .bounded import Bounded
from .comparisons import blocks
from .estimate import Estimate
from .evidence import Probe
from .float_types import float_type

LARGE_ELEMENTS = 2**20


@dataclass(frozen=True)
class JudgedCall:
    ranks: Sequence[Tensors]
    attrs: Attrs
    exact: bool
    options: frozenset[str]
    suite: int
    """Whose rules apply. A stricter rule names the suite that brought it, so that `verify` can tell an
    earlier certificate that it fails from a forged one."""

    @property
    def inputs(self) -> Tensors:
        return self.ranks[0]

    def arithmetic(self, stored_like: Array) -> Arithmetic:
        return Arithmetic(float_type(stored_like.dtype), tf32="tf32" in self.options)

    def bounded(
        self,
        output: str,
        like: Array,
        model: Callable[[Arithmetic, slice], Iterable[Estimate]],
        *,
        count: int,
        cost: int,
        weights: int = 0,
        depth: int = 0,
        rank: int = 0,
        stored_like: Array | None = None,
        probe: Probe | None = None,
    ) -> Bounded:
        """The check of an output with the dtype of ``like``, which is by default the storage type too.

        A token's intermediates have ``cost`` elements, and the matrices that tokens share have ``weights``.
        The longest dot product has ``depth`` terms; 0 if there is none, or its operands may be int8.
        """
        arithmetic = self.arithmetic(like if stored_like is None else stored_like)
        return Bounded(
            rank,
            output,
            like.dtype.name,
            count,
            list(blocks(count, cost, weights)),
            arithmetic,
            model,
            self.exact and not arithmetic.tf32,
            depth,
            weights + count * cost > LARGE_ELEMENTS,
            self.suite,
            probe,
        )

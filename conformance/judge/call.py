"""A valid call, as the operators' checks see it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from moespec.spec.tensors import Array, Attrs, Tensors
from .arithmetic import Arithmetic
from .bounded import LARGE_ELEMENTS, Bounded
from .comparisons import blocks
from .estimate import Estimate
from .evidence import Probe
from .float_types import FLOAT16, float_type
from .ways import Way


@dataclass(frozen=True)
class Liberties:
    """What quantised activations leave to a kernel."""

    ways: Sequence[Way] = ()
    """The golden one first."""
    fp8_run: float = 0
    """How many products share their scales, if the activations are E4M3."""
    cures: tuple[str, ...] = ()
    """The options that would give it more."""
    step: float = 0
    """From one level of h to the next, as a share of the lower."""


_NONE = Liberties()
KEPT_ELEMENTS = 2**22


@dataclass(frozen=True)
class JudgedCall:
    ranks: Sequence[Tensors]
    attrs: Attrs
    exact: bool
    options: frozenset[str]
    suite: int
    """Whose rules apply. A stricter rule names the suite that brought it, so that `verify` can tell an
    earlier certificate that it fails from a forged one."""
    kept_elements: int = KEPT_ELEMENTS
    """Golden results up to this size are kept for the next backend; larger ones are computed again."""

    @property
    def inputs(self) -> Tensors:
        return self.ranks[0]

    def arithmetic(self, stored_like: Array, fp8_run: float = 0) -> Arithmetic:
        storage = float_type(stored_like.dtype)
        return Arithmetic(
            storage,
            tf32="tf32" in self.options,
            fp8_run=fp8_run if "fp8_accumulator" in self.options else 0,
            float16_scales="float16_scales" in self.options or (storage == FLOAT16 and self.suite > 1),
        )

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
        places: Array | None = None,
        liberties: Liberties = _NONE,
        cures: tuple[str, ...] = (),
    ) -> Bounded:
        """The check of an output with the dtype of ``like``, which is by default the storage type too.

        A token's intermediates have ``cost`` elements, and the matrices that tokens share have ``weights``.
        The longest dot product has ``depth`` terms; 0 if there is none, or its operands may be quantised.
        ``places`` gives the output's row for each token, if they are not its first rows.
        ``cures`` are options with which a small call that fails is judged again, as it is with tf32.
        """
        arithmetic = self.arithmetic(like if stored_like is None else stored_like, liberties.fp8_run)
        size = weights + count * cost
        inexact = (
            arithmetic.tf32 or arithmetic.fp8_run or any(w.weighting.place == "h" for w in liberties.ways)
        )
        if arithmetic.fp8_run:
            depth = 0  # Its errors follow the operands' bits, as those of a narrower type do.
        return Bounded(
            rank,
            output,
            like.dtype.name,
            count,
            list(blocks(count, cost, weights)),
            arithmetic,
            model,
            self.exact and not inexact,
            depth,
            size,
            self.suite,
            probe,
            places,
            liberties.ways,
            liberties.step,
            ("tf32", *cures) * (depth > 0 and size <= LARGE_ELEMENTS) + liberties.cures,
            self.kept_elements,
        )

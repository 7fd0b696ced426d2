"""A call to be checked, with the work that every backend's check of it can share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from moespec.spec.call import call_with_arrays
from moespec.spec.inference import output_types
from moespec.spec.reference import reference
from moespec.spec.registry import SUITE_VERSION, operator
from moespec.spec.tensors import Attrs, Tensors
from .cases import Case, digest
from .execution import BackendCall
from .judge import Expectation, Verdict
from .sweep.cases import PooledCase
from .sweep.sample import PooledCall
from .traits import broken_assumptions

# Room for an output of the wrong shape, so that the judge can name the shape.
_SLACK_BYTES = 4 << 20
_LARGE_BYTES = 64 << 20


@dataclass(frozen=True)
class Problem:
    """A call to be checked. It keeps its float64 work, so share one among backends."""

    op: str
    inputs: list[Tensors]
    attrs: Attrs
    exact: bool = False
    breaks: str | None = None
    pooled: PooledCall | None = None
    """For the experts of a model's sweep, whose outputs are judged and kept as a sample."""
    _expectations: dict[object, Expectation] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def of(case: Case) -> "Problem":
        pooled = case.pooled if isinstance(case, PooledCase) else None
        return Problem(case.op, case.inputs(), case.attrs, case.exact, case.breaks, pooled)

    @cached_property
    def digest(self) -> str:
        return self.pooled.digest if self.pooled else digest(self.inputs)

    @cached_property
    def untrue(self) -> list[str] | None:
        """The usual assumptions that its data breaks, if any."""
        return None if self.breaks else broken_assumptions(self.op, self.inputs, self.attrs) or None

    @cached_property
    def input_bytes(self) -> int:
        return sum(array.nbytes for tensors in self.inputs for array in tensors.values())

    @property
    def is_large(self) -> bool:
        """Too large to keep beside another."""
        return bool(self.pooled) or self.input_bytes > _LARGE_BYTES

    @cached_property
    def max_output_bytes(self) -> int:
        """Enough for the right number of elements in the widest type."""
        if self.breaks:
            return _SLACK_BYTES
        calls = (call_with_arrays(operator(self.op), tensors, self.attrs) for tensors in self.inputs)
        shapes: list[Any] = [shape for call in calls for _, shape in output_types(call).values()]
        if any(shape is None or None in shape for shape in shapes):
            # The data decides, and it may be that of other ranks.
            goldens = reference(self.op, self.inputs, self.attrs)
            shapes = [array.shape for rank in goldens for array in rank.values()]
        return _SLACK_BYTES + 8 * sum(map(int, map(math.prod, shapes)))

    @cached_property
    def call(self) -> BackendCall:
        attrs = operator(self.op).with_defaults(self.attrs)
        return BackendCall(self.op, self.inputs, attrs, self.max_output_bytes, must_refuse=bool(self.breaks))

    def judge(self, outputs: list[Tensors], options: Sequence[str], suite: int) -> Verdict:
        if self.pooled:
            return self.pooled.judge(outputs, options, suite)
        return self.expectation(options, suite).judge(outputs)

    def expectation(self, options: Sequence[str], suite: int = SUITE_VERSION) -> Expectation:
        key = (suite, *options)
        if key not in self._expectations:
            self._expectations[key] = Expectation(
                self.op, self.inputs, self.attrs, self.exact, options, suite
            )
        return self._expectations[key]

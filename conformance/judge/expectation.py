"""What a call's outputs must be."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from moespec.spec.constraints import format_shape, validate
from moespec.spec.inference import infer
from moespec.spec.registry import SUITE_VERSION, operator
from moespec.spec.tensors import Attrs, Tensors
from .bounded import Bounded
from .call import KEPT_ELEMENTS, JudgedCall
from .comparisons import Check, Exact
from .operators import CHECKS
from .options import checked_options, with_cure
from .verdict import Failure, Verdict, merge


class Expectation:
    """Judges any number of backends' outputs for one call, and shares the float64 work among them.

    It reads the inputs when it first needs them, so do not change them while it is in use.
    """

    def __init__(
        self,
        op: str,
        inputs: Sequence[Tensors],
        attrs: Attrs,
        exact: bool,
        options: Iterable[str],
        suite: int = SUITE_VERSION,
        checks: Callable[[JudgedCall], list[Check]] | None = None,
        kept_elements: int = KEPT_ELEMENTS,
    ) -> None:
        """``checks`` takes the place of the operator's own."""
        options = checked_options(options)
        validate(op, list(inputs), attrs)
        attrs = operator(op).with_defaults(attrs)
        self._checks_of = checks or CHECKS[op]
        self._call = JudgedCall(inputs, attrs, exact, options, suite, kept_elements)
        self._checks: dict[frozenset[str], list[Check]] = {}
        self._types = [
            infer(op, {name: (array.dtype.name, array.shape) for name, array in rank.items()}, attrs)
            for rank in inputs
        ]
        # Where the data decides an output's length, so does its golden.
        for check in self._checks_with(frozenset()):
            if isinstance(check, Exact | Bounded):
                dtype, shape = self._types[check.rank][check.output]
                if shape and not isinstance(shape[0], int):
                    self._types[check.rank][check.output] = dtype, (check.count, *shape[1:])

    def judge(self, outputs: Sequence[object]) -> Verdict:
        """``outputs`` holds whatever each rank returned."""
        if len(outputs) != len(self._types):
            detail = f"expected the outputs of {len(self._types)} ranks, got {len(outputs)}"
            return Verdict((Failure(0, "outputs", "signature", detail),))
        if failures := tuple(each for rank, got in enumerate(outputs) for each in self._malformed(rank, got)):
            return Verdict(failures)
        arrays = [
            {name: np.asarray(array) for name, array in got.items()}
            for got in outputs
            if isinstance(got, Mapping)
        ]

        def verdict_with(more: frozenset[str]) -> Verdict:
            with np.errstate(all="ignore"):
                return merge(check.judge(arrays) for check in self._checks_with(more))

        if (verdict := verdict_with(frozenset())).passed:
            return verdict
        cures = frozenset(name for check in self._checks_with(frozenset()) for name in check.cures)
        return with_cure(verdict, cures - self._call.options, lambda more: verdict_with(more).passed)

    def _checks_with(self, more: frozenset[str]) -> list[Check]:
        """As if ``more`` options were declared."""
        if more not in self._checks:
            with np.errstate(all="ignore"):
                self._checks[more] = self._checks_of(replace(self._call, options=self._call.options | more))
        return self._checks[more]

    def _malformed(self, rank: int, outputs: object) -> Iterator[Failure]:
        types = self._types[rank]
        if not isinstance(outputs, Mapping):
            detail = f"expected a dict with {', '.join(types)}, got {type(outputs).__name__}"
            yield Failure(rank, "outputs", "signature", detail)
            return
        for name in outputs:
            if name not in types:
                yield Failure(
                    rank, str(name), "signature", f"this call's only outputs are {', '.join(types)}"
                )
        for name, (dtype, shape) in types.items():
            got, wanted = outputs.get(name), f"{dtype}{format_shape(shape or ())}"
            if name not in outputs:
                yield Failure(rank, name, "signature", f"expected {wanted}, but the output is missing")
            elif not isinstance(got, np.ndarray):
                yield Failure(rank, name, "signature", f"expected a NumPy array, got {type(got).__name__}")
            elif (got.dtype.name, got.shape) != (dtype, shape):
                yield Failure(
                    rank,
                    name,
                    "signature",
                    f"expected {wanted}, got {got.dtype.name}{format_shape(got.shape)}",
                )

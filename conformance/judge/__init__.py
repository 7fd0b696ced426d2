"""The judge: whether a kernel's outputs are among those that the specification permits.

``spec/rounding.md`` derives every bound and test in this package.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from moespec.spec.registry import operator
from moespec.spec.tensors import Attrs, Tensors
from .expectation import Expectation
from .given import as_ranks, has_16_bits
from .options import OPTIONS, checked_options
from .verdict import CANNOT_TELL, ConformanceWarning, Failure, InconclusiveError, Verdict

__all__ = [
    "OPTIONS",
    "ConformanceWarning",
    "Expectation",
    "Failure",
    "InconclusiveError",
    "Verdict",
    "assert_conforms",
    "checked_options",
    "expect",
    "judge",
]

_FAILURES_SHOWN = 8


def expect(
    op: str, inputs: Sequence[Tensors], attrs: Attrs, *, exact: bool = False, options: Iterable[str] = ()
) -> Expectation:
    """Prepare to judge a call, given one dict of inputs a rank. Raises ``ConstraintError`` if it is invalid.

    ``exact`` says that no step of the call can round, so that float results are compared by value.
    """
    return Expectation(op, inputs, attrs, exact, options)


def judge(
    op: str,
    inputs: Sequence[Tensors],
    attrs: Attrs,
    outputs: Sequence[object],
    *,
    exact: bool = False,
    options: Iterable[str] = (),
) -> Verdict:
    return expect(op, inputs, attrs, exact=exact, options=options).judge(outputs)


def assert_conforms(
    op: str,
    inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    attrs: Attrs | None,
    outputs: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    options: Iterable[str] = (),
) -> Verdict:
    """Raise ``AssertionError`` unless a conforming kernel could have given these outputs.

    ``inputs`` and ``outputs`` are dicts of NumPy, torch or JAX arrays, or lists of them, one a rank.
    ``options`` declares arithmetic such as "tf32". A ``ConformanceWarning`` says when the data is too small
    or too degenerate for a test to apply. An invalid call raises ``ConstraintError``. Outputs that look
    wrong on such data raise ``InconclusiveError``, which is an ``AssertionError``.
    """
    __tracebackhide__ = True
    ranks = as_ranks(inputs, operator(op).inputs, widen=True)
    results = as_ranks(outputs, operator(op).outputs, widen=False)
    if op == "TopKRouter" and has_16_bits(results, "weights"):
        # Their type declares the rounding.
        results = as_ranks(results, operator(op).outputs, widen=True)
        options = checked_options(options) | {"rounded_weights"}
    verdict = judge(op, ranks, attrs or {}, results, options=options)
    if failures := verdict.failures or verdict.swallowed:
        lines = [f"rank {each.rank}, {each}" if len(ranks) > 1 else str(each) for each in failures]
        if len(lines) > _FAILURES_SHOWN:
            lines[_FAILURES_SHOWN:] = [f"and {len(lines) - _FAILURES_SHOWN} more"]
        if all(each.rule == CANNOT_TELL for each in failures):
            raise InconclusiveError("\n  ".join([f"this data cannot show that {op} conforms:", *lines]))
        raise AssertionError("\n  ".join([f"{op} does not conform:", *lines]))
    if verdict.notes:
        warnings.warn(f"{op}: {'; '.join(verdict.notes)}", ConformanceWarning, stacklevel=2)
    return verdict

"""The conformance kit: generated cases, a judge with derived bounds, a runner and certificates."""

from typing import TYPE_CHECKING, Any

from .backend import Backend, Unavailable, Unsupported

if TYPE_CHECKING:
    from .judge import assert_conforms

__all__ = ["Backend", "Unavailable", "Unsupported", "assert_conforms"]


def __getattr__(name: str) -> Any:
    # A worker process imports this package for `Backend` alone, and need not wait for the judge.
    if name != "assert_conforms":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .judge import assert_conforms

    return assert_conforms

"""The conformance kit: generated cases, a judge with derived bounds, a runner and certificates."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .backend import Backend, Unavailable, Unsupported

if TYPE_CHECKING:
    from .judge import ConformanceWarning, assert_conforms

__all__ = ["Backend", "ConformanceWarning", "Unavailable", "Unsupported", "assert_conforms"]


def __getattr__(name: str) -> Any:
    # A worker process imports this package for `Backend` alone, and need not wait for the judge.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".judge", __name__), name)

"""The conformance kit: generated cases, a judge with derived bounds, a runner and certificates."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moespec.spec.tensors import Array, Attrs, Tensors
from .backend import Backend, Misbehaved, Unavailable, Unsupported, all_dtypes
from .memory import memory_of

if TYPE_CHECKING:
    from .judge import ConformanceWarning, InconclusiveError, assert_conforms

__all__ = [
    "Array",
    "Attrs",
    "Backend",
    "ConformanceWarning",
    "InconclusiveError",
    "Misbehaved",
    "Tensors",
    "Unavailable",
    "Unsupported",
    "all_dtypes",
    "assert_conforms",
    "memory_of",
]


def __getattr__(name: str) -> Any:
    # A worker process imports this package for `Backend` alone, and need not wait for the judge.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".judge", __name__), name)

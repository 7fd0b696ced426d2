"""Why an export did not happen."""

from collections.abc import Iterator
from contextlib import contextmanager

from moespec.errors import MoespecError


class ExportError(MoespecError):
    """The model cannot be exported, or not with these options."""


@contextmanager
def lack_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's allocator has no error of its own.
        if not isinstance(error, MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise ExportError(f"the export ran out of memory: {first_line(error)}") from error


def first_line(error: BaseException) -> str:
    """The root of another library's failure, short enough for a message."""
    while error.__cause__ is not None and not isinstance(error, OSError):
        error = error.__cause__
    line, *rest = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    if line.endswith(":"):  # it only introduces the cause
        line = " ".join([line, *rest])
    return line if len(line) <= 300 else line[:297] + "..."

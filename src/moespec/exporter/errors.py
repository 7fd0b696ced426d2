"""Why an export did not happen."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from moespec.errors import MoespecError
from moespec.text import shorten


class ExportError(MoespecError):
    """The model cannot be exported, or not with these options."""

    def __init__(self, message: str) -> None:
        # It quotes a checkpoint's names and values, which must not pass for further lines of ours.
        super().__init__(shorten(message.replace("\n", "\\n")))


@contextmanager
def lack_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's allocator has no error of its own.
        if not isinstance(error, MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise ExportError(f"the export ran out of memory: {first_line(error)}") from error


@contextmanager
def while_loading(what: str) -> Iterator[None]:
    try:
        yield
    except MoespecError:
        raise
    except Exception as error:  # a checkpoint can be damaged in ways that each library names differently
        if "trust_remote_code" in str(error):
            raise needs_trust(what) from error
        raise ExportError(f"cannot load {what}: {first_line(error)}") from error


def needs_trust(what: str) -> ExportError:
    return ExportError(
        f"{what} needs code of its own; read that code, then pass --trust-remote-code to run it"
    )


def first_line(error: BaseException) -> str:
    """The root of another library's failure, short enough for a message."""
    while error.__cause__ is not None and not isinstance(error, OSError):
        error = error.__cause__
    text = re.sub(r"^\[Errno \d+\] ", "", str(error))
    line, *rest = [line.strip() for line in text.strip().splitlines()] or [type(error).__name__]
    if isinstance(error, KeyError) and " " not in line:  # it gives the key alone
        line = f"{line} is unknown or missing"
    if line.endswith(":"):  # it only introduces the cause
        line = " ".join([line, *rest])
    return shorten(line, 300)

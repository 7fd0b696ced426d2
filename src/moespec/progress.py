"""Progress of long work on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import Progress

_LOG_EVERY_SECONDS = 10


@contextmanager
def showing(task: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes each amount of work as it is done."""
    console, logged = Console(stderr=True), time.monotonic()
    bar = Progress(console=console, transient=True)
    entry = bar.add_task(task, total=total)

    def advance(amount: int) -> None:
        nonlocal logged
        bar.advance(entry, amount)
        if not console.is_terminal and time.monotonic() - logged >= _LOG_EVERY_SECONDS:
            logged = time.monotonic()
            print(f"{task}: {bar.tasks[0].percentage:.0f}%", file=sys.stderr)

    with bar if console.is_terminal else nullcontext():
        yield advance

"""Progress of long work on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_LOG_EVERY_SECONDS = 10


class Display:
    """Shows one task at a time."""

    def __init__(self) -> None:
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=Console(stderr=True),
            transient=True,
        )
        self._is_live = self._bar.console.is_interactive
        self._task = self._bar.add_task("", total=None, visible=False, note="")
        self._name, self._logged = "", time.monotonic()

    def __enter__(self) -> Self:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bar.stop()

    def begin(self, task: str, total: int | None) -> None:
        self._bar.remove_task(self._task)
        self._name, self._task = task, self._bar.add_task(task, total=total, note="")

    def advance(self, amount: int, note: str = "") -> None:
        """A log gives the `note` in place of the percentage."""
        self._bar.update(self._task, advance=amount, note=note)
        if not self._is_live and (now := time.monotonic()) - self._logged >= _LOG_EVERY_SECONDS:
            self._logged = now
            print(f"{self._name}: {note or f'{self._bar.tasks[0].percentage:.0f}%'}", file=sys.stderr)

    def follow(self, news: str) -> None:
        """Show work that reports as text, "STAGE" or "STAGE: how far". A log has a line for each stage."""
        stage, _, note = news.partition(": ")
        if stage != self._name:
            self.begin(stage, None)
            if not self._is_live:
                self._logged = time.monotonic()
                print(news, file=sys.stderr)
        self.advance(0, note)

    def tell(self, news: str) -> None:
        self._bar.console.print(news, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def showing(task: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes each amount of work as it is done."""
    with Display() as display:
        display.begin(task, total)
        yield display.advance

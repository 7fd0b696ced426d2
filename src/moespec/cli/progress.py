"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from moespec.conformance.results import Result
from moespec.conformance.runner.observer import Item, Observer
from moespec.text import plain_text, shorten

_LOG_EVERY_SECONDS = 10


class ProgressDisplay(Observer):
    def __init__(self) -> None:
        console = Console(stderr=True)
        self._interactive = console.is_interactive
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[note]}", style="red"),
            console=console,
            transient=True,
        )
        self._task = TaskID(0)
        self._failed = 0
        self._logged = time.monotonic()

    def __enter__(self) -> Self:
        if self._interactive:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._interactive:
            self._bar.stop()

    def begin(self, task: str, total: int) -> None:
        self._task = self._bar.add_task(shorten(one_line(task), 40), total=total, note="")
        self._failed = 0

    def advance(self, result: Result | None = None) -> None:
        self._failed += result is not None and result.status == "failed"
        note = f"{self._failed} failed" if self._failed else ""
        self._bar.update(self._task, advance=1, note=note)
        if not self._interactive and time.monotonic() - self._logged >= _LOG_EVERY_SECONDS:
            self._logged = time.monotonic()
            task = self._bar.tasks[-1]
            print(
                f"{task.description}: {task.completed:.0f}/{task.total:.0f} {note}".strip(), file=sys.stderr
            )

    def tell(self, news: str) -> None:
        self._bar.console.print(one_line(news), markup=False, highlight=False, emoji=False, soft_wrap=True)


class StageLog:
    """Prints each new stage, and now and then how far it is, which follows its name and a colon."""

    def __init__(self) -> None:
        self._stage, self._logged = "", 0.0

    def __call__(self, news: str) -> None:
        stage, now = news.partition(":")[0], time.monotonic()
        if stage != self._stage or now - self._logged >= _LOG_EVERY_SECONDS:
            self._stage, self._logged = stage, now
            print(news, file=sys.stderr)


def one_line(text: str) -> str:
    return plain_text(" ".join(text.split()))


def tracked(task: str, items: Sequence[Item]) -> Iterator[Item]:
    with ProgressDisplay() as display:
        yield from display.tracked(task, items)

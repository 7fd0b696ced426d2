"""The progress of a run of the conformance suite."""

from collections.abc import Iterator, Sequence
from typing import Self

from moespec.conformance.results import Result
from moespec.conformance.runner.observer import Item, Observer
from moespec.progress import Display
from moespec.text import plain_text, shorten


class ProgressDisplay(Observer):
    def __init__(self) -> None:
        self._display = Display()
        self._done = self._failed = self._total = 0

    def __enter__(self) -> Self:
        self._display.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._display.__exit__()

    def begin(self, task: str, total: int) -> None:
        self._display.begin(shorten(one_line(task), 40), total)
        self._done, self._failed, self._total = 0, 0, total

    def advance(self, result: Result | None = None) -> None:
        self._done += 1
        self._failed += result is not None and result.status == "failed"
        failed = f" {self._failed} failed" if self._failed else ""
        self._display.advance(1, f"{self._done}/{self._total}{failed}")

    def tell(self, news: str) -> None:
        self._display.tell(one_line(news))


def one_line(text: str) -> str:
    return plain_text(" ".join(text.split()))


def tracked(task: str, items: Sequence[Item]) -> Iterator[Item]:
    with ProgressDisplay() as display:
        yield from display.tracked(task, items)

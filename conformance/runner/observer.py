"""How a run tells its caller what it is doing."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from moespec.conformance.results import Result

Item = TypeVar("Item")


class Observer:
    """This one keeps quiet."""

    def begin(self, task: str, total: int) -> None: ...

    def advance(self, result: Result | None = None) -> None: ...

    def tell(self, news: str) -> None: ...

    def tracked(self, task: str, items: Sequence[Item]) -> Iterator[Item]:
        self.begin(task, len(items))
        for item in items:
            yield item
            self.advance()

"""How a run tells its caller what it is doing."""

from moespec.conformance.results import Result


class Observer:
    """This one keeps quiet."""

    def begin(self, task: str, total: int) -> None: ...

    def advance(self, result: Result | None = None) -> None: ...

    def tell(self, news: str) -> None: ...

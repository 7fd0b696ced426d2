"""The texts that `export` gives its `progress` function: how far a stage has come, and the time left."""

import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Progress = Callable[[str], None]

_EVERY_SECONDS = 1


def silent(_: str) -> None:
    pass


class Meter:
    """Tells the stage's name at once, and then how far it is, at most once a second.

    `total` is in bytes, unless `in_bytes` is false. It may be an estimate.
    """

    def __init__(self, tell: Progress, stage: str, total: int, in_bytes: bool = True) -> None:
        self._tell, self._stage, self._total, self._in_bytes = tell, stage, total, in_bytes
        self._done = 0
        self._start = self._told = time.monotonic()
        tell(f"{stage}: {_amount(total)}" if in_bytes else stage)

    def advance(self, count: int = 1) -> None:
        self._done += count
        if (now := time.monotonic()) - self._told < _EVERY_SECONDS or self._done <= 0:
            return
        self._told, done, total = now, self._done, max(self._total, self._done)
        share = f"{_amount(done)} of {_amount(total)}" if self._in_bytes else f"{done / total:.0%}"
        self._tell(f"{self._stage}: {share}, {_duration((now - self._start) * (total - done) / done)} left")


class MeteredFile(io.BufferedWriter):
    def __init__(self, path: Path, meter: Meter) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._meter = meter

    def write(self, data: Any) -> int:
        self._meter.advance(count := super().write(data))
        return count


def _amount(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"

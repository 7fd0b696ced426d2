"""What the ranks of a split model tell each other between the layers' own exchanges."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np

from moespec.errors import MoespecError
from .engine import Engine
from .groups import engine_for


class Order(IntEnum):
    LOAD = 1
    STEP = 2
    STOP = 3


class Team:
    """Rank 0 gives the orders. Only a step has a time limit: a user, or a disk, may take any time."""

    def __init__(self, communicator: object, timeout: float) -> None:
        self.engine = engine_for(communicator, timeout)
        self.rank, self.size = self.engine.rank, self.engine.size
        self.is_open = True
        """False once the others no longer listen."""
        self._patient = engine_for(communicator, math.inf)

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """What `work` returns on each rank, which must suit JSON. If it fails on one, every rank raises."""
        with self.or_abandon():
            try:
                own = {"result": work()}
            except (MoespecError, OSError, MemoryError) as error:
                own = {"error": str(error) or type(error).__name__}
            text = json.dumps(own).encode()
            longest = max(map(int, self._gather(self._patient, b"%20d" % len(text))))
            reports = [json.loads(each) for each in self._gather(self._patient, text.ljust(longest))]
        for rank, report in enumerate(reports):
            if "error" in report:
                self.is_open = False
                everywhere = all(other == report for other in reports)
                raise MoespecError(report["error"] if everywhere else f"on rank {rank}, {report['error']}")
        return [report["result"] for report in reports]

    def give(self, order: Order) -> None:
        with self.or_abandon():
            self._gather(self.engine, bytes([order]))
        self.is_open = order != Order.STOP

    def receive(self) -> Order:
        with self.or_abandon():
            order = Order(self._gather(self._patient, b"\0")[0][0])
        self.is_open = order != Order.STOP
        return order

    def abandon(self) -> None:
        """Leave while the others wait for this rank. They end when its process does."""
        if self.is_open:
            self.is_open = False
            self.engine.abandon()

    @contextmanager
    def or_abandon(self) -> Iterator[None]:
        """For what all ranks do together: after a failure in it, nobody knows where the others are."""
        if not self.is_open:
            raise MoespecError(
                "the ranks of this model have parted: it was closed, or an earlier call failed"
            )
        try:
            yield
        except BaseException:
            self.abandon()
            raise

    def _gather(self, engine: Engine, message: bytes) -> list[bytes]:
        received = np.empty((self.size, len(message)), np.uint8)
        try:
            engine.all_gather(np.frombuffer(bytearray(message), np.uint8), received.reshape(-1))
        except Exception as error:  # each library has its own
            reason = " ".join(str(error).split()) or type(error).__name__
            raise MoespecError(f"rank {self.rank} lost contact with the others: {reason}") from None
        return [part.tobytes() for part in received]

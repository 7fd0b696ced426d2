"""An exported model whose experts are dealt to several ranks."""

import atexit
import hashlib
import logging
import os
import socket
import threading
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from importlib.metadata import version
from itertools import count
from typing import Any, Self

import onnxruntime
from onnx import ModelProto

from moespec.errors import MoespecError
from moespec.generation import TextModel
from moespec.runtime.attention import CacheType
from moespec.runtime.folder import DATA_FILE, MODEL_FILE
from moespec.runtime.integrity import spot_sha256
from moespec.runtime.sessions import error_of_our_kernel, run
from .cores import fair_threads, usable_cores
from .groups import Group
from .rank_graph import rank_graph
from .team import Order, Team

# The others wait while rank 0 attends over a long context, or a rank first reads its experts from the disk.
DEFAULT_TIMEOUT = 300.0

_log = logging.getLogger(__name__)
_numbers = count(1)


class SplitModel(TextModel):
    """On rank 0, a `TextModel`. The other ranks hold only their share of the experts, and `serve` it.

    Every rank of `communicator` makes one, each from its copy of the same folder. By default, ranks on one
    host divide its cores. A step fails when a rank keeps the others waiting for `timeout` seconds.
    """

    rank: int

    def __init__(
        self,
        folder: str | os.PathLike[str],
        communicator: object,
        *,
        threads: int | None = None,
        cache: CacheType | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self._team = team = Team(communicator, timeout)
        self.rank, self.size = team.rank, team.size
        self._name = f"model {next(_numbers)}"
        self._turn = threading.RLock()
        ranks = team.each(partial(self._open, folder, threads=threads, cache=cache))
        _refuse_differences(ranks)
        own = ranks[self.rank]
        neighbours = [each["cores"] for each in ranks if each["host"] == own["host"]]
        self._threads = self.threads = threads or fair_threads(own["cores"], neighbours)
        self._group = Group(self._name, team.engine)
        atexit.register(self.close)

    def serve(self) -> None:
        """On every rank but 0: compute this rank's experts for rank 0, until that closes the model."""
        if self.rank == 0:
            raise MoespecError("rank 0 runs the model; only the other ranks serve")
        while (order := self._team.receive()) != Order.STOP:
            if order == Order.LOAD:
                self._load_together()
            else:
                with self._team.or_abandon():
                    run(self._own_session, self._empty_feeds)

    def close(self) -> None:
        """On rank 0, let the others return from `serve`. Another rank that leaves early ends the job."""
        atexit.unregister(self.close)
        with self._turn, closing(self._group):
            if self.rank == 0 and self._team.is_open:
                self._team.give(Order.STOP)
            self._team.abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with closing(self):
            # Rank 0 cannot go on without this rank's experts.
            if self.rank != 0 and self._team.is_open and failure is None:
                self.serve()

    @cached_property
    def session(self) -> onnxruntime.InferenceSession:
        if self.rank != 0:
            raise MoespecError(f"rank {self.rank} holds only experts: call serve(), and generate on rank 0")
        with self._turn:
            self._team.give(Order.LOAD)
            self._load_together()
        return _Announced(self._own_session, self._step)

    def _open(self, folder: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
        super().__init__(folder, **options)
        data = self._folder / DATA_FILE
        # Format 1 has no digest of all the weights.
        whole = self.manifest.digests.get(DATA_FILE)
        return {
            "host": socket.gethostname(),
            "cores": usable_cores(),
            "folder": str(self._folder.absolute()),
            "moespec": version("moespec"),
            MODEL_FILE: hashlib.sha256((self._folder / MODEL_FILE).read_bytes()).hexdigest(),
            DATA_FILE: [data.stat().st_size, spot_sha256(data), whole and whole.sha256],
        }

    def _graph(self) -> ModelProto:
        own = rank_graph(super()._graph(), self._folder / MODEL_FILE, self.rank, self.size, self._name)
        self._empty_feeds = own.empty_feeds
        if own.unsplit and self.rank == 0:
            _log.warning(
                "In %d groups of experts, each expert mixes formats. No exchange covers those, so rank 0 "
                "holds them all. An export with --quantize or --dtype has no such experts.",
                own.unsplit,
            )
        return own.model

    def _load_together(self) -> None:
        def load() -> None:
            self._own_session = self._new_session()

        self._team.each(load)

    def _step(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with self._turn:
            self._team.give(Order.STEP)
            with self._team.or_abandon():
                try:
                    return method(*arguments, **keywords)
                except RuntimeError as error:
                    # A lost rank is no fault of onnxruntime's, whose wrapping would bury the cause.
                    raise error_of_our_kernel(str(error)) or error from None


class _Announced:
    """Stands for rank 0's session, every run of which the other ranks must hear of first."""

    def __init__(self, session: onnxruntime.InferenceSession, step: Callable[..., Any]) -> None:
        self._session, self._step = session, step

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._session, name)
        return partial(self._step, member) if name.startswith("run") else member


def _refuse_differences(ranks: list[dict[str, Any]]) -> None:
    first = ranks[0]
    for rank, other in enumerate(ranks):
        if other["moespec"] != first["moespec"]:
            raise MoespecError(
                f"rank 0 on {first['host']} has moespec {first['moespec']}, and rank {rank} on "
                f"{other['host']} has {other['moespec']}; install the same on every host"
            )
        if name := next((name for name in (MODEL_FILE, DATA_FILE) if other[name] != first[name]), None):
            raise MoespecError(
                f"the ranks hold different exports: {name} differs between {first['folder']} of rank 0 on "
                f"{first['host']} and {other['folder']} of rank {rank} on {other['host']}; "
                "copy one folder to every host"
            )

"""Collectives over an mpi4py communicator."""

import atexit
import os
import sys
import time
from collections.abc import Sequence
from functools import cache

from mpi4py import MPI
from mpi4py.run import set_abort_status

from .engine import Bytes

# MPI moves data only while it is polled. Poll hard at first, then leave the core to others.
_EAGER_SECONDS = 0.05
_NAP_SECONDS = 0.0002
_GRACE_SECONDS = 2.0


class MpiEngine:
    def __init__(self, communicator: MPI.Intracomm, timeout: float) -> None:
        self._communicator = communicator
        self._timeout = timeout
        self.rank = communicator.Get_rank()
        self.size = communicator.Get_size()

    def all_gather(self, send: Bytes, receive: Bytes) -> None:
        self._finish(self._communicator.Iallgather(send, receive))

    def all_to_all(
        self, send: Bytes, send_bytes: Sequence[int], receive: Bytes, receive_bytes: Sequence[int]
    ) -> None:
        self._finish(self._communicator.Ialltoallv((send, send_bytes), (receive, receive_bytes)))

    def _finish(self, request: MPI.Request) -> None:
        start = time.monotonic()
        try:
            while not request.Test():
                waited = time.monotonic() - start
                if waited > self._timeout:
                    raise TimeoutError(f"no answer within {self._timeout:g} s")
                if waited > _EAGER_SECONDS:
                    time.sleep(_NAP_SECONDS)
                else:
                    os.sched_yield()
        except BaseException:
            _abandoned.append(request)
            _abort_job_at_exit()
            raise


# A collective cannot be cancelled, and MPI may still read the counts that its request holds.
_abandoned: list[MPI.Request] = []


@cache
def _abort_job_at_exit() -> None:
    """MPI_Finalize would wait for the lost rank for ever. MPI_Abort ends it, and every other rank."""

    def let_peers_report() -> None:
        sys.stdout.flush()
        time.sleep(_GRACE_SECONDS)

    atexit.register(let_peers_report)
    set_abort_status(1)

"""Collectives over an mpi4py communicator."""

import atexit
import ctypes
import operator
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status

from moespec.errors import MoespecError
from .engine import LIKELY_CAUSES, Bytes, Shortcut

# MPI moves data only while it is polled. Poll hard at first, then nap for a share of the wait so far.
_EAGER_SECONDS = 0.05
_NAP_SHARE = 0.01
_LONGEST_NAP_SECONDS = 0.02
# The launcher must pass on what a rank has printed before the job is ended.
_GRACE_SECONDS = 0.5
# Before MPI 4, and so in Open MPI 5, counts and offsets are C ints.
_MOST_BYTES = 2**31 - 1


class MpiEngine:
    def __init__(self, communicator: MPI.Intracomm, timeout: float) -> None:
        self._call = _caller_for(MPI.Query_thread())
        self._communicator = communicator
        self._timeout = timeout
        self.rank: int = self._call(communicator.Get_rank)
        self.size: int = self._call(communicator.Get_size)
        self._plain_types = [MPI.BYTE] * self.size
        # At a lower thread level, each call needs a check or a lock.
        self.shortcut = self._make_shortcut() if self._call is operator.call else None
        _prepare_for_failure()

    def _make_shortcut(self) -> Shortcut:
        library, handle_bytes = ctypes.CDLL(MPI.__file__), MPI._sizeof(MPI.Comm)
        self._handles = np.full(self.size, MPI.BYTE.handle, f"u{handle_bytes}")
        self._places = np.zeros(4 * self.size, np.intc)
        shortcut = Shortcut(
            start=ctypes.cast(library.MPI_Ialltoallw, ctypes.c_void_p),
            test=ctypes.cast(library.MPI_Test, ctypes.c_void_p),
            handle_bytes=handle_bytes,
            most_bytes=_MOST_BYTES,
            communicator=MPI._addressof(self._communicator),
            types=self._handles.ctypes.data,
            places=self._places.ctypes.data,
        )

        def pending_request() -> MPI.Request:
            if shortcut.error:
                raise MPI.Exception(shortcut.error)
            return MPI.Request.fromhandle(shortcut.request)

        shortcut.finish = lambda: self._run(pending_request)
        return shortcut

    def abandon(self, status: int = 1) -> None:
        global _abort_status
        _abort_status = status

    def all_gather(self, send: Bytes, receive: Bytes) -> None:
        if receive.nbytes <= _MOST_BYTES:
            self._run(self._communicator.Iallgather, send, receive)
        else:
            counts = [send.nbytes] * self.size
            parts = self._parts(send, counts, [0] * self.size), self._parts(receive, counts)
            self._run(self._communicator.Ialltoallw, *parts)

    def all_to_all(
        self, send: Bytes, send_bytes: Sequence[int], receive: Bytes, receive_bytes: Sequence[int]
    ) -> None:
        # A rank knows only its own sizes. With Alltoallw it can describe them without asking the others.
        parts = self._parts(send, send_bytes), self._parts(receive, receive_bytes)
        self._run(self._communicator.Ialltoallw, *parts)

    def _parts(self, buffer: Bytes, counts: Sequence[int], offsets: list[int] | None = None) -> list[Any]:
        offsets = offsets or [0, *accumulate(counts[:-1])]
        if buffer.nbytes <= _MOST_BYTES:
            return [buffer, counts, offsets, self._plain_types]
        types = [self._call(_span, *part) for part in zip(offsets, counts, strict=True)]
        return [buffer, [min(count, 1) for count in counts], [0] * self.size, types]

    def _run(self, collective: Callable[..., MPI.Request], *messages: Any) -> None:
        request = None
        try:
            request = self._call(collective, *messages)
            if not self._call(request.Test):
                self._wait(request)
        except BaseException:
            _abandoned.append(request)
            self.abandon()
            raise
        for message in messages:
            if isinstance(message, list) and message[-1] is not self._plain_types:
                for datatype in message[-1]:
                    self._call(datatype.Free)

    def _wait(self, request: MPI.Request) -> None:
        start = time.monotonic()
        while not self._call(request.Test):
            waited = time.monotonic() - start
            if waited > self._timeout:
                raise TimeoutError(f"no answer within {self._timeout:g} s. {LIKELY_CAUSES}")
            if waited > _EAGER_SECONDS:
                time.sleep(min(waited * _NAP_SHARE, _LONGEST_NAP_SECONDS))
            else:
                os.sched_yield()


def _span(offset: int, count: int) -> MPI.Datatype:
    """A type of which one item is `count` bytes from `offset` on. Places inside a type have 64 bits."""
    step = (_MOST_BYTES + 1) // 2
    starts = range(offset, offset + count, step)
    lengths = [min(step, offset + count - start) for start in starts]
    return MPI.BYTE.Create_hindexed(lengths, list(starts)).Commit()


_turn = threading.Lock()


def _caller_for(thread_level: int) -> Callable[..., Any]:
    """Something that calls a function of MPI as the thread level allows."""

    def in_turn(function: Callable[..., Any], *arguments: Any) -> Any:
        with _turn:
            return function(*arguments)

    def on_main_thread(function: Callable[..., Any], *arguments: Any) -> Any:
        if not MPI.Is_thread_main():
            level = "FUNNELED" if thread_level == MPI.THREAD_FUNNELED else "SINGLE"
            raise MoespecError(
                f"MPI was started with MPI_THREAD_{level}, so the thread {threading.current_thread().name!r} "
                "may not use it. Use the thread that started MPI, or set mpi4py.rc.thread_level = 'multiple'"
            )
        return function(*arguments)

    callers: dict[int, Callable[..., Any]] = {
        MPI.THREAD_MULTIPLE: operator.call,
        MPI.THREAD_SERIALIZED: in_turn,
    }
    return callers.get(thread_level, on_main_thread)


# A collective cannot be cancelled, and MPI may still read the counts that its request holds.
_abandoned: list[MPI.Request | None] = []
_abort_status = 0


@cache
def _prepare_for_failure() -> None:
    atexit.register(_abort_job_after_failure)
    # MPICH 5 removes its files of shared memory only in MPI_Finalize. MPI_Init has waited until all ranks of
    # the host have mapped them, so their names can go now, and the memory goes with the last process.
    with suppress(OSError):
        for path in re.findall(
            rb"/dev/shm/mpich_shm_\w+$", Path("/proc/self/maps").read_bytes(), re.MULTILINE
        ):
            os.unlink(path)


def _abort_job_after_failure() -> None:
    """MPI_Finalize would wait for ranks that wait for this one. MPI_Abort ends them all."""
    if cause := _uncaught_exception() or _abort_status:
        set_abort_status(cause)
        sys.stdout.flush()
        time.sleep(_GRACE_SECONDS)


def _uncaught_exception() -> BaseException | None:
    # An interactive session and pytest leave exceptions here too, and go on.
    trace = getattr(sys, "last_traceback", None)
    return sys.last_value if trace and trace.tb_frame.f_back is None and not hasattr(sys, "ps1") else None

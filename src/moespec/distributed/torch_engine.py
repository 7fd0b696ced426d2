"""Collectives over a torch.distributed process group that can move CPU tensors, as gloo does."""

import atexit
import ctypes
import time
from collections.abc import Sequence
from datetime import timedelta
from weakref import WeakValueDictionary

import torch
from torch.distributed import ProcessGroup, Work
from torch.distributed.distributed_c10d import AllgatherOptions, AllToAllOptions  # type: ignore[attr-defined]

from .engine import LIKELY_CAUSES, Bytes

# torch does not look for Ctrl-C while it waits.
_LONGEST_WAIT = timedelta(seconds=0.25)
# torch has no time-out that means never, and a far longer one overflows its clock.
_TEN_YEARS = 3.2e8
_RELEASE_SECONDS = 5
# The buffers of finished collectives that torch's worker threads have yet to let go of.
_lent = WeakValueDictionary[int, Bytes]()


class TorchEngine:
    def __init__(self, group: ProcessGroup, timeout: float) -> None:
        self._group = group
        self.rank = group.rank()
        self.size = group.size()
        # A limit on the operation, not on our wait for it: a worker thread left blocked would keep the
        # process from ending.
        self._gather_options = AllgatherOptions()
        self._exchange_options = AllToAllOptions()
        self._gather_options.timeout = self._exchange_options.timeout = timedelta(
            seconds=min(timeout, _TEN_YEARS)
        )

    def all_gather(self, send: Bytes, receive: Bytes) -> None:
        views = receive.reshape(self.size, send.size), send.view()
        parts, own = map(torch.from_numpy, views)
        self._finish(self._group.allgather([list(parts)], [own], self._gather_options), views)

    def all_to_all(
        self, send: Bytes, send_bytes: Sequence[int], receive: Bytes, receive_bytes: Sequence[int]
    ) -> None:
        views = receive.view(), send.view()
        into, own = map(torch.from_numpy, views)
        sizes = list(receive_bytes), list(send_bytes)
        self._finish(self._group.alltoall_base(into, own, *sizes, self._exchange_options), views)

    def abandon(self, status: int = 1) -> None:
        """The others hear of this rank's exit when its connections close."""

    def _finish(self, work: Work, views: Sequence[Bytes]) -> None:
        """`views` are the arrays under its tensors, which nothing else refers to."""
        try:
            while not _has_ended(work):
                pass
        except RuntimeError as error:
            # The traceback may hold the views until the exit, so nobody could wait for their release.
            _keep_forever(work)
            raise ConnectionError(f"{LIKELY_CAUSES}. torch says: {error}") from None
        except BaseException:
            # The group's destructor would wait for the worker thread that is still in this collective.
            _keep_forever(self._group, work)
            raise
        _lent.update({id(view): view for view in views})


@atexit.register
def _await_release() -> None:
    """A worker thread needs the interpreter to free a buffer, and aborts the process if that has ended."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while _lent and time.monotonic() < deadline:
        time.sleep(0.001)


def _keep_forever(*objects: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def _has_ended(work: Work) -> bool:
    try:
        return work.wait(_LONGEST_WAIT)
    except RuntimeError:
        # Either the wait or the work has failed.
        return work.is_completed() and work.wait()

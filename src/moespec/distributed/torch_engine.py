"""Collectives over a torch.distributed process group that can move CPU tensors, as gloo does."""

import ctypes
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch.distributed import ProcessGroup, Work
from torch.distributed.distributed_c10d import AllgatherOptions, AllToAllOptions  # type: ignore[attr-defined]

from .engine import LIKELY_CAUSES, Bytes

# torch does not look for Ctrl-C while it waits.
_LONGEST_WAIT = timedelta(seconds=0.25)
# torch has no time-out that means never, and a far longer one overflows its clock.
_TEN_YEARS = 3.2e8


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
        parts = list(torch.from_numpy(receive.reshape(self.size, send.size)))
        self._finish(self._group.allgather([parts], [torch.from_numpy(send)], self._gather_options))

    def all_to_all(
        self, send: Bytes, send_bytes: Sequence[int], receive: Bytes, receive_bytes: Sequence[int]
    ) -> None:
        tensors = torch.from_numpy(receive), torch.from_numpy(send)
        self._finish(
            self._group.alltoall_base(*tensors, list(receive_bytes), list(send_bytes), self._exchange_options)
        )

    def abandon(self, status: int = 1) -> None:
        """The others hear of this rank's exit when its connections close."""

    def _finish(self, work: Work) -> None:
        try:
            while not _has_ended(work):
                pass
        except RuntimeError as error:
            raise ConnectionError(f"{LIKELY_CAUSES}. torch says: {error}") from None
        except BaseException:
            # The group's destructor would wait for the worker thread that is still in this collective.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._group, work)))
            raise


def _has_ended(work: Work) -> bool:
    try:
        return work.wait(_LONGEST_WAIT)
    except RuntimeError:
        # Either the wait or the work has failed.
        return work.is_completed() and work.wait()

"""Collectives over a torch.distributed process group that can move CPU tensors, as gloo does."""

from collections.abc import Sequence
from datetime import timedelta

import torch
from torch.distributed import ProcessGroup
from torch.distributed.distributed_c10d import AllgatherOptions, AllToAllOptions  # type: ignore[attr-defined]

from .engine import Bytes


class TorchEngine:
    def __init__(self, group: ProcessGroup, timeout: float) -> None:
        self._group = group
        self.rank = group.rank()
        self.size = group.size()
        # A limit on the operation, not on our wait for it: a worker thread left blocked would keep the
        # process from ending.
        self._gather_options = AllgatherOptions()
        self._exchange_options = AllToAllOptions()
        self._gather_options.timeout = self._exchange_options.timeout = timedelta(seconds=timeout)

    def all_gather(self, send: Bytes, receive: Bytes) -> None:
        parts = list(torch.from_numpy(receive.reshape(self.size, send.size)))
        self._group.allgather([parts], [torch.from_numpy(send)], self._gather_options).wait()

    def all_to_all(
        self, send: Bytes, send_bytes: Sequence[int], receive: Bytes, receive_bytes: Sequence[int]
    ) -> None:
        self._group.alltoall_base(
            torch.from_numpy(receive),
            torch.from_numpy(send),
            list(receive_bytes),
            list(send_bytes),
            self._exchange_options,
        ).wait()

"""Hands a communicator to the C++ kernels, as the table of functions that moespec.h declares."""

import ctypes
import math
import sys
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_uint32, c_void_p
from typing import Any, Self

import numpy as np

from moespec.errors import MoespecError
from moespec.runtime.library import c_library
from .engine import Bytes, Engine

DEFAULT_TIMEOUT = 60.0

_TABLE_VERSION = 1
_MESSAGE_BYTES = 512
_Memory = ctypes.c_uint8 * (1 << 40)
_AllGather = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_void_p, c_int64)
_AllToAll = CFUNCTYPE(c_void_p, c_void_p, c_void_p, POINTER(c_int64), c_void_p, POINTER(c_int64))


class _Table(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32),
        ("rank", c_int32),
        ("size", c_int32),
        ("state", c_void_p),
        ("all_gather", _AllGather),
        ("all_to_all", _AllToAll),
    )


class Group:
    """A registered group. It stays registered until `close`, or the end of a `with` block."""

    def __init__(self, name: str, engine: Engine) -> None:
        self.name = name
        self.rank = engine.rank
        self.size = engine.size
        self.bytes_sent = 0
        """What this rank has sent to the others so far."""
        self._engine = engine
        self._message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        self._table = _Table(
            _TABLE_VERSION,
            self.rank,
            self.size,
            None,
            _AllGather(self._reporting(self._all_gather)),
            _AllToAll(self._reporting(self._all_to_all)),
        )
        register = c_library().MoespecRegisterGroup
        register.restype = c_char_p
        if problem := register(name.encode(), ctypes.byref(self._table)):
            raise MoespecError(f"cannot register the group {name!r}: {problem.decode()}")
        _open_groups.add(self)

    def close(self) -> None:
        if self in _open_groups:
            c_library().MoespecUnregisterGroup(self.name.encode())
            _open_groups.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _all_gather(self, send: int, receive: int, count: int) -> None:
        self._engine.all_gather(_view(send, count), _view(receive, count * self.size))
        self.bytes_sent += count * (self.size - 1)

    def _all_to_all(self, send: int, send_counts: Any, receive: int, receive_counts: Any) -> None:
        sent, received = send_counts[: self.size], receive_counts[: self.size]
        self._engine.all_to_all(_view(send, sum(sent)), sent, _view(receive, sum(received)), received)
        self.bytes_sent += sum(sent) - sent[self.rank]

    def _reporting(self, collective: Callable[..., None]) -> Callable[..., int | None]:
        """An exception, Ctrl-C included, cannot pass through C, so it becomes the function's message."""

        def call(_state: None, *arguments: Any) -> int | None:
            try:
                collective(*arguments)
            except BaseException as error:
                message = str(error) or type(error).__name__
                self._message.value = message.encode("ascii", "replace")[: _MESSAGE_BYTES - 1]
                return ctypes.addressof(self._message)
            return None

        return call


# The library holds bare pointers to these groups' callbacks.
_open_groups: set[Group] = set()


def register_group(name: str, communicator: object, *, timeout: float = DEFAULT_TIMEOUT) -> Group:
    """Make `communicator` the group that nodes call `name`, for every session of this process.

    It is an `mpi4py.MPI.Intracomm` or a `torch.distributed.ProcessGroup`. A call fails when another rank
    keeps it waiting for `timeout` seconds. Registering involves no communication.
    """
    if not name or "\0" in name:
        raise MoespecError(f"{name!r} cannot name a group")
    if not 0 < timeout < math.inf:
        raise MoespecError(f"timeout must be a positive number of seconds, not {timeout}")
    return Group(name, _engine_for(communicator, timeout))


def _engine_for(communicator: object, timeout: float) -> Engine:
    # Whoever holds a communicator has imported its library. Importing the other one would start it.
    if (mpi := sys.modules.get("mpi4py.MPI")) and isinstance(communicator, mpi.Intracomm):
        from .mpi_engine import MpiEngine

        return MpiEngine(communicator, timeout)
    if (torch := sys.modules.get("torch.distributed")) and isinstance(communicator, torch.ProcessGroup):
        from .torch_engine import TorchEngine

        return TorchEngine(communicator, timeout)
    raise MoespecError(
        f"expected an mpi4py Intracomm or a torch.distributed ProcessGroup, got {type(communicator).__name__}"
    )


def _view(address: int, count: int) -> Bytes:
    # One array type for all lengths: ctypes would create, and cache, a class for each.
    return np.frombuffer(memoryview(_Memory.from_address(address)), np.uint8, count)

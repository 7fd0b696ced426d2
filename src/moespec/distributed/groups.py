"""Hands a communicator to the C++ kernels, as the table of functions that moespec.h declares."""

import _thread
import ctypes
import signal
import sys
from collections.abc import Iterator
from ctypes import CFUNCTYPE, c_char_p, c_int32, c_int64, c_uint32, c_void_p
from typing import Self

import numpy as np

from moespec.errors import MoespecError
from moespec.runtime.library import c_library
from .engine import Bytes, Engine, Shortcut

DEFAULT_TIMEOUT = 60.0

_TABLE_VERSION = 1
_MESSAGE_BYTES = 512
_Memory = ctypes.c_uint8 * (1 << 44)
_Resume = CFUNCTYPE(None)
_ALL_TO_ALL, _ALL_GATHER = 0, 1


class _Table(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32),
        ("rank", c_int32),
        ("size", c_int32),
        ("state", c_void_p),
        ("all_gather", c_void_p),
        ("all_to_all", c_void_p),
    )


class _Desk(ctypes.Structure):
    """Where the library leaves the arguments of a collective. collectives/relay.cc says why."""

    _fields_ = (
        ("resume", _Resume),
        ("rank", c_int64),
        ("size", c_int64),
        ("order", c_void_p),
        ("shortcut", ctypes.POINTER(Shortcut)),
        ("bytes_sent", c_int64),
        ("failure", c_void_p),
    )


class Group:
    """A registered group. It stays registered until `close`, or the end of a `with` block."""

    def __init__(self, name: str, engine: Engine, communicator: object = None) -> None:
        self.name = name
        self.rank = engine.rank
        self.size = engine.size
        self._engine = engine
        self._communicator = communicator
        self._message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        self._order = np.zeros(3 + 2 * self.size, np.int64)
        self._desk = _Desk(rank=self.rank, size=self.size, order=self._order.ctypes.data)
        self._shortcut: Shortcut | None = getattr(engine, "shortcut", None)
        if self._shortcut is not None:
            self._desk.shortcut = ctypes.pointer(self._shortcut)
        server = self._serve()
        next(server)
        self._desk.resume = _Resume(server.__next__)
        library = c_library()
        table = _Table(
            _TABLE_VERSION,
            self.rank,
            self.size,
            ctypes.addressof(self._desk),
            ctypes.cast(library.MoespecRelayAllGather, c_void_p),
            ctypes.cast(library.MoespecRelayAllToAll, c_void_p),
        )
        register = library.MoespecRegisterGroup
        register.restype = c_char_p
        if problem := register(name.encode(), ctypes.byref(table)):
            raise MoespecError(f"cannot register the group {name!r}: {problem.decode()}")
        _open_groups.add(self)

    @property
    def bytes_sent(self) -> int:
        """What this rank has sent to the others so far."""
        return int(self._desk.bytes_sent)

    def close(self) -> None:
        if self in _open_groups:
            c_library().MoespecUnregisterGroup(self.name.encode())
            _open_groups.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, exception: BaseException | None, _trace: object) -> None:
        if isinstance(exception, SystemExit) and exception.code:
            self._engine.abandon(exception.code if isinstance(exception.code, int) else 1)
        self.close()

    def _serve(self) -> Iterator[None]:
        """Each step makes the collective that is on the desk. There is none after a failure."""
        engine, desk, order, size = self._engine, self._desk, self._order.data, self.size
        shortcut = self._shortcut
        try:
            yield
            while True:
                kind, send, receive, *counts = order.tolist()
                sent, received = counts[:size], counts[size:]
                if kind == _ALL_TO_ALL:
                    engine.all_to_all(_view(send, sum(sent)), sent, _view(receive, sum(received)), received)
                elif kind == _ALL_GATHER:
                    engine.all_gather(_view(send, sent[0]), _view(receive, sum(received)))
                else:
                    assert shortcut is not None
                    shortcut.finish()
                desk.failure = None
                yield
        except GeneratorExit:
            raise
        except BaseException as error:  # It cannot pass through C.
            message = str(error) if isinstance(error, Exception) else ""
            self._message.value = (message or repr(error)).encode("ascii", "replace")[: _MESSAGE_BYTES - 1]
            desk.failure = ctypes.addressof(self._message)
            is_interrupt = isinstance(error, KeyboardInterrupt)
            engine.abandon()
            _failed_groups.append(self)
        if is_interrupt:
            # Ctrl-C again, for the session's caller. A plain call would raise it here, but Python does not
            # look for signals between `map` and the library.
            yield from map(_thread.interrupt_main, [signal.SIGINT])
        yield


# The library holds bare pointers to these groups' callbacks.
_open_groups: set[Group] = set()
# A collective that was given up may still read their engines' counts.
_failed_groups: list[Group] = []


def register_group(name: str, communicator: object, *, timeout: float = DEFAULT_TIMEOUT) -> Group:
    """Make `communicator` the group that nodes call `name`, for every session of this process.

    It is an `mpi4py.MPI.Intracomm` or a `torch.distributed.ProcessGroup`. A call fails when another rank
    keeps it waiting for `timeout` seconds, which may be `math.inf`. Registering involves no communication.
    """
    if not name or "\0" in name:
        raise MoespecError(f"{name!r} cannot name a group")
    return Group(name, engine_for(communicator, timeout), communicator)


def registered_communicators() -> dict[str, object]:
    """What `register_group` was given, by the names of the groups that are open."""
    return {group.name: group._communicator for group in list(_open_groups)}


def engine_for(communicator: object, timeout: float) -> Engine:
    if not timeout > 0:
        raise MoespecError(f"timeout must be a positive number of seconds, not {timeout}")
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

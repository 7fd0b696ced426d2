"""What a communication library must provide."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

Bytes: TypeAlias = npt.NDArray[np.uint8]

LIKELY_CAUSES = "One of them has died, hangs, or is not making this call"


class Shortcut(ctypes.Structure):
    """How the library starts an all-to-all of MPI without Python: collectives/relay.cc.

    An engine may have one as its `shortcut`.
    """

    _fields_ = (
        ("start", ctypes.c_void_p),
        ("test", ctypes.c_void_p),
        ("handle_bytes", ctypes.c_int64),
        ("most_bytes", ctypes.c_int64),
        ("communicator", ctypes.c_void_p),
        ("types", ctypes.c_void_p),
        ("places", ctypes.c_void_p),
        ("request", ctypes.c_uint64),
        ("error", ctypes.c_int64),
    )
    finish: Callable[[], None]
    """Takes over when that has failed, or takes long."""


class Engine(Protocol):
    """`MoespecCollectives` of moespec.h, in Python. A function raises if a peer does not answer in time."""

    rank: int
    size: int

    def all_gather(self, send: Bytes, receive: Bytes) -> None: ...

    def all_to_all(
        self, send: Bytes, send_bytes: Sequence[int], receive: Bytes, receive_bytes: Sequence[int]
    ) -> None: ...

    def abandon(self, status: int = 1) -> None:
        """This rank leaves while others may wait for it, so its exit must end them too."""

"""What a communication library must provide."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

Bytes: TypeAlias = npt.NDArray[np.uint8]

LIKELY_CAUSES = "One of them has died, hangs, or is not making this call"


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

"""A command that a launcher started on several ranks: joining them, and ending all with one message."""

import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

from moespec.errors import MoespecError
from moespec.text import plain_text
from .groups import engine_for

# A launcher ends every rank when one exits, so those that wait this long before they speak never do.
_GRACE_SECONDS, _TURN_SECONDS, _MOST_TURNS = 2.0, 0.25, 16
_INTERRUPTED = 128 + signal.SIGINT


@contextmanager
def _mpi_world(size: int) -> Iterator[object]:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second if it finds no MPI library
        raise MoespecError(
            f"running on {size} ranks needs mpi4py and an MPI library ({str(error).splitlines()[0]}); "
            "`pip install mpi4py` uses your own MPI, and `pip install '.[mpi]'` in the checkout brings one"
        ) from None
    # The first engine unlinks MPI's shared memory, which any exit from here on would leave behind.
    if engine_for(MPI.COMM_WORLD, math.inf).size != size:
        raise MoespecError(
            f"{size} ranks were started, but mpi4py sees {MPI.COMM_WORLD.size}: it uses "
            f"{MPI.get_vendor()[0]}, so start the command with that library's mpiexec"
        )
    yield MPI.COMM_WORLD


@contextmanager
def _gloo_world(size: int) -> Iterator[object]:
    try:
        from torch import distributed

        distributed.init_process_group("gloo")
    except (ImportError, RuntimeError, ValueError) as error:
        raise MoespecError(f"cannot join the {size} ranks through torch.distributed: {error}") from None
    yield distributed.group.WORLD
    distributed.destroy_process_group()


@dataclass(frozen=True)
class _Launcher:
    """The variables that it sets."""

    sign: str
    size: str
    rank: str
    world: Callable[[int], AbstractContextManager[object]]


# One may be started by another, as torchrun is by srun, so the innermost comes first.
_LAUNCHERS = (
    _Launcher("TORCHELASTIC_RUN_ID", "WORLD_SIZE", "RANK", _gloo_world),
    _Launcher("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", _mpi_world),
    _Launcher("PMI_SIZE", "PMI_SIZE", "PMI_RANK", _mpi_world),
    _Launcher("PMIX_RANK", "SLURM_STEP_NUM_TASKS", "PMIX_RANK", _mpi_world),
)


@dataclass(frozen=True)
class Job:
    size: int
    rank: int
    world: Callable[[int], AbstractContextManager[object]]
    overlooks_early_exits: bool
    """MPICH's launcher overlooks a rank that exits before it has joined, unless a signal ended it."""

    @contextmanager
    def joined(self) -> Iterator[object]:
        """The communicator of all ranks. An error in the block, or Ctrl-C, ends the process at once."""
        self._end_at_interrupt()
        by_signal = self.overlooks_early_exits
        try:
            with self.world(self.size) as communicator:
                by_signal = False
                yield communicator
        except (MoespecError, OSError, MemoryError) as error:
            self._leave(str(error) or type(error).__name__, 2, by_signal)
        except Exception:
            self._leave(traceback.format_exc(), 1, by_signal)

    def _end_at_interrupt(self) -> None:
        """A thread of its own, since Python's handlers wait until a kernel or a collective returns."""
        signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGINT, lambda *_: None)

        def watch() -> None:
            while os.read(signals, 1)[0] != signal.SIGINT:
                pass
            self._leave("interrupted", _INTERRUPTED)

        threading.Thread(target=watch, daemon=True).start()

    def _leave(self, message: str, status: int, by_signal: bool = False) -> NoReturn:
        """Without Python's own ending, in which MPI would wait for the other ranks."""
        _leaving.acquire()
        if self.rank:
            time.sleep(_GRACE_SECONDS + _TURN_SECONDS * min(self.rank, _MOST_TURNS))
        source = f"moespec, rank {self.rank}" if self.rank else "moespec"
        with suppress(OSError):
            os.write(2, f"{source}: {plain_text(message)}\n".encode(errors="backslashreplace"))
        if by_signal:
            signal.raise_signal(signal.SIGTERM)
        os._exit(status)


_leaving = threading.Lock()


def current_job(variables: Mapping[str, str] = os.environ) -> Job | None:
    """None unless this process is one of several ranks."""
    launcher = next((each for each in _LAUNCHERS if each.sign in variables), None)
    if launcher is None:
        return None

    def number(name: str, default: int) -> int:
        text = variables.get(name, str(default))
        if not text.isdecimal():
            raise MoespecError(f"the launcher's variable {name} is {text!r}, which is not a count")
        return int(text)

    size, rank = number(launcher.size, 1), number(launcher.rank, 0)
    return Job(size, rank, launcher.world, "MPI_LOCALNRANKS" in variables) if size > 1 else None

"""Starting worker processes on this host, and ending every one of them."""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterable

import psutil

from moespec.conformance.execution import MAX_LOG
from . import wire

_WORKER = f"{__package__}.worker"
_RECOUNT_SECONDS = 0.5


def missing_launcher(launcher: str) -> str | None:
    """What to install before several ranks can be started, if anything."""
    if launcher == "torch":
        present = importlib.util.find_spec("torch") is not None
        return None if present else "several ranks need torchrun: pip install 'moespec[torch]'"
    present = importlib.util.find_spec("mpi4py") is not None and _mpiexec() is not None
    return None if present else "several ranks need mpi4py and mpiexec: pip install 'moespec[mpi]'"


def _mpiexec() -> str | None:
    # The one beside this Python matches the MPI library that mpi4py loads.
    return shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")


def _command(launcher: str, ranks: int) -> list[str]:
    # -P keeps files in the current folder from shadowing the libraries that a worker imports.
    worker = [sys.executable, "-P", "-m", _WORKER]
    if ranks == 1:
        return worker
    if launcher == "mpi":
        return [str(_mpiexec()), "-n", str(ranks), *worker]
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*torchrun, f"--nproc-per-node={ranks}", "--no-python", *worker]


def _environment(ranks: int, token: str) -> dict[str, str]:
    defaults = {}
    if ranks > 1:
        defaults = {
            "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // ranks)),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            # Open MPI 4 and 5 refuse more ranks than cores unless they are told.
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
            "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        }
    return {
        **defaults,
        **os.environ,
        wire.TOKEN_VARIABLE: token,
        wire.PATH_VARIABLE: os.pathsep.join(sys.path),
    }


class Launch:
    """A worker, or a launcher and its ranks. In their own session, they leave Ctrl-C to the runner."""

    def __init__(self, spec: str, launcher: str, ranks: int, socket_path: str, token: str) -> None:
        self._process = subprocess.Popen(
            [*_command(launcher, ranks), spec, socket_path, str(ranks)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_environment(ranks, token),
            start_new_session=True,
        )
        assert self._process.stdout is not None
        self.output = self._process.stdout
        os.set_blocking(self.output.fileno(), False)
        self.ranks = ranks
        self._tail = b""
        self.workers: list[psutil.Process] = []
        self._families: list[set[psutil.Process]] = []
        self._counted = time.monotonic()

    def adopt(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self.workers.append(psutil.Process(pid))
            self._families.append({self.workers[-1]})

    def status(self) -> int | None:
        return self._process.poll()

    def drain(self) -> bool:
        """Keep the end of what has been printed. False once nobody can print any more."""
        for _ in range(64):
            try:
                chunk = os.read(self.output.fileno(), 1 << 16)
            except BlockingIOError:
                break
            if not chunk:
                return False
            self._tail = (self._tail + chunk)[-16 * MAX_LOG :]
        return True

    def peek_output(self) -> str:
        self.drain()
        return self._tail.decode(errors="replace")

    def take_output(self) -> str:
        text, self._tail = self.peek_output(), b""
        return text

    def largest_memory(self) -> int:
        """The resident bytes of the rank that holds most, with the processes that it started."""
        # Finding children means reading every process of the system, so it is done seldom.
        if time.monotonic() - self._counted > _RECOUNT_SECONDS * len(self.workers):
            self._families = [_family([worker]) for worker in self.workers]
            self._counted = time.monotonic()
        return max((sum(map(_resident, family)) for family in self._families), default=0)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.status() is None and time.monotonic() < deadline:
            self.drain()
            time.sleep(0.005)

    def kill(self) -> None:
        """End the launcher, the ranks, and whatever they started, even where a parent died first."""
        roots = list(self.workers)
        if self.status() is None:
            roots.append(psutil.Process(self._process.pid))
        family = _family(roots).union(*self._families)
        # mpiexec and torchrun make each rank the leader of a process group.
        for leader in {self._process.pid, *(worker.pid for worker in self.workers)}:
            with contextlib.suppress(OSError):
                os.killpg(leader, signal.SIGKILL)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()
        self.output.close()


def _family(roots: Iterable[psutil.Process]) -> set[psutil.Process]:
    family = set()
    for root in roots:
        with contextlib.suppress(psutil.Error):
            family |= {root, *root.children(recursive=True)}
    return family


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0

"""Starting worker processes on this host, and ending every one of them."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import time

import psutil

from moespec.conformance.execution import MAX_LOG
from . import reaper, wire
from .environment import Environment

_RECOUNT_SECONDS = 0.5
# Of a flood of output, this much is kept from each end.
_KEPT_BYTES = 16 * MAX_LOG


def missing_launcher(launcher: str, python: Environment) -> str | None:
    """What to install before several ranks can be started, if anything."""
    if launcher == "torch":
        if python.has("torch"):
            return None
        return f"several ranks need torchrun; {python.how_to_install('torch', 'torch')}"
    if python.has("mpi4py") and _mpiexec(python):
        return None
    return f"several ranks need mpi4py and mpiexec; {python.how_to_install('mpi', 'mpi4py', 'mpich')}"


def _mpiexec(python: Environment) -> str | None:
    # The one beside that Python matches the MPI library that its mpi4py loads.
    return shutil.which("mpiexec", path=python.scripts) or shutil.which("mpiexec")


def _command(python: Environment, launcher: str, ranks: int) -> list[str]:
    worker = python.command("worker")
    if ranks == 1:
        return worker
    if launcher == "mpi":
        return [str(_mpiexec(python)), "-n", str(ranks), *worker]
    torchrun = [*python.command("torchrun"), "--standalone", "--local-addr=127.0.0.1"]
    return [*torchrun, f"--nproc-per-node={ranks}", "--no-python", *worker]


def _defaults(ranks: int) -> dict[str, str]:
    if ranks == 1:
        return {}
    return {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // ranks)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        # Open MPI 4 and 5 refuse more ranks than cores unless they are told.
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }


class Launch:
    """A worker, or a launcher and its ranks. In their own session, they leave Ctrl-C to the runner."""

    def __init__(
        self, python: Environment, spec: str, launcher: str, ranks: int, socket_path: str, token: str
    ) -> None:
        marks = {wire.TOKEN_VARIABLE: token, reaper.VARIABLE: secrets.token_hex(16)}
        self._guard = reaper.Guard(marks[reaper.VARIABLE])
        self._process = subprocess.Popen(
            [*_command(python, launcher, ranks), spec, socket_path, str(ranks)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**_defaults(ranks), **python.variables(), **marks},
            start_new_session=True,
        )
        self._guard.watch(self._process.pid)
        assert self._process.stdout is not None
        self.output = self._process.stdout
        os.set_blocking(self.output.fileno(), False)
        self.ranks = ranks
        self._printed = b""
        self.workers: list[psutil.Process] = []
        self._families: list[set[psutil.Process]] = []
        self._counted = time.monotonic()

    def adopt(self, pid: int) -> None:
        self._guard.watch(pid)
        with contextlib.suppress(psutil.Error):
            self.workers.append(psutil.Process(pid))
            self._families.append({self.workers[-1]})

    def status(self) -> int | None:
        return self._process.poll()

    def drain(self) -> bool:
        """Keep what has been printed. False once nobody can print any more."""
        for _ in range(64):
            try:
                chunk = os.read(self.output.fileno(), 1 << 16)
            except BlockingIOError:
                break
            if not chunk:
                return False
            self._printed += chunk
            if len(self._printed) > 2 * _KEPT_BYTES:
                self._printed = self._printed[:_KEPT_BYTES] + b"\n" + self._printed[1 - _KEPT_BYTES :]
        return True

    def peek_output(self) -> str:
        self.drain()
        return self._printed.decode(errors="replace")

    def take_output(self) -> str:
        text, self._printed = self.peek_output(), b""
        return text

    def largest_memory(self) -> int:
        """The resident bytes of the rank that holds most, with the processes that it started."""
        # Finding children means reading every process of the system, so it is done seldom.
        if time.monotonic() - self._counted > _RECOUNT_SECONDS * len(self.workers):
            self._families = [reaper.family_of([worker]) for worker in self.workers]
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
        family = reaper.family_of(roots).union(*self._families)
        # mpiexec and torchrun make each rank the leader of a process group.
        reaper.end({self._process.pid, *(worker.pid for worker in self.workers)}, family)
        self._process.wait()
        self.output.close()
        self._guard.dismiss()


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0

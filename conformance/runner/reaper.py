"""Ending a launch's processes. Run as a program, it does so for a runner that was killed."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterable

import psutil

VARIABLE = "MOESPEC_LAUNCH"


class Guard:
    """A shell that reads process ids until the runner's end closes its pipe, and only then starts the reaper.

    A worker cannot be trusted to notice by itself: it may hang with the interpreter's lock held.
    """

    def __init__(self, launch_id: str) -> None:
        script = 'while read -r pid; do set -- "$@" "$pid"; done; exec "$@"'
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", script, "moespec-guard", sys.executable, "-P", __file__, launch_id],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def watch(self, pid: int) -> None:
        assert self._shell.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._shell.stdin.write(b"%d\n" % pid)

    def dismiss(self) -> None:
        self._shell.kill()
        self._shell.communicate()


def family_of(roots: Iterable[psutil.Process]) -> set[psutil.Process]:
    family = set()
    for root in roots:
        with contextlib.suppress(psutil.Error):
            family |= {root, *root.children(recursive=True)}
    return family


def end(leaders: Iterable[int], processes: Iterable[psutil.Process]) -> None:
    for leader in leaders:
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _reap(launch_id: str, *pids: str) -> None:
    """A process whose parent has gone already is known by a variable that it inherited."""
    leaders = set(map(int, pids))
    everyone = psutil.process_iter(["environ"])
    ours = (
        each
        for each in everyone
        if each.pid in leaders or (each.info["environ"] or {}).get(VARIABLE) == launch_id
    )
    end(leaders, family_of(ours))


if __name__ == "__main__":
    _reap(*sys.argv[1:])

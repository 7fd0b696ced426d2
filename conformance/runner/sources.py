"""The files that a backend is made of, so that a later run can tell whether it is still the same.

A worker notes each file that it runs, loads, reads or names to another program, as it does so. It appends
to a file of the runner's, which a crash cannot take with it.
"""

import contextlib
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

_VARIABLE = "MOESPEC_SOURCES"
# The state of a file that the backend wrote itself, such as a cache or a log.
_OWN = "own"
_ABSENT = "absent"
# Before the state of a file that is younger than the run, and may be a compiler's temporary one.
_YOUNG = "young "
_WRITING = os.O_WRONLY | os.O_TRUNC | os.O_CREAT


def _state(path: str) -> str:
    """The time of the last change is the system's own, which no copy or archive can set."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return _ABSENT
    return (
        f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}" if stat.S_ISREG(status.st_mode) else ""
    )


class Sources:
    """The runner's side: the state in which the workers first found each path."""

    def __init__(self, notes: IO[bytes]) -> None:
        self._notes = notes
        self._unread = b""
        self.states: dict[str, str] = {}

    def news(self) -> dict[str, str]:
        """What was noted since the last call."""
        *lines, self._unread = (self._unread + self._notes.read()).split(b"\n")
        return absorb(self.states, map(json.loads, lines))

    def changed_since(self, earlier: Mapping[str, str]) -> str | None:
        """A file that is not as an earlier run found it."""
        self.news()
        for path, then in earlier.items():
            now = _state(path)
            vanished = now == _ABSENT and then.startswith(_YOUNG)
            if then != _OWN and now != then.removeprefix(_YOUNG) and not vanished:
                return path
        return None

    def added_since(self, earlier: Mapping[str, str]) -> str | None:
        """A file that an earlier run did without, such as a module that now shadows another."""
        self.news()
        old = (path for path, state in self.states.items() if state[:1].isdigit())
        return next((path for path in old if path not in earlier), None)


def absorb(states: dict[str, str], notes: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Keep each path's first state, until the backend writes there itself. Returns what that changed."""
    changes = {}
    for path, state in notes:
        if path not in states or state == _OWN != states[path]:
            changes[path] = states[path] = state
    return changes


@contextlib.contextmanager
def collecting() -> Iterator[Sources]:
    """Workers that are started inside the block note their files."""
    with tempfile.NamedTemporaryFile("rb", buffering=0, prefix="moespec-sources-") as notes:
        os.environ[_VARIABLE] = f"{os.stat(notes.name).st_ctime_ns} {notes.name}"
        try:
            yield Sources(notes)
        finally:
            os.environ.pop(_VARIABLE, None)


class _Watcher:
    def __init__(self, started: int, notes: str) -> None:
        self._started = started
        self._notes = os.open(notes, os.O_WRONLY | os.O_APPEND)
        self._seen: set[tuple[object, bool]] = set()
        self._maps: set[bytes] = set()

    def note(self, name: object, *, own: bool = False) -> None:
        if not isinstance(name, str | bytes | os.PathLike) or (name, own) in self._seen:
            return
        self._seen.add((name, own))
        path = os.path.abspath(os.fsdecode(name))
        if path.startswith(("/proc/", "/sys/")) or "/__pycache__/" in path:
            return
        if state := _OWN if own else _state(path):
            young = state[0].isdigit() and int(state.split()[-1]) > self._started
            os.write(self._notes, f"{json.dumps([path, _YOUNG * young + state])}\n".encode())

    def note_libraries(self) -> None:
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as file:
            known, self._maps = self._maps, set(file.read().splitlines())
            for line in self._maps - known:
                # A mapping that can be written and is shared is a rank's mailbox.
                if b" /" in line and b" rw-s " not in line and not line.endswith(b" (deleted)"):
                    self.note(line[line.index(b" /") + 1 :])

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        # An error here would be raised in the backend's code.
        with contextlib.suppress(Exception):
            for name, own in _EVENTS[event](*arguments):
                self.note(name, own=own)


def _command(words: Any) -> list[tuple[object, bool]]:
    """A program, and those of its arguments that are files."""
    texts = [
        os.fsdecode(each) for each in ([words] if isinstance(words, str | bytes | os.PathLike) else words)
    ]
    names = [*texts, *(word for text in texts for word in text.split())]
    return [(path, False) for name in names if (path := name if os.path.isfile(name) else shutil.which(name))]


# Python's audit events -> the files that each names, and whether it writes them.
_EVENTS: dict[str, Callable[..., list[tuple[object, bool]]]] = {
    "open": lambda path, _, flags: [(path, bool(flags & _WRITING))],
    "os.rename": lambda _, target, *__: [(target, True)],
    "exec": lambda code: [] if code.co_filename.startswith("<") else [(code.co_filename, False)],
    "import": lambda _, extension, *__: [(extension, False)],
    "ctypes.dlopen": lambda name: [(name, False)],
    "subprocess.Popen": lambda _, words, *__: _command(words),
    "os.system": _command,
}
_watchers: list[_Watcher] = []


def watch() -> None:
    """In a worker: note the files from now on, if the runner collects them."""
    started, _, notes = os.environ.pop(_VARIABLE, "").partition(" ")
    # A launcher may have put this rank on another host.
    with contextlib.suppress(OSError, ValueError):
        _watchers.append(watcher := _Watcher(int(started), notes))
        for module in list(sys.modules.values()):
            watcher.note(getattr(module, "__file__", None))
        sys.addaudithook(watcher.audit)


def note_libraries() -> None:
    """In a worker: note what compiled code has loaded, of which Python hears nothing."""
    for watcher in _watchers:
        watcher.note_libraries()

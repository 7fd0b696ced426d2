"""The runner's side of a group of workers: one rank or several, started here or by the user."""

import contextlib
import hmac
import re
import secrets
import selectors
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

from moespec import __version__
from moespec.conformance.backend import Unavailable
from moespec.conformance.execution import MAX_LOG, BackendCall, Outcome, Trouble, combine
from moespec.spec.tensors import Tensors
from moespec.text import excerpt, shorten
from . import wire
from .environment import Environment
from .launch import Launch

_POLL_SECONDS = 0.05
# After one rank has raised, the others may be waiting for it in a collective that will never end.
_STRAGGLER_SECONDS = 5.0
_MIN_START_SECONDS = 120.0
_LONGEST_SOCKET_PATH = 90
_LAST_WORDS = 1700

# What `declared_by` gives.
Declared: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Limits:
    """What one rank may spend on one call."""

    seconds: float
    memory_bytes: int

    @property
    def start_seconds(self) -> float:
        return max(self.seconds, _MIN_START_SECONDS)


class StartError(Unavailable):
    """The backend did not start. `declared` is what its class claims, if that could be read."""

    def __init__(
        self, reason: str, declared: Declared | None = None, spec: str = "", python: str = ""
    ) -> None:
        where = f"in '{python}'" if python else "here"
        super().__init__(f"the backend '{spec}' cannot run {where}: {reason}" if spec else reason)
        self.reason = reason
        self.declared = declared


class _Lost(Exception):
    """The workers are beyond use."""

    def __init__(self, trouble: Trouble, message: str) -> None:
        self.outcome = Outcome(trouble=trouble, message=message)


class Workers:
    """Ranks that run calls together. Once one of them is lost, all are ended and `alive` is False."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.declared: Declared = {}
        self._launch: Launch | None = None
        self._sockets: list[socket.socket] = []
        self._busy = True
        self._kept: Tensors = {}

    @classmethod
    def start(
        cls,
        python: Environment,
        spec: str,
        limits: Limits,
        launcher: str = "",
        ranks: int = 1,
        like: Declared | None = None,
    ) -> "Workers":
        """Start the ranks on this host. Each must claim the same as ``like``, the run's first worker."""
        workers, token = cls(limits), secrets.token_hex(16)
        short = len(tempfile.gettempdir()) < _LONGEST_SOCKET_PATH - 20
        folder = tempfile.mkdtemp(prefix="moespec-", dir=None if short else "/tmp")
        try:
            with socket.socket(socket.AF_UNIX) as listener, workers._starting():
                listener.bind(f"{folder}/s")
                listener.listen(ranks)
                workers._launch = Launch(python, python.locate(spec), launcher, ranks, f"{folder}/s", token)
                workers._admit(listener, token, ranks, like)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return workers

    @classmethod
    def join(cls, listener: socket.socket, token: str, limits: Limits, like: Declared) -> "Workers":
        """Wait for ranks that the user starts, as many as they say they are."""
        workers = cls(limits)
        with workers._starting():
            workers._admit(listener, token, None, like)
        return workers

    @property
    def alive(self) -> bool:
        return bool(self._sockets)

    @property
    def size(self) -> int:
        return len(self._sockets)

    @property
    def hosts(self) -> int:
        """From how many addresses ranks joined."""
        return len({peer.getpeername()[0] for peer in self._sockets})

    def run(self, call: BackendCall) -> Outcome:
        self._busy = True
        try:
            outcome = self._exchange(call)
        except _Lost as lost:
            outcome = lost.outcome
        printed = self._launch.take_output() if self._launch else ""
        if self._busy:
            self.close()
        # Neither the traceback nor what was printed may crowd the other out.
        printed = excerpt(printed, max(MAX_LOG - len(outcome.log), MAX_LOG // 2))
        return replace(
            outcome, log=excerpt(outcome.log, MAX_LOG - len(printed)) + printed if outcome.log else printed
        )

    def close(self) -> None:
        """Let idle workers exit by themselves, then end whatever is left."""
        sockets, self._sockets = self._sockets, []
        launch, self._launch = self._launch, None
        try:
            if not self._busy:
                for peer in sockets:
                    with contextlib.suppress(OSError):
                        wire.send(peer, {"stop": True})
                if launch:
                    launch.wait(_STRAGGLER_SECONDS)
        finally:
            if launch:
                launch.kill()
            for peer in sockets:
                peer.close()

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
            self._busy = False
        except _Lost as lost:
            last_words = excerpt(self._launch.take_output().strip(), _LAST_WORDS) if self._launch else ""
            raise StartError(f"{lost.outcome.message}\n{last_words}".strip()) from None
        finally:
            if self._busy:
                self.close()

    def _admit(
        self, listener: socket.socket, token: str, expected: int | None, like: Declared | None
    ) -> None:
        deadline = time.monotonic() + self.limits.start_seconds
        ready: dict[int, socket.socket] = {}
        while expected is None or len(ready) < expected:
            peer = self._readable([listener, *self._sockets], deadline)
            if peer is None:
                raise _Lost("timeout", f"it was not ready within {self.limits.start_seconds:g} s")
            if peer is listener:
                self._greet(listener.accept()[0], token)
                continue
            message, _ = self._receive(peer, "the worker")
            if "unavailable" in message:
                raise StartError(str(message["unavailable"]), message["backend"])
            if like:
                _require_alike(message, like)
            expected = expected or message["ranks"]
            if message["ranks"] != expected or message["rank"] in ready:
                raise StartError("its ranks do not form one group; is the launcher from another MPI library?")
            ready[message["rank"]] = peer
            if message["rank"] == 0:
                self.declared = message["backend"]
        self._sockets = [ready[rank] for rank in range(expected)]

    def _greet(self, peer: socket.socket, token: str) -> None:
        """Keep a connection only if it knows the token."""
        peer.settimeout(_STRAGGLER_SECONDS)
        with contextlib.suppress(OSError):
            hello, _ = wire.receive(peer)
            if hmac.compare_digest(ascii(hello.get("token")), ascii(token)):
                peer.settimeout(self.limits.seconds)
                wire.hasten(peer)
                self._sockets.append(peer)
                if self._launch:
                    self._launch.adopt(hello["pid"])
                return
        peer.close()

    def _exchange(self, call: BackendCall) -> Outcome:
        ranks = min(len(call.inputs), self.size)
        request = {
            "op": call.op,
            "attrs": dict(call.attrs),
            "seconds": self.limits.seconds,
            "max_output_bytes": call.max_output_bytes,
            "layout": call.layout,
        }
        inputs = self._unsent(call.inputs)
        request["keep"] = list(self._kept)
        for rank, peer in enumerate(self._sockets):
            try:
                wire.send(peer, request, inputs if self.size == 1 else inputs[rank : rank + 1])
            except OSError:
                self._died(self._name(rank))
        deadline = time.monotonic() + self.limits.seconds
        waiting = {peer: rank for rank, peer in enumerate(self._sockets)}
        answers: dict[int, Outcome] = {}
        while waiting and (answering := self._readable(list(waiting), deadline)):
            rank = waiting.pop(answering)
            message, outputs = self._receive(answering, self._name(rank), call.max_output_bytes)
            if rank < ranks:
                answers[rank] = Outcome(outputs, message["trouble"], message["message"], message["log"])
            if message["trouble"] and not call.must_refuse:
                deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
        if self._launch:
            # A leak may grow only in calls that are too short to be sampled.
            self._check_memory(self._launch)
        self._busy = bool(waiting)
        outcome = combine(answers, ranks)
        if outcome.trouble == "modified":
            self._kept = {}
        if waiting and (call.must_refuse or not outcome.trouble):
            late = " and ".join(self._name(rank) for rank in waiting.values())
            raise _Lost(
                "timeout", f"{late} did not answer within the time limit of {self.limits.seconds:g} s"
            )
        return outcome

    def _unsent(self, inputs: list[Tensors]) -> list[Tensors]:
        """A worker keeps the read-only inputs of a call on one rank, while calls go on using them."""
        if len(inputs) != 1:
            self._kept = {}
            return inputs
        unsent = {name: array for name, array in inputs[0].items() if array is not self._kept.get(name)}
        self._kept = {name: array for name, array in inputs[0].items() if not array.flags.writeable}
        return [unsent]

    def _name(self, rank: int) -> str:
        return "the worker" if self.size == 1 else f"rank {rank}"

    def _receive(
        self, peer: socket.socket, who: str, max_bytes: int = 0
    ) -> tuple[dict[str, Any], list[Tensors]]:
        try:
            return wire.receive(peer, max_bytes)
        except OSError:
            self._died(who)

    def _readable(self, peers: list[socket.socket], deadline: float) -> socket.socket | None:
        """Wait for one of the sockets, while watching the processes. None at the deadline."""
        launch = self._launch
        with selectors.DefaultSelector() as selector:
            for peer in peers:
                selector.register(peer, selectors.EVENT_READ)
            if launch:
                selector.register(launch.output, selectors.EVENT_READ)
            inspected = time.monotonic()
            while True:
                for key, _ in selector.select(_POLL_SECONDS):
                    if isinstance(key.fileobj, socket.socket):
                        return key.fileobj
                    if launch and not launch.drain():
                        selector.unregister(launch.output)
                now = time.monotonic()
                if now > deadline:
                    return None
                if launch and now - inspected >= _POLL_SECONDS:
                    inspected = now
                    self._inspect(launch)

    def _inspect(self, launch: Launch) -> None:
        if launch.status() is not None:
            self._died("the worker" if self.size <= 1 else "the launcher")
        self._check_memory(launch)

    def _check_memory(self, launch: Launch) -> None:
        if launch.largest_memory() > self.limits.memory_bytes:
            raise _Lost(
                "memory", f"a worker passed the memory limit of {self.limits.memory_bytes / 2**30:g} GiB"
            )

    def _died(self, who: str) -> NoReturn:
        if self._launch is None:
            raise _Lost("crash", f"the connection to {who} was lost; its launcher's output says why")
        # A rank is its launcher's child, so only the launcher can tell how it ended.
        self._launch.wait(_STRAGGLER_SECONDS)
        raise _Lost("crash", shorten(f"{who} {_how_it_ended(self._launch)}"))


def _require_alike(ready: dict[str, Any], first: Declared) -> None:
    """A certificate states one set of claims. A rank that fell back to the CPU must not pass under them."""
    if ready.get("version") != __version__:
        raise StartError(f"rank {ready['rank']} has another version of moespec than {__version__}")
    if changed := [key for key in first if key != "device" and ready["backend"].get(key) != first[key]]:
        raise StartError(f"the claims of rank {ready['rank']} differ from the run's in {', '.join(changed)}")


def _how_it_ended(launch: Launch) -> str:
    status = launch.status()
    if status is None:
        return "closed its connection"
    if launch.ranks > 1:
        reported = re.search(r"[Ss]ignal (\d+)|exitcode *: -(\d+)", launch.peek_output())
        status = -int(reported[1] or reported[2]) if reported else None
    if status is None:
        return "exited"
    if status >= 0:
        return f"exited with status {status}"
    if -status not in signal.Signals.__members__.values():
        return f"was killed by signal {-status}"
    hint = "; the system may have run out of memory" if -status == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name} ({signal.strsignal(-status)}){hint}"

"""The process in which a backend lives: one rank, which runs the calls that the runner sends."""

import contextlib
import faulthandler
import os
import queue
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

from moespec import __version__
from moespec.conformance.backend import Backend
from moespec.conformance.discovery import declared_by, find_backend
from moespec.conformance.execution import BackendCall, Outcome, describe_error, execute, with_notes
from moespec.conformance.memory import with_room
from moespec.errors import MoespecError
from moespec.spec.registry import operators
from moespec.spec.tensors import ML_DTYPES, Tensors, dtype_of
from moespec.text import plain_text
from . import sources, wire
from .groups import World, join_world

# The runner enforces the time limit. Out of its reach, a worker ends itself this much later.
_GRACE_SECONDS = 10
# The descriptor, since an adapter may put anything in the place of sys.stderr.
_STDERR = 2


def serve(spec: str, runner: socket.socket, *, among_ranks: bool) -> int:
    """Start the backend and run calls until the runner says stop. Returns the exit status."""
    faulthandler.enable()
    with contextlib.suppress(OSError):
        # If memory runs out, the kernel should end this process and not the runner.
        Path("/proc/self/oom_score_adj").write_text("1000")
    wire.hasten(runner)
    wire.send(runner, {"token": os.environ.get(wire.TOKEN_VARIABLE, ""), "pid": os.getpid()})
    requests: queue.SimpleQueue[tuple[dict[str, Any], list[Tensors]]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(runner, requests), daemon=True).start()

    declared = None
    try:
        backend_class = find_backend(spec)
        with contextlib.suppress(Exception):
            declared = declared_by(backend_class)
        backend = backend_class()
        declared = declared_by(backend)
        _load_types(declared["supports"])
        world = join_world(backend) if among_ranks else None
    except Exception as error:
        reason = with_notes(error) if isinstance(error, MoespecError) else _with_place(error)
        print(f"moespec worker: {plain_text(reason)}", file=sys.stderr)
        wire.send(runner, {"unavailable": reason, "backend": declared})
        return 2
    rank, ranks = (world.rank, world.size) if world else (0, 1)
    sources.note_libraries()
    wire.send(runner, {"rank": rank, "ranks": ranks, "backend": declared, "version": __version__})

    kept: Tensors = {}
    try:
        while _answer(runner, backend, world, kept, *requests.get()):
            pass
    except SystemExit as error:
        _leave(error.code if isinstance(error.code, int) else int(error.code is not None))
    except BaseException:
        traceback.print_exc()
        _leave(1)
    if world:
        world.close()
    return 0


def _load_types(supports: dict[str, list[str]]) -> None:
    """Import ml_dtypes now if a call may need it, and not within that call's time."""
    dtypes = {dtype for each in supports.values() for dtype in each}
    for op in (op for op in operators() if supports.get(op.name)):
        first, *others = (*op.inputs.values(), *op.outputs.values())
        dtypes.update(dtype for each in others if each.type != first.type for dtype in each.dtypes)
    # If it is missing, the runner says so.
    with contextlib.suppress(ModuleNotFoundError):
        for dtype in dtypes.intersection(ML_DTYPES):
            dtype_of(dtype)


def _answer(
    runner: socket.socket,
    backend: Backend,
    world: World | None,
    kept: Tensors,
    request: dict[str, Any],
    inputs: list[Tensors],
) -> bool:
    """False if the request is to stop. ``kept`` has the inputs that the runner need not send again."""
    if "stop" in request:
        return False
    # This timer needs no interpreter lock, so it also ends a hang inside a C extension.
    faulthandler.dump_traceback_later(request["seconds"] + _GRACE_SECONDS, exit=True, file=_STDERR)
    for tensors in inputs:
        tensors |= {name: kept[name] for name in request["keep"] if name not in tensors}
    kept.clear()
    if world:
        backend.groups = world.groups(request["op"], request["attrs"])
    call = BackendCall(
        request["op"], inputs, request["attrs"], request["max_output_bytes"], layout=request["layout"]
    )
    outcome = execute(backend, call) if inputs else Outcome()
    if inputs and outcome.trouble != "modified":
        kept |= {name: inputs[0][name] for name in request["keep"]}
    faulthandler.cancel_dump_traceback_later()
    sources.note_libraries()
    _flush()
    wire.send(
        runner, {"trouble": outcome.trouble, "message": outcome.message, "log": outcome.log}, outcome.outputs
    )
    return True


def _listen(runner: socket.socket, requests: queue.SimpleQueue[tuple[dict[str, Any], list[Tensors]]]) -> None:
    """Pass requests on. Reading in a thread of its own, a worker notices at once that the runner is gone."""
    try:
        stop = False
        while not stop:
            request, inputs = wire.receive(runner, sys.maxsize, with_room)
            requests.put((request, inputs))
            stop = "stop" in request
            del inputs
    except (OSError, MemoryError) as error:
        with contextlib.suppress(OSError):
            print(f"moespec worker: cannot hear the runner: {describe_error(error)}", file=sys.stderr)
        _leave(1)


def _with_place(error: Exception) -> str:
    """An error in an adapter's own code, with the line that raised it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename[:1] != "<"]
    if isinstance(error, SyntaxError):
        return f"{describe_error(error)} ({error.filename}, line {error.lineno})"
    if Path(frames[-1].filename).parent in Path(__file__).parents:
        return describe_error(error)
    return f"{describe_error(error)} ({frames[-1].filename}, line {frames[-1].lineno})"


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _leave(status: int) -> NoReturn:
    """Exit without waiting for the backend's threads, or for other ranks in MPI_Finalize."""
    _flush()
    os._exit(status)


def joined(spec: str, descriptor: str) -> int:
    """As a rank that the user started, on the connection that `moespec worker` has made."""
    runner = socket.socket(fileno=int(descriptor))
    runner.set_inheritable(False)
    return serve(spec, runner, among_ranks=True)


def main(spec: str, socket_path: str, ranks: str) -> int:
    inherited = os.environ.pop(wire.PATH_VARIABLE, "").split(os.pathsep)
    sys.path.extend(entry for entry in inherited if entry and entry not in sys.path)
    sources.watch()
    runner = socket.socket(socket.AF_UNIX)
    runner.connect(socket_path)
    return serve(spec, runner, among_ranks=int(ranks) > 1)

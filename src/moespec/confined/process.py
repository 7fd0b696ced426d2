"""Calling a function in another process, since Python can neither interrupt nor limit one in a thread."""

import atexit
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from moespec.errors import MoespecError
from moespec.text import shorten

Result = TypeVar("Result")

_MAX_MEMORY = 1 << 30

# Starting one takes far longer than a call does, so they are kept. Each serves one thread at a time.
_idle: list[subprocess.Popen[str]] = []
os.register_at_fork(after_in_child=_idle.clear)


def call(function: Callable[..., Result], *arguments: object, seconds: float, failure: str) -> Result:
    """The arguments and the result travel as JSON. `seconds` is processor time. `failure` begins an error."""
    if getattr(sys, "frozen", False) or not sys.executable:
        # A frozen application has no interpreter to start: its executable would run the application again.
        try:
            return function(*arguments)
        except Exception as error:
            raise MoespecError(f"{failure}: {shorten(str(error))}") from None
    request = {"module": function.__module__, "name": function.__name__, "arguments": arguments}
    answer = _ask(request | {"seconds": seconds, "memory": _MAX_MEMORY})
    if "error" in answer:
        raise MoespecError(f"{failure}: {shorten(answer['error'])}")
    result: Result = answer["result"]
    return result


def _ask(request: dict[str, Any]) -> dict[str, Any]:
    worker, line = _take(), ""
    assert worker.stdin
    assert worker.stdout
    try:
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=worker.stdin, flush=True)
            line = worker.stdout.readline()
    finally:
        if not (is_answered := line.endswith("\n")):
            _stop(worker)
    if is_answered:
        _idle.append(worker)
        return dict(json.loads(line))
    if worker.returncode == -signal.SIGPROF:
        return {"error": f"it ran for more than its limit of {request['seconds']} seconds"}
    return {"error": f"its process, {sys.executable}, ended with status {worker.returncode}"}


def _take() -> subprocess.Popen[str]:
    with suppress(IndexError):
        while (worker := _idle.pop()).poll() is not None:  # something else ended it while it waited
            _stop(worker)
        return worker
    # An empty entry is the current folder, which by now may be a model's.
    path = os.pathsep.join(str(entry) for entry in sys.path if entry)
    return subprocess.Popen(
        [sys.executable, "-Pm", "moespec.confined"],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # out of the reach of Ctrl-C, which a chat survives
    )


def _stop(worker: subprocess.Popen[str]) -> None:
    with suppress(BrokenPipeError), worker:
        worker.kill()


@atexit.register
def _stop_all() -> None:
    while _idle:
        _stop(_idle.pop())

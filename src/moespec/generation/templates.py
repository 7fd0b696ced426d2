"""Running a chat template, which comes with a model and so is not trusted.

Jinja's sandbox limits neither time nor memory, so the template runs in another process, which can be ended.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from moespec.errors import MoespecError
from moespec.text import shorten

_MOST_SECONDS, _MOST_MEMORY = 5, 1 << 30

# Starting one takes far longer than a template does, so they are kept. Each serves one thread at a time.
_idle: list[subprocess.Popen[str]] = []
os.register_at_fork(after_in_child=_idle.clear)


def render(source: str, variables: Mapping[str, Any], most: int) -> str:
    """The first `most` characters of the text."""
    limits = {"seconds": _MOST_SECONDS, "memory": _MOST_MEMORY, "most": most}
    try:
        request = json.dumps({"source": source, "variables": variables, **limits}, default=_as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise MoespecError(f"messages and tools must be values that JSON can hold: {error}") from None
    answer = _ask(request)
    if "error" in answer:
        raise MoespecError(f"the chat template failed: {shorten(answer['error'])}")
    return answer["text"]


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"got {type(value).__name__}")
    return dict(value)


def _ask(request: str) -> dict[str, str]:
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _start()
    assert worker.stdin
    assert worker.stdout
    line = ""
    try:
        with suppress(BrokenPipeError):
            print(request, file=worker.stdin, flush=True)
            line = worker.stdout.readline()
    finally:
        if not (is_answered := line.endswith("\n")):
            _stop(worker)
    if is_answered:
        _idle.append(worker)
        return dict(json.loads(line))
    if worker.returncode == -signal.SIGPROF:
        return {"error": f"it ran for more than its limit of {_MOST_SECONDS} seconds"}
    return {"error": f"its process ended with status {worker.returncode}"}


def _start() -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("template_worker.py")],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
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

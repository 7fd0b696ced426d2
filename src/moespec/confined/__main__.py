"""The confined process. It answers each line of JSON with one."""

import json
import resource
import signal
import sys
from importlib import import_module
from typing import Any


def _answer(module: str, name: str, arguments: list[Any], seconds: float, memory: int) -> str:
    function = getattr(import_module(module), name)
    # The timer's signal ends the process, even in the middle of one long computation.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (memory := memory if hard < 0 else min(memory, hard), hard))
    try:
        return json.dumps({"result": function(*arguments)})
    except MemoryError:
        return json.dumps({"error": f"it needs more than its limit of {memory:,} bytes of memory"})
    except Exception as error:  # a program can fail in any way
        return json.dumps({"error": str(error)[:10_000]})
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    for number in (signal.SIGPROF, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    for line in sys.stdin:
        print(_answer(**json.loads(line)), flush=True)

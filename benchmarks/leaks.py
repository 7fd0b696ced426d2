"""Checks that many runs and many sessions, with refused calls among them, leave nothing behind.

    python benchmarks/leaks.py

Every operator takes part. It counts the C heap's bytes in use, which glibc reports exactly, and the process's
mappings, threads and open files. Exits with 1 if one of them grows.
"""

import argparse
import ctypes
import gc
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import onnxruntime
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import moespec
from moespec.spec.constraints import world_size
from moespec.spec.counterexamples import example
from moespec.spec.registry import operators
from moespec.spec.tensors import Tensors
from support.ranks import Grid

BATCHES = 4
ENVIRONMENT = {
    # Freed blocks in a thread's cache would count as in use. One heap spares a mapping for each new thread.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1",
    # onnxruntime would queue an event for every session and every error.
    "ORT_DISABLE_TELEMETRY": "1",
}
# The smallest block has 32 bytes, so one lost in each run of a single operator exceeds this.
ALLOWED = {"heap bytes": 24 << 10, "Python objects": 50, "mappings": 4, "threads": 0, "open files": 0}


class _HeapStatistics(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped_bytes", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used_bytes", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def holdings() -> dict[str, int]:
    gc.collect()
    statistics = ctypes.CDLL(None).mallinfo2
    statistics.restype = _HeapStatistics
    heap, process = statistics(), psutil.Process()
    return {
        "heap bytes": heap.mapped_bytes + heap.used_bytes,
        "Python objects": len(gc.get_objects()),
        "mappings": len(Path("/proc/self/maps").read_bytes().splitlines()),
        "threads": process.num_threads(),
        "open files": process.num_fds(),
    }


class Layer:
    """An operator's small call, on the ranks that it needs, and the same with an input of a wrong shape."""

    def __init__(self, op: str, grid: Grid, threads: ThreadPoolExecutor) -> None:
        self.threads = threads
        self.valid, attrs = example(op, "bfloat16" if op != "RandomRouting" else "float32")
        first = next(iter(self.valid))
        self.invalid = self.valid | {first: self.valid[first][None]}
        ranks = world_size(op, attrs)
        self.models = []
        for rank in range(ranks):
            model = moespec.make_model(op, self.valid, attrs | (grid.attrs(op, rank) if ranks > 1 else {}))
            model.graph.input[0].type.tensor_type.ClearField("shape")
            self.models.append(model)
        self.open()

    def open(self) -> None:
        self.sessions = [moespec.session(model, _options(), threads=2) for model in self.models]

    def run(self, *, refused: bool) -> None:
        call = partial(_is_refused, feeds=self.invalid if refused else self.valid)
        assert set((self.threads.map if len(self.sessions) > 1 else map)(call, self.sessions)) == {refused}


def _options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    # A block lost in the arena would not show until the arena has to grow, nor at all once it is freed.
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _is_refused(session: onnxruntime.InferenceSession, feeds: Tensors) -> bool:
    try:
        moespec.run(session, feeds)
    except moespec.ConstraintError:
        return True
    return False


def leaks(title: str, step: Callable[[int], None], times: int) -> bool:
    """A leak shows in every batch of steps, and a table that Python enlarges in only one."""
    batch = times // BATCHES
    readings = []
    # One batch warms up, and the one that grew most is left out.
    for number in range(BATCHES + 2):
        for index in range(number * batch, (number + 1) * batch):
            step(index)
        readings.append(holdings())
    growth = {name: sum(sorted(b[name] - a[name] for a, b in pairwise(readings))[:-1]) for name in ALLOWED}
    figures = ", ".join(f"{count:+,} {name}" for name, count in growth.items())
    print(f"{batch * BATCHES:,} {title}: {figures}", flush=True)
    return any(growth[name] > most for name, most in ALLOWED.items())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--sessions", type=int, default=200)
    arguments = parser.parse_args()
    if not os.environ.items() >= ENVIRONMENT.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | ENVIRONMENT)
    with Grid(2, 2) as grid, ThreadPoolExecutor(grid.size) as threads:
        layers = [Layer(op.name, grid, threads) for op in operators()]

        def run(index: int) -> None:
            layers[index % len(layers)].run(refused=index % 5 == 0)

        def reopen(index: int) -> None:
            layer = layers[index % len(layers)]
            layer.open()
            layer.run(refused=True)
            layer.run(refused=False)

        found = [leaks("runs", run, arguments.runs), leaks("sessions", reopen, arguments.sessions)]
    sys.exit("Something leaks." if any(found) else 0)


if __name__ == "__main__":
    main()

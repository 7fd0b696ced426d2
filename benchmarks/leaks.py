"""Checks that many runs and many sessions, with refused calls among them, leave nothing behind.

    python benchmarks/leaks.py

Every operator takes part, with those outside the standard and with packed weights. It counts the C heap's
bytes in use, which glibc reports exactly, and the process's mappings, threads and open files. Exits with 1 if
one of them grows.
"""

import argparse
import ctypes
import gc
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import onnxruntime
import psutil
from onnx import ModelProto
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import moespec
from moespec.runtime.rewriting import INTERNAL_DOMAIN
from moespec.spec.counterexamples import example
from moespec.spec.registry import operator, operators
from moespec.spec.tensors import Attrs, Tensors
from support import attention, recurrence
from support.layers import WEIGHT_INPUTS, experts_call, ragged_call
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
# Packed copies are mapped, and neighbouring mappings count as one. Python maps its own memory by the MiB.
ALLOWED["mapped bytes"] = 4 << 20


class _HeapStatistics(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("heap_bytes", ctypes.c_size_t),
        ("before", ctypes.c_size_t * 3),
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
        "mapped bytes": process.memory_info().vms - heap.heap_bytes - heap.mapped_bytes,
        "threads": process.num_threads(),
        "open files": process.num_fds(),
    }


class Layer:
    """A model for each rank, a valid call of it, and the same with an input of a wrong shape."""

    def __init__(self, models: list[ModelProto], inputs: Tensors, threads: ThreadPoolExecutor) -> None:
        self.models, self.threads = models, threads
        self.valid = {each.name: inputs[each.name] for each in models[0].graph.input}
        first = next(iter(self.valid))
        self.invalid = self.valid | {first: self.valid[first][None]}
        for model in models:
            model.graph.input[0].type.tensor_type.ClearField("shape")
        self.open()

    def open(self) -> None:
        self.sessions = [moespec.session(model, _options(), threads=2) for model in self.models]

    def run(self, *, refused: bool) -> None:
        call = partial(_is_refused, feeds=self.invalid if refused else self.valid)
        assert set((self.threads.map if len(self.sessions) > 1 else map)(call, self.sessions)) == {refused}


def calls(grid: Grid) -> Iterator[tuple[list[ModelProto], Tensors]]:
    def standard(op: str, inputs: Tensors, attrs: Attrs) -> tuple[list[ModelProto], Tensors]:
        on_grid = [attrs | grid.attrs(op, rank) for rank in range(grid.size)]
        own, constants = on_grid if operator(op).is_distributed else [attrs], WEIGHT_INPUTS & inputs.keys()
        return [moespec.make_model(op, inputs, each, constants) for each in own], inputs

    for op in operators():
        yield standard(op.name, *example(op.name, "bfloat16" if op.name != "RandomRouting" else "float32"))
    yield standard(*experts_call("nvfp4-by-floats", [1, 5], 32, 32, activation_scheme="nvfp4"))
    # Each of these packs a MiB or more.
    yield standard(*ragged_call("int4-zeros-block32", [1, 0, 0, 1], 1024, 512))
    yield standard(*experts_call("mxfp4", [1, 0, 0, 1], 512, 512))
    _, inputs, attrs = experts_call("int8", [1, 1], 512, 512)
    yield standard("ExpertParallelExperts", inputs, attrs)

    inputs, attrs = attention.call(past=600, coded=True)
    yield [attention.model(inputs, attrs)], inputs
    for name, inputs in (("GatedRecurrence", recurrence.gated()), ("SelectiveScan", recurrence.selective())):
        yield [recurrence.one_node(name, INTERNAL_DOMAIN, inputs)], inputs


def _options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    # A block lost in the arena would not show until the arena has to grow, nor at all once it is freed.
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("moespec.pack_weights", "always")
    return options


def _is_refused(session: onnxruntime.InferenceSession, feeds: Tensors) -> bool:
    try:
        moespec.run(session, feeds)
    except (moespec.ConstraintError, Fail):  # The operators outside the standard have no constraints.
        return True
    return False


def leaks(title: str, step: Callable[[int], None], times: int, period: int) -> bool:
    """A leak shows in every batch of steps, and a table that Python enlarges in only one."""
    # Whole periods, so that each reading finds the same calls just made.
    batch = -(-times // BATCHES // period) * period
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
    parser.add_argument("--runs", type=int, default=10_000, help="at least so many")
    parser.add_argument("--sessions", type=int, default=200, help="at least so many")
    arguments = parser.parse_args()
    if not os.environ.items() >= ENVIRONMENT.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | ENVIRONMENT)
    with Grid(2, 2) as grid, ThreadPoolExecutor(grid.size) as threads:
        layers = [Layer(*call, threads) for call in calls(grid)]
        for engine in (*grid.ep_engines, *grid.tp_engines):
            engine.received = deque(maxlen=0)  # The tests' record of each collective would count as a leak.

        def run(index: int) -> None:
            layers[index % len(layers)].run(refused=index // len(layers) % 5 == 0)

        def reopen(index: int) -> None:
            layer = layers[index % len(layers)]
            layer.open()
            layer.run(refused=True)
            layer.run(refused=False)
            # A live session has thousands of blocks, whose padding varies with what the heap has to offer.
            layer.sessions.clear()

        found = [
            leaks("runs", run, arguments.runs, 5 * len(layers)),
            leaks("sessions", reopen, arguments.sessions, len(layers)),
        ]
    sys.exit("Something leaks." if any(found) else 0)


if __name__ == "__main__":
    main()

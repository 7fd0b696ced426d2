"""The cores that a run uses: pinning them, emptying their caches, and measuring their ceilings."""

import ctypes
import os
import platform
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from moespec.errors import MoespecError

_ARITHMETIC = ("float32", "bfloat16", "int8", "int4")
_PEAK_ROUNDS = 3_000_000
_FLUSH_BYTES = 256 << 20
_READ_BYTES = 1 << 30


def usable_cores() -> list[int]:
    """Empty where threads cannot be pinned."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


class Machine:
    def __init__(self, threads: int, folder: Path) -> None:
        available = len(usable_cores()) or os.cpu_count() or 1
        if threads > available:
            raise MoespecError(
                f"{threads} threads were asked for, and this process may use {available} cores"
            )
        self.threads = threads
        self._usable = usable_cores()
        self.cores = self._usable[:threads]
        # OpenMP reads this when torch or ggml loads it. It pins the calling thread too.
        if self.cores:
            os.environ["GOMP_CPU_AFFINITY"] = " ".join(map(str, self.cores))
        self._memory = np.ones(_READ_BYTES // 8, np.int64)
        self._loops = _compile_ceilings(folder)
        self._samples: dict[str, list[float]] = {}

    def pin(self, thread: int = 0) -> None:
        if self.cores:
            os.sched_setaffinity(0, {self.cores[thread]})

    def unpin(self) -> None:
        """A library that is loaded by a pinned thread believes that there is one core."""
        if self.cores:
            os.sched_setaffinity(0, self._usable)

    def flush(self) -> None:
        self._memory[: _FLUSH_BYTES // 8].sum()

    def sample_ceilings(self) -> None:
        """A shared host's speed drifts, so this is called all through a run."""
        if self._loops is None:
            return
        for name in _ARITHMETIC:
            work = [partial(self._loops[f"peak_{name}"], _PEAK_ROUNDS)] * self.threads
            self._samples.setdefault(name, []).append(self._rate(work))
        parts = np.array_split(self._memory, self.threads)
        read = self._loops["read_memory"]
        rates = [
            self._rate([partial(read, part.ctypes.data, part.nbytes, streams) for part in parts])
            for streams in (1, 4, 8)
        ]
        self._samples.setdefault("read", []).append(max(rates))

    def ceilings(self) -> dict[str, float]:
        """Bytes read and operations a second; empty if the loops could not be compiled."""
        return {name: statistics.median(rates) for name, rates in self._samples.items()}

    def _rate(self, work: list[partial[float]]) -> float:
        def timed(thread: int) -> float:
            self.pin(thread)
            start = time.perf_counter()
            return work[thread]() / (time.perf_counter() - start)

        with ThreadPoolExecutor(self.threads) as pool:
            return sum(pool.map(timed, range(self.threads)))


def _compile_ceilings(folder: Path) -> dict[str, Callable[..., float]] | None:
    source, target = Path(__file__).with_name("ceilings.c"), folder / "ceilings.so"
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    try:
        command = ["cc", "-O2", native, "-shared", "-fPIC", str(source), "-o", str(target)]
        subprocess.run(command, check=True, capture_output=True)
        library = ctypes.CDLL(str(target))
    except (OSError, subprocess.CalledProcessError):
        return None
    peak = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64)
    read = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int)
    loops: dict[str, Callable[..., float]] = {
        f"peak_{name}": peak((f"peak_{name}", library)) for name in _ARITHMETIC
    }
    return loops | {"read_memory": read(("read_memory", library))}

"""How many threads each rank takes where several share a host."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from fractions import Fraction
from pathlib import Path

import psutil


def usable_cores() -> list[str]:
    """A name for each physical core that this process may run on. A launcher may have bound it to a few."""
    if not hasattr(os, "sched_getaffinity"):
        return [str(core) for core in range(psutil.cpu_count(logical=False) or 1)]
    return sorted({_core_of(processor) for processor in os.sched_getaffinity(0)})


def fair_threads(own: Collection[str], on_this_host: Sequence[Collection[str]]) -> int:
    """Each core counts as divided among the ranks that may run on it, of which this rank is one."""
    users = Counter(core for cores in on_this_host for core in cores)
    return max(int(sum(Fraction(1, users[core]) for core in own)), 1)


def _core_of(processor: int) -> str:
    siblings = Path(f"/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list")
    return siblings.read_text().strip() if siblings.exists() else str(processor)

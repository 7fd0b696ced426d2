"""How much memory a run may count on."""

from pathlib import Path

import psutil

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def total_memory() -> int:
    return _within_container(psutil.virtual_memory().total)


def free_memory() -> int:
    return _within_container(psutil.virtual_memory().available)


def _within_container(size: int) -> int:
    """psutil reports the host's memory, of which a container may use only a part."""
    try:
        return min(size, int(_CONTAINER_LIMIT.read_text()))
    except (OSError, ValueError):
        return size

"""Running a problem on a backend, in a way that shows state left from other calls."""

import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .backend import Backend
from .cases import Case
from .execution import BackendCall, Executor, Outcome, Trouble, execute
from .problem import Problem

LOSSES = ("crash", "timeout", "memory")
_REPEAT_ONE_IN = 3


@dataclass(frozen=True)
class Attempt:
    """What the backend made of a problem, not yet judged. ``again`` is from the second run, if any."""

    first: Outcome
    again: Outcome | None = None
    seconds: float | None = None

    @property
    def trouble(self) -> Trouble | None:
        return (self.again or self.first).trouble


def attempt(problem: Problem, run: Executor, *, repeat: bool) -> Attempt:
    """With ``repeat`` the problem runs twice, each time after its decoy."""
    decoy = problem.decoy if repeat else None
    first, seconds = _after_decoy(problem, decoy, run)
    again = _after_decoy(problem, decoy, run)[0] if decoy and not first.trouble else None
    return Attempt(first, again, seconds)


def repeated(cases: Iterable[Case]) -> set[str]:
    """The ids to ``repeat``: the first of each operator, kind and dtype, and a third of the rest."""
    firsts: dict[tuple[str, str, str], str] = {}
    sampled = set()
    for case in cases:
        firsts.setdefault((case.op, case.kind, case.dtype), case.id)
        if zlib.crc32(case.id.encode()) % _REPEAT_ONE_IN == 0:
            sampled.add(case.id)
    return sampled | set(firsts.values())


def in_process(backend: Backend) -> Executor:
    """Run calls with no worker. Several ranks need a backend that overrides `run_ranks`."""

    def run(call: BackendCall) -> Outcome:
        copies = [{name: array.copy() for name, array in tensors.items()} for tensors in call.inputs]
        return execute(backend, replace(call, inputs=copies))

    return run


def _after_decoy(problem: Problem, decoy: BackendCall | None, run: Executor) -> tuple[Outcome, float | None]:
    if decoy and (lost := run(decoy)).trouble in LOSSES:
        return replace(
            lost, message=f"{lost.message}, on this case with its values rotated by one place"
        ), None
    call, started = problem.call, time.perf_counter()
    return run(call), round(time.perf_counter() - started, 4)

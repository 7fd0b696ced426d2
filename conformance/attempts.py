"""Running a problem on a backend, in a way that shows state left from other calls."""

import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from .backend import Backend
from .cases import Case
from .claims import Claims
from .companions import fewer, rotated, token_count, tokens_of
from .execution import Executor, Outcome, Trouble, execute
from .memory import Layout
from .problem import Problem

LOSSES = ("crash", "timeout", "memory")
_REPEAT_ONE_IN = 3
_MANY_TOKENS = 64
_LAYOUTS: dict[str, Layout] = {"views": "strided", "rotated": "extreme"}


@dataclass(frozen=True)
class Step:
    """One call. ``name`` is how a result refers to it, and is empty for the case itself."""

    problem: Problem
    name: str = ""
    when: str = ""
    """What the message of its failure starts with."""


@dataclass(frozen=True)
class Attempt:
    """What the backend made of each step, not yet judged. It ends at the first trouble that is no refusal."""

    calls: list[tuple[Step, Outcome]]
    seconds: float | None = None

    @property
    def trouble(self) -> Trouble | None:
        return self.calls[-1][1].trouble


class History:
    """The most tokens that one process has had, which say whether a case may move its workspace."""

    def __init__(self) -> None:
        self._most: dict[object, int] = {}

    def may_grow(self, problem: Problem) -> bool:
        """Note the problem. The first of its kind is not cut unless it is long, as a cut shows less."""
        if problem.breaks:
            return False
        dtype = next(iter(problem.inputs[0].values())).dtype
        kind, tokens = (problem.op, dtype, len(problem.inputs)), tokens_of(problem)
        most = self._most.get(kind)
        self._most[kind] = max(tokens, most or 0)
        return tokens >= _MANY_TOKENS or (most is not None and tokens >= most)


def steps_for(problem: Problem, claims: Claims, *, repeat: bool, grow: bool) -> list[Step]:
    """The calls that test a problem. docs/state.md says what each is for."""
    steps = [Step(problem)]
    if problem.breaks:
        # A first call that raises for no reason must not pass for a refusal.
        return [*steps, Step(problem, "again", "refused at first, but not when run again")]
    if grow and (few := fewer(problem, claims)) and not few.is_large:
        cut = f"with the case's {tokens_of(problem)} tokens cut to {tokens_of(few)}"
        # A graph is often captured on the second call of a shape, once the first has warmed it up.
        before = [
            Step(few, "fewer", cut),
            Step(few, "fewer", f"{cut}, right at first, but not the second time"),
        ]
        steps = [*before, *steps, Step(few, "fewer", f"{cut}, right before the whole case, but not after it")]
    if repeat and not problem.is_large:
        if claims.views:
            steps.append(Step(problem, "views", "with strided rows"))
        if decoy := rotated(problem, claims):
            steps.append(Step(decoy, "rotated", "with the case's values rotated by one place"))
        steps.append(Step(problem, "again", "right at first, but not when run again after another call"))
    return steps


def attempt(steps: Sequence[Step], run: Executor) -> Attempt:
    calls, seconds = [], None
    for step in steps:
        call, started = step.problem.call, time.perf_counter()
        outcome = run(replace(call, layout=_LAYOUTS.get(step.name, "dense")))
        calls.append((step, outcome))
        if not step.name:
            seconds = round(time.perf_counter() - started, 4)
        if outcome.trouble and not (call.must_refuse and outcome.trouble == "exception"):
            break
    return Attempt(calls, seconds)


def repeated(cases: Iterable[Case]) -> set[str]:
    """The ids to ``repeat``: the first of each operator, kind and dtype, and a third of the rest."""
    firsts: dict[tuple[str, str, str], str] = {}
    sampled = set()
    for case in cases:
        firsts.setdefault((case.op, case.kind, case.dtype), case.id)
        if zlib.crc32(case.id.encode()) % _REPEAT_ONE_IN == 0:
            sampled.add(case.id)
    return sampled | set(firsts.values())


def openers_first(cases: Sequence[Case]) -> list[Case]:
    """Let each operator, dtype and world size begin with an ordinary case that has tokens, but not the most.

    A wrong first call then shows in its result, and a workspace has yet to grow.
    """
    alike: dict[object, dict[str, int]] = defaultdict(dict)
    for case in cases:
        if case.kind in ("exact", "dense"):
            shapes = ({name: shape for name, (_, shape) in rank.items()} for rank in case.signatures())
            alike[case.op, case.dtype, case.ranks][case.id] = token_count(case.op, shapes)
    openers = set()
    for tokens in alike.values():
        bound = min(max(tokens.values()), _MANY_TOKENS)
        openers.add(min(tokens, key=lambda each: (not tokens[each], tokens[each] >= bound)))
    return sorted(cases, key=lambda case: case.id not in openers)


def in_process(backend: Backend) -> Executor:
    """Run calls with no worker. Several ranks need a backend that overrides `run_ranks`."""
    return partial(execute, backend)

"""Running a problem on a backend, in a way that shows state left from other calls."""

import math
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from moespec.spec.constraints import sizes
from .backend import Backend
from .cases import Case
from .claims import Claims
from .companions import fewer, rotated, token_count, tokens_of
from .execution import Executor, Outcome, Trouble, execute
from .memory import Layout
from .problem import Problem

LOSSES = ("crash", "timeout", "memory")
_REPEAT_ONE_IN = 3
_REPEAT_ONE_HEAVY_IN = 9
_MANY_TOKENS = 64
_MANY_ELEMENTS = 1 << 18
# A few experts of the widest real model, since a claim may admit nothing smaller.
_MOST_BYTES = 512 << 20
_LAID_OUT: dict[str, tuple[str, Layout]] = {
    "rotated": ("with the case's values rotated by one place", "extreme"),
    "views": ("with strided rows", "strided"),
}


@dataclass(frozen=True)
class Step:
    """One call. ``name`` is how a result refers to it, and is empty for the case itself."""

    problem: Problem
    name: str = ""
    when: str = ""
    """What the message of its failure starts with."""
    layout: Layout = "dense"

    @staticmethod
    def named(problem: Problem, name: str) -> "Step":
        """With the layout that goes with the name."""
        return Step(problem, name, *_LAID_OUT.get(name, ("", "dense")))


@dataclass(frozen=True)
class Attempt:
    """What the backend made of each step, not yet judged. It ends at the first trouble that is no refusal."""

    calls: list[tuple[Step, Outcome]]
    seconds: float | None = None

    @property
    def trouble(self) -> Trouble | None:
        return self.calls[-1][1].trouble


class History:
    """The largest calls that one process has had. A workspace moves when a call is larger than all before."""

    def __init__(self) -> None:
        self._largest: dict[object, Counter[str]] = {}

    def may_grow(self, problem: Problem) -> bool:
        """Note the problem. The first of its kind is cut only if long: a whole first call shows more."""
        if problem.breaks:
            return False
        tokens, first = tokens_of(problem), problem.inputs[0]
        named = sizes(problem.op, first, problem.attrs)
        # A workspace may be sized by the tokens, or by the slots times any size, which counts in doublings.
        slots = tokens * named.get("k", 1)
        needs = Counter({name: (slots * size).bit_length() for name, size in named.items()})
        needs["tokens"] = tokens
        kind = problem.op, next(iter(first.values())).dtype, len(problem.inputs)
        largest = self._largest.get(kind)
        self._largest[kind] = needs | (largest or needs)
        return tokens >= _MANY_TOKENS if largest is None else not needs <= largest


def steps_for(problem: Problem, claims: Claims, *, repeat: bool, grow: bool) -> list[Step]:
    """The calls that test a problem. docs/cases.md says what each is for."""
    steps = [Step(problem)]
    if problem.breaks:
        # A first call that raises for no reason must not pass for a refusal.
        return [*steps, Step(problem, "again", "refused at first, but not when run again")]
    if problem.pooled:
        # A model's sweep goes up in tokens and down again on the same weights by itself.
        return steps
    grow |= repeat and tokens_of(problem) >= _MANY_TOKENS
    if grow and (few := fewer(problem, claims)) and few.input_bytes <= _MOST_BYTES:
        cut = f"with the case's {tokens_of(problem)} tokens cut to {tokens_of(few)}"
        # A graph is often captured on the second call of a shape, once the first has warmed it up.
        before = [
            Step(few, "fewer", cut),
            Step(few, "fewer", f"{cut}, right at first, but not the second time"),
        ]
        steps = [*before, *steps, Step(few, "fewer", f"{cut}, right before the whole case, but not after it")]
    if repeat and problem.input_bytes <= _MOST_BYTES:
        if decoy := rotated(problem, claims):
            steps.append(Step.named(decoy, "rotated"))
        again = Step(problem, "again", "right at first, but not when run again after another call")
        steps.append(Step.named(problem, "views") if claims.views else again)
    return steps


def attempt(steps: Sequence[Step], run: Executor) -> Attempt:
    calls, seconds = [], None
    for step in steps:
        call, started = step.problem.call, time.perf_counter()
        outcome = run(replace(call, layout=step.layout))
        calls.append((step, outcome))
        if not step.name:
            seconds = round(time.perf_counter() - started, 4)
        if outcome.trouble and not (call.must_refuse and outcome.trouble == "exception"):
            break
    return Attempt(calls, seconds)


def repeated(cases: Iterable[Case]) -> set[str]:
    """The ids to ``repeat``: the first of each operator, kind and dtype, and a share of the rest."""
    firsts: dict[tuple[str, str, str], str] = {}
    sampled = set()
    for case in cases:
        firsts.setdefault((case.op, case.kind, case.dtype), case.id)
        elements = sum(math.prod(shape) for rank in case.signatures() for _, shape in rank.values())
        heavy = not case.breaks and (elements >= _MANY_ELEMENTS or _tokens(case) >= _MANY_TOKENS)
        if zlib.crc32(case.id.encode()) % (_REPEAT_ONE_HEAVY_IN if heavy else _REPEAT_ONE_IN) == 0:
            sampled.add(case.id)
    return sampled | set(firsts.values())


def openers_first(cases: Sequence[Case]) -> list[Case]:
    """Let each operator, dtype and world size begin with an ordinary case that has tokens, but not the most.

    A wrong first call then shows in its result, and a workspace has yet to grow.
    """
    alike: dict[object, dict[str, int]] = defaultdict(dict)
    for case in cases:
        if case.kind in ("exact", "dense"):
            alike[case.op, case.dtype, case.ranks][case.id] = _tokens(case)
    openers = set()
    for tokens in alike.values():
        bound = min(max(tokens.values()), _MANY_TOKENS)
        openers.add(min(tokens, key=lambda each: (not tokens[each], tokens[each] >= bound)))
    return sorted(cases, key=lambda case: case.id not in openers)


def in_process(backend: Backend) -> Executor:
    """Run calls with no worker. Several ranks need a backend that overrides `run_ranks`."""
    return partial(execute, backend)


def _tokens(case: Case) -> int:
    shapes = ({name: shape for name, (_, shape) in rank.items()} for rank in case.signatures())
    return token_count(case.op, shapes)

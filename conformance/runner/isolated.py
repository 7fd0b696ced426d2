"""A backend behind workers, which are started as calls need them and again when they are lost."""

import socket
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from moespec.conformance.attempts import Attempt, History, Step, attempt, openers_first, steps_for
from moespec.conformance.backend import Unavailable
from moespec.conformance.cases import Case, digest
from moespec.conformance.checks import Checked, assess
from moespec.conformance.claims import Claims
from moespec.conformance.companions import companion
from moespec.conformance.discovery import IN_PROCESS
from moespec.conformance.execution import BackendCall, Outcome
from moespec.conformance.machine import total_memory
from moespec.conformance.problem import Problem
from moespec.conformance.results import Result
from moespec.errors import MoespecError
from moespec.spec.registry import operator
from moespec.spec.tensors import ML_DTYPES
from moespec.text import shorten, without_own_folders
from .environment import Environment
from .launch import missing_launcher
from .workers import Limits, StartError, Workers

_SECONDS = {"quick": 30.0, "full": 60.0, "large": 1800.0}
_SMALL_TIER_BYTES = 8 << 30
_MAX_SECONDS = 1e6
# With no earlier call to try it on, a worker that raises is replaced this often and then believed.
_BLIND_RESTARTS = 2


def limits_for(tier: str, seconds: float | None = None, gibibytes: float | None = None) -> Limits:
    """The user's limits, or else the tier's."""
    for what, value in (("time", seconds), ("memory", gibibytes)):
        if value is not None and not 0 < value <= _MAX_SECONDS:
            raise MoespecError(
                f"the {what} limit must be above 0 and at most {_MAX_SECONDS:,.0f}; got {value:g}"
            )
    most = total_memory() * 3 // 4
    default = most if tier == "large" else min(most, _SMALL_TIER_BYTES)
    return Limits(seconds or _SECONDS[tier], int(gibibytes * 2**30) if gibibytes else default)


@dataclass(frozen=True)
class Meeting:
    """Where ranks that the user starts find the runner, and the secret that they must know."""

    listener: socket.socket
    token: str


class IsolatedBackend:
    """Starts the backend at once, and raises `Unavailable` if it cannot. Use it in a `with` block."""

    def __init__(
        self,
        spec: str,
        limits: Limits,
        *,
        python: Environment | None = None,
        max_ranks: int | None = None,
        meeting: Meeting | None = None,
    ) -> None:
        self.spec = spec
        self.python = python or Environment()
        self.printed = False
        self.joined: dict[str, str] = {}
        """A description of the ranks that joined."""
        self.limits = limits
        self.meeting = meeting
        self._guests: Workers | None = None
        self._cannot_start: dict[int, str] = {}
        self._last_sound: tuple[Step, Outcome] | None = None
        self._blind_restarts = 0
        self._history = History()
        try:
            self._local = Workers.start(self.python, spec, limits)
        except StartError as error:
            reason = error.reason
            if self.python.typed and ("pip install" in reason or "No module named" in reason):
                reason += f"\nInstall it in '{self.python.typed}', which needs that package and not moespec."
            raise StartError(reason, error.declared, spec, self.python.typed) from None
        except Unavailable as error:
            raise StartError(str(error), None, spec, self.python.typed) from None
        self._declared = self._local.declared
        try:
            self.claims = self._within_reach(
                Claims.declared(self._declared, f"the claims of '{spec}'"), max_ranks
            )
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            self._local.close()
        finally:
            if self._guests:
                self._guests.close()

    def restart(self) -> None:
        """Let the next call be the first of a fresh process. Ranks that joined are not ours to restart."""
        self._local.close()

    def processes_for(self, ranks: int) -> int:
        return 1 if self.claims.launcher == IN_PROCESS else ranks

    def in_launch_order(self, cases: Iterable[Case]) -> list[Case]:
        """By size, so that one launch serves all the cases of a world size."""
        return sorted(openers_first(list(cases)), key=lambda case: self.processes_for(case.ranks))

    def run(self, call: BackendCall) -> Outcome:
        try:
            if self.python.typed:
                self._require_types(array.dtype.name for rank in call.inputs for array in rank.values())
            workers = self._workers_for(self.processes_for(len(call.inputs)))
        except Unavailable as error:
            return Outcome(trouble="unavailable", message=shorten(str(error)))
        outcome = workers.run(call)
        self.printed |= bool(outcome.log) and not outcome.trouble
        return outcome

    def check(self, problem: Problem, *, repeat: bool = True) -> Checked:
        return self._explained(
            problem, assess(problem, self.attempt(problem, repeat=repeat), self.claims.options)
        )

    def check_alone(self, problem: Problem, call: str = "") -> Checked:
        """One call, with its inputs laid out as they are for the ``call`` that a result names."""
        return self._check(problem, [Step.named(problem, call)])

    def replay(self, problem: Problem) -> Checked:
        """Every test that a run may make of a problem: as a first call, then as a larger one."""
        plain, grown = (steps_for(problem, self.claims, repeat=True, grow=grow) for grow in (False, True))
        checked = self._check(problem, plain)
        if checked.result.status == "passed" and len(grown) > len(plain):
            self.restart()
            checked = self._check(problem, grown)
        return self._explained(problem, checked)

    def hint(self, problem: Problem, result: Result) -> str:
        """A line for the end of the message, if the poison in the margins is what makes the result wrong."""
        if result.cause != "wrong" or result.failed_call == "views" or problem.is_large:
            return ""
        poisoned = Step.named(problem, result.failed_call)
        steps = replace(poisoned, layout="harmless"), poisoned
        # In this order, since a call that fails only once is not the margins' doing.
        if [self._check(problem, [step]).result.status for step in steps] != ["passed", "failed"]:
            return ""
        return "\nIt passes with zeros beside the inputs, so the kernel reads outside them."

    def attempt(self, problem: Problem, *, repeat: bool) -> Attempt:
        if self._local.size != self.processes_for(len(problem.inputs)) and not self._guests:
            self._history = History()
        grow = self._history.may_grow(problem)
        return self._attempt(problem, steps_for(problem, self.claims, repeat=repeat, grow=grow))

    def _check(self, problem: Problem, steps: list[Step]) -> Checked:
        return assess(problem, self._attempt(problem, steps), self.claims.options)

    def _explained(self, problem: Problem, checked: Checked) -> Checked:
        result = checked.result
        failing = companion(problem, result.failed_call, self.claims) or problem
        return replace(checked, result=replace(result, message=result.message + self.hint(failing, result)))

    def _attempt(self, problem: Problem, steps: list[Step]) -> Attempt:
        made = attempt(steps, self.run)
        if problem.breaks:
            return made
        if made.trouble is None and not problem.is_large:
            self._last_sound = made.calls[-1]
        elif made.trouble == "exception" and self._local.alive and self._seems_spoilt():
            self.restart()
        return made

    def _seems_spoilt(self) -> bool:
        """After a device error, every later call may raise or be wrong. One fault must fail one case."""
        if (
            self._last_sound
            and self.processes_for(len(self._last_sound[0].problem.inputs)) == self._local.size
        ):
            step, then = self._last_sound
            [(_, now)] = attempt([step], self._local.run).calls
            if now.trouble or digest(now.outputs) == digest(then.outputs):
                return bool(now.trouble)
            # A result that was wrong before says nothing of the worker.
            judged = (
                assess(step.problem, Attempt([(step, each)]), self.claims.options) for each in (then, now)
            )
            return [each.result.status for each in judged] == ["passed", "failed"]
        self._blind_restarts += 1
        return self._blind_restarts <= _BLIND_RESTARTS

    def _require_types(self, dtypes: Iterable[str]) -> None:
        if not self.python.has("ml_dtypes") and (
            needed := next((each for each in dtypes if each in ML_DTYPES), None)
        ):
            advice = self.python.how_to_install("", "ml_dtypes")
            raise Unavailable(f"{needed} needs ml_dtypes, which '{self.python.typed}' lacks; {advice}")

    def _within_reach(self, claims: Claims, max_ranks: int | None) -> Claims:
        self._require_types(dtype for dtypes in claims.supports.values() for dtype in dtypes)
        if claims.launcher not in ("mpi", "torch", IN_PROCESS):
            raise Unavailable(f"the launcher of '{self.spec}' must be 'mpi' or 'torch'")
        if claims.launcher == IN_PROCESS and self.meeting:
            raise MoespecError(f"'{self.spec}' computes all ranks in one process, so no ranks can join")
        spreads = any(dtypes and operator(op).groups for op, dtypes in claims.supports.items())
        launched_here = spreads and claims.launcher != IN_PROCESS and not self.meeting
        if launched_here and (missing := missing_launcher(claims.launcher, self.python)):
            return claims.up_to(1, without_own_folders(missing))
        return claims.up_to(max_ranks)

    def _workers_for(self, processes: int) -> Workers:
        if processes > 1 and self.meeting:
            return self._guests_for(processes, self.meeting)
        if processes in self._cannot_start:
            raise Unavailable(self._cannot_start[processes])
        if self._local.size != processes:
            # One group at a time, since each holds device memory.
            self._local.close()
            try:
                self._local = Workers.start(
                    self.python, self.spec, self.limits, self.claims.launcher, processes, self._declared
                )
            except StartError as error:
                what = f"on {processes} ranks" if processes > 1 else "again"
                self._cannot_start[processes] = f"the backend did not start {what}: {error}"
                raise Unavailable(self._cannot_start[processes]) from None
        return self._local

    def _guests_for(self, processes: int, meeting: Meeting) -> Workers:
        if self._guests is None:
            self._local.close()
            self._guests = Workers(self.limits)
            try:
                self._guests = Workers.join(meeting.listener, meeting.token, self.limits, self._declared)
            except StartError as error:
                self._cannot_start[0] = f"no ranks joined: {error}"
            else:
                self.joined = {"joined ranks": _describe(self._guests)}
        if not self._guests.alive:
            raise Unavailable(self._cannot_start.get(0, "the ranks that joined were lost on an earlier case"))
        if self._guests.size < processes:
            raise Unavailable(f"it needs {processes} ranks, and {self._guests.size} joined")
        return self._guests


def _describe(guests: Workers) -> str:
    devices = (f"{key} {value}" for key, value in guests.declared["device"].items())
    return shorten(", ".join([f"{guests.size} from {guests.hosts} host{'s' * (guests.hosts > 1)}", *devices]))

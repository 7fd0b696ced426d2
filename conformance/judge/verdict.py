"""What the judge says about a call's outputs."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

CANNOT_TELL = "cannot tell"
"""In place of a rule: the outputs look wrong, yet on this data no rule can show that they are."""


class InconclusiveError(AssertionError):
    """The judge cannot tell these outputs from wrong ones on this data. That is no pass."""


class ConformanceWarning(UserWarning):
    """The outputs passed, but the data kept a test from applying. The message says which, and why."""


@dataclass(frozen=True)
class Failure:
    """One broken rule. ``rule`` is its name in ``spec/rounding.md``, and ``detail`` explains it.

    ``index`` is an element, a token or nothing. For a statistical rule ``got`` is the statistic and
    ``bound`` its limit. ``cure`` names the options that permit what went wrong.
    """

    rank: int
    output: str
    rule: str
    detail: str
    index: tuple[int, ...] = ()
    expected: float | None = None
    got: float | None = None
    bound: float | None = None
    cure: tuple[str, ...] = field(default=(), kw_only=True)

    def __str__(self) -> str:
        place = self.output + (f"[{', '.join(map(str, self.index))}]" if self.index else "")
        figures = {"expected": self.expected, "got": self.got, "bound": self.bound}
        shown = ", ".join(f"{name} {_figure(value)}" for name, value in figures.items() if value is not None)
        text = f"{place}: {shown + '. ' if shown else ''}Rule '{self.rule}': {self.detail}"
        return f"{text}. Declaring the options {list(self.cure)} permits this" if self.cure else text


@dataclass(frozen=True)
class Verdict:
    """``failures`` holds the worst offence against each rule, for each output and rank."""

    failures: tuple[Failure, ...] = ()
    error_over_bound: float = 0.0
    """The largest error of a float result, as a share of its hard bound."""
    variance_ratio: float | None = None
    """The largest mean of squared error over permitted variance among the outputs that were tested."""
    statistic_over_limit: float = 0.0
    """The largest statistic over its limit; above 1 fails. A limit is raised only once it is reached."""
    notes: tuple[str, ...] = ()
    """What the data kept the judge from testing."""
    swallowed: tuple[Failure, ...] = ()
    """Results that the outputs have lost, where the permitted error is so large that they may."""

    @property
    def passed(self) -> bool:
        return not self.failures

    def cured_by(self, options: Iterable[str]) -> "Verdict":
        first, *rest = self.failures
        return replace(self, failures=(replace(first, cure=tuple(sorted(options))), *rest))


def merge(verdicts: Iterable[Verdict]) -> Verdict:
    parts = list(verdicts)
    ratios = [part.variance_ratio for part in parts if part.variance_ratio is not None]
    return Verdict(
        failures=tuple(failure for part in parts for failure in part.failures),
        error_over_bound=max((part.error_over_bound for part in parts), default=0.0),
        variance_ratio=max(ratios, default=None),
        statistic_over_limit=max((part.statistic_over_limit for part in parts), default=0.0),
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        swallowed=tuple(each for part in parts for each in part.swallowed),
    )


def _figure(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.9g}"

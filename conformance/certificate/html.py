"""report.html: one page with no scripts and nothing to fetch, for one report or several side by side."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from moespec.conformance.results import CaseResult, format_ratio
from moespec.spec.registry import operators
from moespec.text import plain_text
from .report import Report, tally

_DTYPES = ("float32", "float16", "bfloat16", "float64", "uint8")
_DECADES = range(-4, 3)


@dataclass(frozen=True)
class Cell:
    """The cases of one operator and dtype."""

    counts: dict[str, int]
    worst: float | None

    @staticmethod
    def of(cases: Iterable[CaseResult], op: str, dtype: str) -> "Cell":
        own = [case for case in cases if (case.op, case.dtype) == (op, dtype)]
        ratios = [case.error_ratio for case in own if case.error_ratio is not None]
        return Cell(tally(own), max(ratios, default=None))

    @property
    def claimed(self) -> int:
        return sum(self.counts.values()) - self.counts["outside"]

    @property
    def state(self) -> str:
        ranked = ("failed", "not_run", "waived", "passed", "outside")
        return next((status for status in ranked if self.counts[status]), "none")


@dataclass(frozen=True)
class Dot:
    """``x`` and ``y`` are fractions of the plot's width and of the row's height."""

    x: float
    y: float
    case: CaseResult
    ratio: float


def render_html(*reports: Report) -> bytes:
    listed = {(case.op, case.dtype) for report in reports for case in report.cases}
    ops = [op.name for op in operators() if any(op.name == name for name, _ in listed)]
    dtypes = [dtype for dtype in _DTYPES if any(dtype == name for _, name in listed)]
    calls = {frozenset(case.inputs for case in report.cases if case.inputs) for report in reports}
    page = _environment().get_template("report.html.j2")
    return page.render(
        reports=reports, ops=ops, dtypes=dtypes, listed=listed, same_cases=len(calls) == 1
    ).encode()


def _position(ratio: float) -> float:
    """On a logarithmic axis whose two ends also take everything beyond them."""
    decade = math.log10(max(ratio, 10.0 ** _DECADES[0]))
    return min(1.0, (decade - _DECADES[0]) / (len(_DECADES) - 1))


def _plot(cases: Sequence[CaseResult], ops: Sequence[str], figure: str) -> dict[str, list[Dot]]:
    """A row of dots for each operator that has any error. Failures come last, so that they lie on top."""
    rows: dict[str, list[Dot]] = {op: [] for op in ops}
    for case in sorted(cases, key=lambda case: case.status != "passed"):
        if (ratio := getattr(case, figure)) and case.op in rows:
            jitter = zlib.crc32(ascii(case.id).encode()) / 2**32
            rows[case.op].append(Dot(_position(ratio), 0.2 + 0.6 * jitter, case, ratio))
    return {op: dots for op, dots in rows.items() if dots}


def _claimed_part(
    report: Report, ops: list[str], dtypes: list[str]
) -> tuple[list[str], list[str], list[str]]:
    """The operators that the report claims, those that it lists and does not, and the dtypes of the first."""
    listed = [op for op in ops if any(case.op == op for case in report.cases)]
    claimed = [op for op in listed if report.backend.supports.get(op)]
    types = {case.dtype for case in report.cases if case.op in claimed}
    return claimed, [op for op in listed if op not in claimed], [each for each in dtypes if each in types]


def _reasons(report: Report, status: str) -> list[tuple[str, int]]:
    """What the adapter declined stands among the groups of failures."""
    own = (case for case in report.cases if case.status == status and case.cause != "unsupported")
    return Counter(case.message for case in own).most_common()


def _ungrouped(report: Report) -> list[CaseResult]:
    """Such as a waived case that never ran."""
    grouped = {case.id for group in report.failure_groups for case in group.cases}
    lost = (
        case for case in report.cases if case.status in ("failed", "waived") or case.cause == "unsupported"
    )
    return [case for case in lost if case.id not in grouped]


def _with_code(sentences: str) -> Markup:
    parts = plain_text(sentences).split("`")
    return Markup().join(
        Markup("<code>{}</code>").format(part) if place % 2 else part for place, part in enumerate(parts)
    )


def _as_text(value: object) -> object:
    return plain_text(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals |= {
        "cell": Cell.of,
        "claimed_part": _claimed_part,
        "tally": tally,
        "plot": _plot,
        "ungrouped": _ungrouped,
        "reasons": _reasons,
        "ticks": [(_position(10.0**decade), decade) for decade in _DECADES],
    }
    environment.filters |= {"count": "{:,}".format, "ratio": format_ratio, "with_code": _with_code}
    return environment

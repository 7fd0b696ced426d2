"""What became of a case."""

from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias, get_args

from moespec.documents import as_json
from moespec.text import without_own_folders
from .cases import Case
from .execution import Trouble

Status: TypeAlias = Literal["passed", "failed", "not_run", "waived", "outside"]
Cause: TypeAlias = Trouble | Literal["wrong", "stale", "accepted", "abandoned", "interrupted"]

STATUSES: tuple[Status, ...] = get_args(Status)

# JSON has no infinity, which is the ratio of any error to a bound of 0.
_INFINITE_RATIO = 1e30


@dataclass(frozen=True)
class Result:
    """``schemas/formats/report.json`` describes the fields."""

    status: Status
    cause: Cause | None = None
    message: str = ""
    log: str = ""
    inputs: str = ""
    outputs: str = ""
    trivial: bool = False
    error_ratio: float | None = None
    statistic_ratio: float | None = None
    seconds: float | None = None
    shrunk: str = ""
    extra_calls: list[str] | None = None
    failed_call: str = ""
    untrue: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class CaseResult(Result):
    id: str
    op: str
    kind: str
    dtype: str
    ranks: int
    attrs: dict[str, Any]
    recipe: dict[str, Any]

    @staticmethod
    def of(case: Case, result: Result) -> "CaseResult":
        found = {each.name: getattr(result, each.name) for each in fields(Result)}
        found |= {name: without_own_folders(found[name]) for name in ("message", "log", "shrunk")}
        return CaseResult(**identity(case), **found)

    def to_json(self) -> dict[str, Any]:
        entries = {"id": self.id, "status": self.status, **vars(self)}
        return {
            key: value for key, value in entries.items() if value not in (None, "") and value is not False
        }


def storable_ratio(ratio: float | None) -> float | None:
    return None if ratio is None else float(f"{ratio if ratio < _INFINITE_RATIO else _INFINITE_RATIO:.4g}")


def format_ratio(ratio: float) -> str:
    if ratio >= _INFINITE_RATIO:
        return "inf"
    return f"{ratio:.2f}" if ratio < 100 else f"{ratio:.1e}"


def identity(case: Case) -> dict[str, Any]:
    """What a report says of the case itself."""
    named = {"id": case.id, "op": case.op, "kind": case.kind, "dtype": case.dtype, "ranks": case.ranks}
    return {**named, "attrs": as_json(case.attrs), "recipe": as_json(case.recipe)}

"""Waivers: cases that are known not to pass, with a reason and a last day."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

from moespec.conformance.cases import matches
from moespec.conformance.results import CaseResult
from moespec.documents import MAX_TYPED_BYTES, read_json
from moespec.errors import FormatError


@dataclass(frozen=True)
class Waiver:
    cases: tuple[str, ...]
    reason: str
    expires: date

    @staticmethod
    def from_json(document: Mapping[str, Any], source: str) -> "Waiver":
        text = document["expires"].strip()
        try:
            if not re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
                raise ValueError("write it as YYYY-MM-DD")
            expires = date.fromisoformat(text)
        except ValueError as error:
            raise FormatError(f"{source}: the expiry '{text}' is not a date: {error}") from None
        return Waiver(
            tuple(pattern.strip() for pattern in document["cases"]), document["reason"].strip(), expires
        )

    def to_json(self) -> dict[str, Any]:
        return {"cases": list(self.cases), "reason": self.reason, "expires": self.expires.isoformat()}

    def covers(self, case_id: str, day: date) -> bool:
        return day <= self.expires and matches(case_id, self.cases)


def today() -> date:
    return datetime.now(UTC).date()


def read_waivers(path: Path) -> list[Waiver]:
    entries = read_json(path, "waivers", MAX_TYPED_BYTES)["waivers"]
    return [Waiver.from_json(entry, f"{path}, waiver {number}") for number, entry in enumerate(entries, 1)]


def waive(result: CaseResult, waivers: Sequence[Waiver], day: date) -> CaseResult:
    """A waived case keeps its cause and message. One that the run never reached cannot be waived."""
    if result.status not in ("failed", "not_run") or result.cause == "interrupted":
        return result
    return (
        replace(result, status="waived") if any(each.covers(result.id, day) for each in waivers) else result
    )

"""The options that the conformance commands share."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from moespec.conformance.selection import Selection

DEFAULT_OUT = Path("moespec-report")


class Tier(StrEnum):
    quick = "quick"
    full = "full"
    large = "large"


BackendOption = Annotated[
    str,
    typer.Option(
        "--backend", metavar="NAME|FILE.py:CLASS|MODULE:CLASS", help="See `moespec backends` for names."
    ),
]
PythonOption = Annotated[
    str | None,
    typer.Option("--python", metavar="PATH", help="Run the adapter in this Python, which needs only NumPy."),
]
OpOption = Annotated[
    list[str] | None, typer.Option("--op", metavar="OP", help="Only this operator. May be repeated.")
]
CaseOption = Annotated[
    list[str] | None,
    typer.Option(
        "--case", metavar="ID", help="Only this case, folder of ids, or pattern with *. May be repeated."
    ),
]
TierOption = Annotated[
    Tier, typer.Option(help="quick is a sample and never certifies; large adds real sizes.")
]
SeedOption = Annotated[int, typer.Option(help="Another seed draws a fresh suite.")]
ShardOption = Annotated[
    str | None, typer.Option(metavar="i/n", help="Only the i-th of n parts, from 1. See `moespec merge`.")
]
OutOption = Annotated[
    Path, typer.Option("--out", metavar="DIR", help="The folder for the certificate and its reports.")
]
WaiversOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="JSON: cases known not to pass, why, and until when.")
]
TimeoutOption = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS", help="The time limit of one call.", show_default="30, 60 or 1800, by tier"
    ),
]
MemoryOption = Annotated[
    float | None,
    typer.Option(
        metavar="GiB",
        help="The memory limit of one worker.",
        show_default="8; large tier: 3/4 of the machine",
    ),
]


def select(
    tier: Tier, seed: int, ops: list[str] | None, patterns: list[str] | None, shard: str | None
) -> "Selection":
    from moespec.conformance.selection import Selection, parse_shard

    part = None if shard is None else parse_shard(shard)
    return Selection(tier.value, seed, tuple(dict.fromkeys(ops or ())), tuple(patterns or ()), part)

"""moespec cases"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from moespec.cli import options
from moespec.text import plain_text


def command(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write them. Without it, the ids are listed.")
    ] = None,
    claims_file: Annotated[
        Path | None,
        typer.Option("--claims", metavar="FILE", help="JSON: the backend's name, supports, limits, ..."),
    ] = None,
    op: options.OpOption = None,
    tier: options.TierOption = options.Tier.full,
    seed: options.SeedOption = 0,
    case: options.CaseOption = None,
    shard: options.ShardOption = None,
) -> None:
    """List the cases, or write them in ONNX's test-data layout for a kernel that has no Python adapter."""
    from moespec.cli.progress import tracked
    from moespec.conformance.case_folder import read_claims, write_cases
    from moespec.conformance.plain_index import HEADER

    selection, claims = options.select(tier, seed, op, case, shard), read_claims(claims_file)
    if out is None:
        for each in selection.cases(claims):
            if claims_file is None or not claims.excludes(each):
                print(each.id)
        return
    count = write_cases(selection, claims, out, partial(tracked, "writing"))
    print(plain_text(f"Wrote {count:,} cases to {out}."))
    print("Write your outputs to the same paths in another folder, and give both folders to `moespec judge`.")
    print(plain_text(f"In C or C++, {out / HEADER} reads the cases and writes the outputs."))

"""moespec merge"""

from pathlib import Path
from typing import Annotated

import typer

from moespec.cli import options


def command(
    shards: Annotated[list[Path], typer.Argument(help="All the shards' files or folders, in any order.")],
    out: options.OutOption = options.DEFAULT_OUT,
) -> None:
    """Join the runs of `certify --shard i/n` into one certificate. Exits as certify would have."""
    from moespec.cli.summary import conclude
    from moespec.conformance.certificate.merge import merge

    report, fingerprint = merge(shards, out)
    conclude(report, out, fingerprint)

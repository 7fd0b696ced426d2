"""moespec merge"""

from pathlib import Path
from typing import Annotated

import typer

from .. import options


def command(
    shards: Annotated[list[Path], typer.Argument(help="The folders of all the shards, in any order.")],
    out: options.OutOption = options.DEFAULT_OUT,
) -> None:
    """Join the runs of `certify --shard i/n` into one certificate. Exits as certify would have."""
    from ...conformance.certificate.folder import folder_of
    from ...conformance.certificate.merge import merge
    from ..summary import conclude

    report, fingerprint = merge([folder_of(shard) for shard in shards], out)
    conclude(report, out, fingerprint)

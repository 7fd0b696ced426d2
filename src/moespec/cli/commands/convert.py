"""`moespec convert`."""

from pathlib import Path
from typing import Annotated

import typer

from moespec.text import plain_text


def command(
    model: Annotated[
        Path, typer.Argument(help="A model's folder, as onnxruntime-genai has it, or an ONNX file.")
    ],
    out: Annotated[Path, typer.Argument(help="The folder to write, or the file if MODEL is one.")],
    verify: Annotated[
        bool, typer.Option(help="Run and time each node beside its replacement, and leave it if they differ.")
    ] = True,
    threads: Annotated[
        int | None, typer.Option(min=1, help="For those runs.", show_default="one a core")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files of the same names.")] = False,
) -> None:
    """Replace onnxruntime's MoE and QMoE nodes by ours, with the same weights and the same results.

    A node that cannot be converted is left and named. If none can be, nothing is written.
    """
    import onnxruntime

    from moespec.converter import convert

    onnxruntime.set_default_logger_severity(3)  # its warnings are about the speed of the old nodes
    print(plain_text(str(convert(model, out, verify=verify, threads=threads, overwrite=overwrite))))

"""`moespec lower`: a model with none of our nodes left."""

from pathlib import Path
from typing import Annotated

import typer

from moespec.text import plain_text


def command(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or a folder that holds model.onnx.")],
    out: Annotated[Path, typer.Argument(help="The file to write.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")] = False,
) -> None:
    """Replace a model's moespec nodes by their bodies in standard ONNX.

    External data is shared when OUT is in the model's folder, and is otherwise copied to OUT.data.
    """
    from moespec.runtime.integrity import spot_check
    from moespec.spec.onnx.files import model_file, rewrite
    from moespec.spec.onnx.functions import lower

    source = model_file(model)
    spot_check(source)
    for path in rewrite(source, out, lower, overwrite=overwrite):
        print(f"wrote {plain_text(str(path))}")

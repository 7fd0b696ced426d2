"""`moespec check`: the constraints that a model breaks."""

from pathlib import Path
from typing import Annotated

import typer

from moespec.text import plain_text


def command(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or a folder that holds model.onnx.")],
) -> None:
    """List each constraint that a model's moespec nodes break. Exits 1 if there is any.

    External data is not read.
    """
    from moespec.spec.onnx.check import check_model
    from moespec.spec.onnx.files import load_model, model_file

    nodes = check_model(load_model(model_file(model)))
    problems = [f"node {node.where} ({node.op}): {error}" for node in nodes for error in node.errors]
    for problem in problems:
        print(plain_text(problem))
    print(f"moespec nodes: {len(nodes)}, problems: {len(problems)}")
    raise typer.Exit(1 if problems else 0)

"""`moespec check`: the constraints that a model breaks, and the files of an export that are damaged."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from moespec.text import plain_text


def command(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or a folder that holds model.onnx.")],
) -> None:
    """List each constraint that a model's moespec nodes break. Exits 1 if there is any problem.

    An export's files are also held to the digests in its manifest. Other external data is not read.
    """
    from moespec.runtime.folder import export_of
    from moespec.spec.onnx.check import check_model
    from moespec.spec.onnx.files import load_model, model_file

    path = model_file(model)
    problems = _damaged_files(folder) if (folder := export_of(path)) else []
    # These come first, since a damaged graph may not load.
    for problem in problems:
        print(plain_text(problem))
    nodes = check_model(load_model(path))
    broken = [f"node {node.where} ({node.op}): {error}" for node in nodes for error in node.errors]
    for problem in broken:
        print(plain_text(problem))
    print(f"moespec nodes: {len(nodes)}, problems: {len(problems) + len(broken)}")
    raise typer.Exit(1 if problems or broken else 0)


def _damaged_files(folder: Path) -> list[str]:
    from moespec.progress import showing
    from moespec.runtime.folder import read_manifest
    from moespec.runtime.integrity import differences

    manifest = read_manifest(folder)
    if manifest.version == 1:
        print(
            "This export is of format 1, which has no digests: its weights are not checked.", file=sys.stderr
        )
    with showing("Reading files", sum(each.size for each in manifest.digests.values())) as advance:
        return list(differences(folder, manifest, advance))

"""`moespec.convert`."""

import os
from pathlib import Path

from onnx import ModelProto

from moespec.errors import MoespecError
from moespec.runtime import library_path
from moespec.spec.onnx.files import rewrite
from .folder import rewrite_folder
from .graph import convert_model
from .report import ConvertReport
from .trial import Trials


def convert(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    verify: bool = True,
    threads: int | None = None,
    overwrite: bool = False,
) -> ConvertReport:
    """Replace the `com.microsoft` MoE and QMoE nodes of a folder or an ONNX file by ours.

    `out` is a folder if `model` is, and otherwise a file. With `verify`, each node is run beside its
    replacement, on `threads` threads, and stays unless they agree. If no node can be converted, this raises
    `MoespecError` and writes nothing.
    """
    source, target = Path(model), Path(out)
    if threads is not None and threads < 1:
        raise MoespecError(f"threads must be at least 1, not {threads}")
    if not source.exists():
        raise MoespecError(f"{source} does not exist: give an ONNX file, or a folder that holds one")
    if target.exists() and target.samefile(source):
        raise MoespecError(f"{target} is the model itself, which is never changed: choose another name")
    if verify:
        library_path()  # its absence is no reason for leaving a node
    report, trials = ConvertReport(target), Trials(threads) if verify else None

    def transform(models: dict[str, ModelProto]) -> dict[str, ModelProto]:
        changed = {}
        for name, each in models.items():
            path = source / name if source.is_dir() else source
            if result := convert_model(each, path, report, trials, f"{name}: " if len(models) > 1 else ""):
                changed[name] = result
        if not report.converted and not report.left:
            raise MoespecError(f"{source} has no com.microsoft MoE or QMoE node")
        if not report.converted:
            summary = f"no node of {source} can be converted, so nothing was written"
            raise MoespecError("\n".join([summary, *report.left_lines()]))
        return changed

    try:
        if source.is_dir():
            rewrite_folder(source, target, transform, overwrite)
        else:
            rewrite(source, target, lambda whole: transform({"": whole})[""], overwrite=overwrite)
    except OSError as error:
        raise MoespecError(f"cannot convert {source} to {target}: {error}") from error
    return report

"""A run's results as JSON."""

import json
import os
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from moespec.documents import read_json
from moespec.errors import MoespecError
from .timing import Cell

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Results:
    device: str
    versions: dict[str, str]
    load_average: float | None
    """Over the minute before the run."""
    ceilings: dict[str, float]
    cells: list[Cell]

    def write(self, path: Path) -> None:
        document: dict[str, Any] = {"format_version": FORMAT_VERSION, **asdict(self)}
        for cell in document["cells"]:
            for part in ("seconds", "beside"):
                cell[part] = {name: [round(each, 6) for each in own] for name, own in cell[part].items()}
        path.write_text(json.dumps(document) + "\n")

    @staticmethod
    def read(path: Path) -> "Results":
        document = read_json(path)
        if document.pop("format_version", None) != FORMAT_VERSION:
            raise MoespecError(f"{path} is not version {FORMAT_VERSION} of the results of `moespec bench`")
        document["cells"] = [Cell(**cell) for cell in document["cells"]]
        return Results(**document)


def installed_versions() -> dict[str, str]:
    versions = {}
    for package in ("moespec", "onnxruntime", "torch", "transformers"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def load_average() -> float | None:
    return round(os.getloadavg()[0], 2) if hasattr(os, "getloadavg") else None

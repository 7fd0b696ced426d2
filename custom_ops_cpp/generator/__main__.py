"""Writes the C++ form of schemas/operators: `python -m generator OUT_DIR`, from custom_ops_cpp/."""

import sys
from pathlib import Path

from .schemas import schemas_source
from .signatures import signatures_header
from .specification import registry

_NOTICE = "// Generated from schemas/operators by custom_ops_cpp/generator. Do not edit.\n"


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    operators = registry.operators()
    for name, text in (
        ("signatures.h", signatures_header(operators)),
        ("schemas.cc", schemas_source(operators)),
    ):
        path = folder / name
        # An unchanged file keeps its date, and so is not compiled again.
        if not path.exists() or path.read_text("utf-8") != _NOTICE + text:
            path.write_text(_NOTICE + text, "utf-8")


main(Path(sys.argv[1]))

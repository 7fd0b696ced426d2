"""Writes the C++ form of each schema that has a kernel: `python -m generator OUT_DIR`."""

import sys
from pathlib import Path

from moespec.spec import registry
from .schemas import schemas_source
from .signatures import signatures_header

_KERNELS = Path(__file__).parents[1] / "operators"
_NOTICE = "// Generated from schemas/operators by custom_ops_cpp/generator. Do not edit.\n"


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    sources = "".join(path.read_text("utf-8") for path in _KERNELS.glob("*.cc"))
    operators = [op for op in registry.operators() if f"\nvoid compute(const {op.name}& " in sources]
    for name, text in (
        ("signatures.h", signatures_header(operators)),
        ("schemas.cc", schemas_source(operators)),
    ):
        path = folder / name
        # An unchanged file keeps its date, and so is not compiled again.
        if not path.exists() or path.read_text("utf-8") != _NOTICE + text:
            path.write_text(_NOTICE + text, "utf-8")


main(Path(sys.argv[1]))

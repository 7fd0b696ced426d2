"""The digests of the default seed's suite, so that no change to a case goes unseen.

``python -m moespec.conformance.cases.manifest`` rewrites the file.
"""

import hashlib
import json
from collections import defaultdict
from pathlib import Path

from . import SUITE_VERSION, digest, suite

PATH = Path(__file__).with_name("manifest.json")


def manifest() -> dict[str, object]:
    """A count and a digest for each operator and kind. The large tier's gigabytes are not drawn."""
    full = {case.id for case in suite("full")}
    lines = defaultdict(list)
    for case in suite("large"):
        described = json.dumps([case.id, case.attrs, case.recipe], sort_keys=True)
        if case.id in full:
            lines[f"{case.op}/{case.kind}"].append(f"{described} {digest(case.inputs())}")
        else:
            lines[f"{case.op} (large, recipes only)"].append(described)
    return {
        "format": 1,
        "suite_version": SUITE_VERSION,
        "digests": {name: f"{len(each)} {_summary(each)}" for name, each in sorted(lines.items())},
    }


def _summary(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


if __name__ == "__main__":
    PATH.write_text(json.dumps(manifest(), indent=2) + "\n", encoding="utf-8")
    print(f"wrote {PATH}")

"""Matching a checkpoint's regular expressions against the names of its layers.

A short expression can take years, and Python cannot interrupt one in a thread. So another process does it.
"""

import json
import subprocess
import sys
from collections.abc import Sequence

from moespec.exporter.errors import ExportError

_MAX_SECONDS = 30
_PROGRAM = """
import json, re, resource, sys
if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[0] not in range(1 << 30):
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
groups, names = json.load(sys.stdin)
for group in groups:
    patterns = list(map(re.compile, group))
    print("".join("01"[any(pattern.match(name) for pattern in patterns)] for name in names))
"""


def matches(groups: Sequence[Sequence[str]], names: Sequence[str]) -> list[str]:
    """For each group of expressions, a digit for each name: 1 if any of them matches the name's start."""
    if not any(groups):
        return ["0" * len(names)] * len(groups)
    what, command = "the regular expressions of quantization_config", [sys.executable, "-ISc", _PROGRAM]
    try:
        done = subprocess.run(
            command, input=json.dumps([groups, names]), capture_output=True, text=True, timeout=_MAX_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ExportError(f"{what} take more than the limit of {_MAX_SECONDS} seconds") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise ExportError(f"{what} cannot be matched: {cause}")
    return done.stdout.splitlines()

"""The operators by name and opset. Standard library only: the C++ build uses it too."""

import difflib
import json
from functools import cache
from pathlib import Path

from moespec.errors import UnknownOperatorError
from .schema import Operator
from .schema_reader import read_operator

SCHEMAS = Path(__file__).parent.parent / "schemas"

SUITE_OPSETS: dict[int, int] = {
    suite["version"]: suite["opset"] for suite in json.loads((SCHEMAS / "suites.json").read_bytes())
}
"""From each version of the conformance suite to the latest opset that it covers."""
SUITE_VERSION = max(SUITE_OPSETS)
OPSET_VERSION = SUITE_OPSETS[SUITE_VERSION]


def versions(name: str) -> tuple[Operator, ...]:
    """Every version of an operator, oldest first. Only the last has code: the others are subsets of it."""
    if isinstance(name, str) and name in _versions():
        return _versions()[name]
    names = {each.lower(): each for each in _versions()}
    close = difflib.get_close_matches(str(name).lower(), names, n=1)
    hint = f"did you mean {names[close[0]]}?" if close else f"there are {', '.join(names.values())}"
    raise UnknownOperatorError(f"no operator is called {name!r}; {hint}")


def operator(name: str, opset: int = OPSET_VERSION) -> Operator:
    """The newest version that is not above the opset."""
    for op in reversed(versions(name)):
        if op.since_version <= opset:
            return op
    raise UnknownOperatorError(f"{name} is not in opset {opset}; it needs opset {op.since_version}")


@cache
def operators(opset: int = OPSET_VERSION) -> tuple[Operator, ...]:
    return tuple(
        operator(name, opset) for name, each in _versions().items() if each[0].since_version <= opset
    )


@cache
def _versions() -> dict[str, tuple[Operator, ...]]:
    found = [read_operator(json.loads(path.read_bytes())) for path in (SCHEMAS / "operators").rglob("*.json")]
    found.sort(key=lambda op: (op.number, op.since_version))
    return {op.name: tuple(each for each in found if each.name == op.name) for op in found}

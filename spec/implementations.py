"""Finding each operator's code in a package, so that no table of names has to be kept."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from .registry import operators

_PUBLIC_FUNCTION = re.compile(r"^def ([a-z]\w*)\(", re.MULTILINE)


class Implementations(Mapping[str, Callable[..., Any]]):
    """Operator -> the function in a package's modules that has its name in snake case: `top_k_router`.

    Listing them imports no module, so that an adapter can state its claims where torch is missing.
    """

    def __init__(self, package: str) -> None:
        self._package = package

    def __getitem__(self, op: str) -> Callable[..., Any]:
        module, name = self._homes[op]
        function: Callable[..., Any] = getattr(import_module(module), name)
        return function

    def __contains__(self, op: object) -> bool:
        return op in self._homes

    def __iter__(self) -> Iterator[str]:
        return (op.name for op in operators() if op.name in self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    @cached_property
    def _homes(self) -> dict[str, tuple[str, str]]:
        names = {op.name.lower(): op.name for op in operators()}
        homes: dict[str, tuple[str, str]] = {}
        for path in Path(str(import_module(self._package).__file__)).parent.glob("[!_]*.py"):
            for function in _PUBLIC_FUNCTION.findall(path.read_text("utf-8")):
                if op := names.get(function.replace("_", "")):
                    assert op not in homes, f"{self._package} implements {op} twice"
                    homes[op] = f"{self._package}.{path.stem}", function
        return homes

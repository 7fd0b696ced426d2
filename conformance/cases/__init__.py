"""The conformance cases, generated from a seed. docs/cases.md describes them."""

import pkgutil
from collections.abc import Iterable
from functools import cache
from importlib import import_module

from ...spec import registry
from ...spec.errors import MoespecError
from . import operators
from .case import KINDS, TIERS, Case, digest
from .generator import Generator
from .negative import negative_cases

__all__ = ["KINDS", "SUITE_VERSION", "TIERS", "Case", "digest", "suite"]

SUITE_VERSION = "1"


def suite(tier: str = "full", seed: int = 0, ops: Iterable[str] | None = None) -> list[Case]:
    """The cases of a tier, which holds those of the tiers before it. No tensor is drawn yet.

    A case depends on its id and the seed alone, not on the tier or the operators asked for.
    """
    if tier not in TIERS:
        raise MoespecError(f"no tier is called {tier!r}; there are {', '.join(TIERS)}")
    wanted = registry.operators() if ops is None else [registry.operator(name) for name in ops]
    cases: list[Case] = []
    for op in registry.operators():
        if op in wanted:
            generator = _generators()[op.name]
            cases += generator.cases(op, tier, seed)
            cases += negative_cases(op, tier, seed, generator.range_limits)
    return cases


@cache
def _generators() -> dict[str, Generator]:
    found: dict[str, Generator] = {}
    for module in pkgutil.iter_modules(operators.__path__):
        found |= import_module(f"{operators.__name__}.{module.name}").GENERATORS
    return found

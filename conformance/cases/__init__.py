"""The conformance cases, generated from a seed. docs/cases.md describes them."""

import pkgutil
from collections.abc import Iterable
from functools import cache
from importlib import import_module

from ...spec import registry
from ...spec.errors import MoespecError
from . import operators
from .case import KINDS, TIERS, Case, Track, digest
from .generator import Generator
from .negative import negative_cases
from .patterns import matches

__all__ = ["KINDS", "SUITE_VERSION", "TIERS", "Case", "Track", "digest", "matches", "suite"]

# Suite version -> patterns of the ids that it added. An earlier suite is today's without them.
ADDED: dict[int, tuple[str, ...]] = {}
SUITE_VERSION = max(ADDED, default=1)


def suite(
    tier: str = "full", seed: int = 0, ops: Iterable[str] | None = None, *, version: int = SUITE_VERSION
) -> list[Case]:
    """The cases of a tier, which holds those of the tiers before it. No tensor is drawn yet.

    A case depends on its id and the seed alone, not on the tier, operators or suite version asked for.
    """
    if tier not in TIERS:
        raise MoespecError(f"no tier is called {tier!r}; there are {', '.join(TIERS)}")
    if not 1 <= version <= SUITE_VERSION:
        raise MoespecError(f"the suite versions here are 1 to {SUITE_VERSION}; got {version}")
    wanted = registry.operators() if ops is None else [registry.operator(name) for name in ops]
    cases: list[Case] = []
    for op in registry.operators():
        if op in wanted:
            generator = _generators()[op.name]
            cases += generator.cases(op, tier, seed)
            cases += negative_cases(op, tier, seed, generator.range_limits)
    later = tuple(pattern for since, patterns in ADDED.items() if since > version for pattern in patterns)
    return [case for case in cases if not matches(case.id, later)]


@cache
def _generators() -> dict[str, Generator]:
    found: dict[str, Generator] = {}
    for module in pkgutil.iter_modules(operators.__path__):
        found |= import_module(f"{operators.__name__}.{module.name}").GENERATORS
    return found

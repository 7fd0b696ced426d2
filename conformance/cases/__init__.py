"""The conformance cases, generated from a seed. docs/cases.md describes them."""

import pkgutil
from collections.abc import Iterable
from functools import cache
from importlib import import_module

from moespec.errors import MoespecError
from moespec.spec import registry
from moespec.spec.registry import OPSET_VERSION, SUITE_OPSETS, SUITE_VERSION
from . import operators
from .case import KINDS, TIERS, Case, Track, digest
from .generator import Generator
from .negative import negative_cases
from .patterns import matches

__all__ = ["KINDS", "SUITE_VERSION", "TIERS", "Case", "Track", "digest", "matches", "suite"]


def suite(
    tier: str = "full",
    seed: int = 0,
    ops: Iterable[str] | None = None,
    *,
    version: int = SUITE_VERSION,
    opset: int = 1,
) -> list[Case]:
    """The cases of a tier, which holds those of the tiers before it. No tensor is drawn yet.

    No case uses anything of a later opset than ``opset``. A valid case depends on its id and the seed
    alone, not on the tier, operators, opset or suite version asked for.
    """
    if tier not in TIERS:
        raise MoespecError(f"no tier is called {tier!r}; there are {', '.join(TIERS)}")
    for what, asked, latest in (("suite versions", version, SUITE_VERSION), ("opsets", opset, OPSET_VERSION)):
        if not 1 <= asked <= latest:
            raise MoespecError(f"the {what} here are 1 to {latest}; got {asked}")
    wanted = None if ops is None else [registry.operator(name).name for name in ops]
    cases: list[Case] = []
    for op in registry.operators(min(opset, SUITE_OPSETS[version])):
        if wanted is None or op.name in wanted:
            generator = _generators()[op.name]
            cases += generator.cases(op, tier, seed, version)
            cases += negative_cases(op, tier, seed, generator.range_limits, SUITE_OPSETS[version])
    return cases


@cache
def _generators() -> dict[str, Generator]:
    found: dict[str, Generator] = {}
    for module in pkgutil.iter_modules(operators.__path__):
        found |= import_module(f"{operators.__name__}.{module.name}").GENERATORS
    return found

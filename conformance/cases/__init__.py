"""The conformance cases, generated from a seed. docs/cases.md describes them."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

from moespec.errors import MoespecError
from moespec.spec import registry
from moespec.spec.registry import OPSET_VERSION, SUITE_OPSETS, SUITE_VERSION
from . import operators
from .case import KINDS, TIERS, Case, Track, digest
from .generator import Generator
from .moving import Mover
from .negative import negative_cases
from .patterns import matches

__all__ = ["KINDS", "SUITE_VERSION", "TIERS", "Case", "Track", "digest", "matches", "suite"]

# Hands on the steps of a named task, and shows how far it is.
Progress: TypeAlias = Callable[[str, Sequence[Any]], Iterable[Any]]


def suite(
    tier: str = "full",
    seed: int = 0,
    ops: Iterable[str] | None = None,
    *,
    version: int = SUITE_VERSION,
    opset: int = 1,
    within: Mapping[str, Sequence[str]] | None = None,
    wanted_ids: Sequence[str] = (),
    progress: Progress | None = None,
) -> list[Case]:
    """The cases of a tier, which holds those of the tiers before it. No tensor is drawn yet.

    No case uses anything of a later opset than ``opset``. A valid case depends on its id and the seed
    alone, not on the tier, operators, opset or suite version asked for. From suite 2 on, the cases outside
    an operator's conditions ``within``, of which the first is on the dtype, are also moved inside them.
    Moving a whole tier can take minutes, so with ``wanted_ids`` other groups' moved cases may be left out.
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
            generator, limits = _generators()[op.name], (within or {}).get(op.name)
            mover = Mover(generator, op, limits, seed) if limits and version >= 2 else None
            # Moving the cases inside intricate claims can take minutes.
            shown = progress(f"listing {op.name}", generator.groups) if mover and progress else None
            for group in shown or generator.groups:
                is_known = group.since <= version and group.opset <= opset
                if is_known and TIERS.index(group.tier) <= TIERS.index(tier):
                    recipes = list(generator.recipes(op, group, seed))
                    cases += [recipe.case for recipe in recipes]
                    if mover and (not wanted_ids or any(group.name in each for each in wanted_ids)):
                        cases += mover.cases(group, recipes)
            if mover and wanted_ids and mover.met_huge_cases:
                return suite(
                    tier, seed, wanted, version=version, opset=opset, within=within, progress=progress
                )
            cases += negative_cases(op, tier, seed, generator.range_limits, SUITE_OPSETS[version])
    return cases


@cache
def _generators() -> dict[str, Generator]:
    found: dict[str, Generator] = {}
    for module in pkgutil.iter_modules(operators.__path__):
        found |= import_module(f"{operators.__name__}.{module.name}").GENERATORS
    return found

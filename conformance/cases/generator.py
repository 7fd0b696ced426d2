"""Turns an operator's tables into cases.

A case is one flat mapping of *settings*: attributes, sizes and the names of data patterns. A *factor* maps
the labels of its levels to the settings that they change, and a *group* combines factors. A setting written
as a range or a tuple is drawn from the seed, so ids stay the same while sizes and values are fresh.
The setting "exponents" multiplies the inputs that it names by powers of two.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations, compress, product
from typing import Any, TypeAlias

import numpy as np

from moespec.spec.call import TensorInfo
from moespec.spec.constraints import world_size
from moespec.spec.opsets import attrs_in, lowest_opset
from moespec.spec.registry import SUITE_OPSETS, operator, versions
from moespec.spec.schema import Operator
from moespec.spec.tensors import Array, Tensors, dtype_of
from .case import TIERS, Case, Signature
from .covering import covering
from .random import Random, Shape

Settings: TypeAlias = dict[str, Any]
Factor: TypeAlias = Mapping[str, Settings]
Factors: TypeAlias = Mapping[str, Factor]


@dataclass(frozen=True)
class Group:
    """Cases that cross ``factors`` with the generator's options named in ``cross``, or with all if None.

    A factor replaces the option of the same name. Options that are not crossed still vary from case to case.
    ``tier`` is the first tier that holds the group. A ``plain`` group has no options but the dtype.
    ``since`` is the first suite version that holds it.
    """

    kind: str
    name: str
    factors: Factors = field(default_factory=dict)
    cross: Sequence[str] | None = ("dtype",)
    strength: int = 2
    settings: Settings = field(default_factory=dict)
    tier: str = "full"
    plain: bool = False
    since: int = 1


@dataclass(frozen=True)
class Generator:
    """One operator's cases.

    ``options`` are the factors of every group: the dtype, each attribute and each optional input.
    ``conflicts`` are pairs of labels that cannot go together. ``finish`` derives settings from drawn ones.
    ``signature`` and ``draw`` give one rank's inputs; ``draw`` may return any numeric dtype, and more names.
    ``range_limits`` are the constraints that a backend need not refuse, and that get no negative case.
    """

    defaults: Settings
    options: Factors
    groups: Sequence[Group]
    signature: Callable[[Settings, int], Signature]
    draw: Callable[[Settings, int, Random], Tensors]
    finish: Callable[[Settings, Random], None] = lambda settings, random: None
    conflicts: Sequence[tuple[str, str]] = ()
    range_limits: Sequence[str] = ()

    def cases(self, op: Operator, tier: str, seed: int, version: int) -> Iterator[Case]:
        """Those of a suite version that this version of the operator can express."""
        for group in self.groups:
            if group.since <= version and TIERS.index(group.tier) <= TIERS.index(tier):
                # A later attribute must not take over a setting of the same name.
                then = operator(op.name, max(SUITE_OPSETS[group.since], versions(op.name)[0].since_version))
                for labels, settings in self._rows(group):
                    name = "-".join(label for label in (group.name, *labels) if label)
                    case = self._case(then, group.kind, name, settings, seed)
                    if then.since_version <= op.since_version:
                        yield case
                    elif _lowest_opset(case) <= op.since_version:
                        yield replace(case, attrs=attrs_in(op.since_version, op.name, case.attrs))

    def _rows(self, group: Group) -> Iterator[tuple[list[str], Settings]]:
        options = {name: factor for name, factor in self.options.items() if name not in group.factors}
        if group.plain:
            options = {name: factor for name, factor in options.items() if name == "dtype"}
        factors = {**group.factors, **options}
        labels = [list(factor) for factor in factors.values()]
        crossed = [name in group.factors or group.cross is None or name in group.cross for name in factors]
        conflicts = frozenset(
            ((a, i), (b, j))
            for a, b in combinations(range(len(labels)), 2)
            for (i, first), (j, second) in product(enumerate(labels[a]), enumerate(labels[b]))
            if (first, second) in self.conflicts or (second, first) in self.conflicts
        )
        positions = tuple(position for position, is_crossed in enumerate(crossed) if is_crossed)
        for row in covering(tuple(map(len, labels)), positions, group.strength, conflicts):
            chosen = {name: labels[position][row[position]] for position, name in enumerate(factors)}
            settings = dict(self.defaults)
            for change in (
                *(options[name][chosen[name]] for name in options),
                group.settings,
                *(group.factors[name][chosen[name]] for name in group.factors),
            ):
                settings.update(change)
            # The crossed levels tell a group's cases apart. The dtype has its own place in an id.
            names = compress(chosen.values(), crossed)
            yield [label for label in names if label != settings["dtype"]], settings

    def _case(self, op: Operator, kind: str, name: str, table: Settings, seed: int) -> Case:
        identifier = f"{op.name}/{kind}/{table['dtype']}/{name}"
        random = Random(seed, identifier)
        settings: Settings = {
            key: random.pick(value) if isinstance(value, range | tuple) else value
            for key, value in sorted(table.items())
        }
        self.finish(settings, random)
        settings["seed"] = seed
        attrs = {key: value for key, value in settings.items() if key in op.attributes}
        ranks = world_size(op.name, attrs)
        complete = {**operator(op.name).with_defaults(attrs), **settings}
        return Case(
            id=identifier,
            op=op.name,
            kind=kind,
            dtype=settings["dtype"],
            attrs=attrs,
            recipe={key: value for key, value in settings.items() if key not in attrs},
            ranks=ranks,
            breaks=None,
            signatures=partial(self._signatures, complete, ranks),
            inputs=partial(self._inputs, complete, ranks, identifier),
        )

    def _signatures(self, settings: Settings, ranks: int) -> list[Signature]:
        return [self.signature(settings, rank) for rank in range(ranks)]

    def _inputs(self, settings: Settings, ranks: int, identifier: str) -> list[Tensors]:
        inputs = []
        for rank, signature in enumerate(self._signatures(settings, ranks)):
            values = self.draw(settings, rank, Random(settings["seed"], identifier, rank))
            for name, exponent in settings.get("exponents", {}).items():
                values[name] = np.ldexp(values[name].astype(np.float32), exponent)
            inputs.append({name: _stored(values[name], *spec) for name, spec in signature.items()})
        return inputs


def _lowest_opset(case: Case) -> int:
    ranks = ({name: TensorInfo(*spec) for name, spec in rank.items()} for rank in case.signatures())
    return max(lowest_opset(case.op, inputs, case.attrs) for inputs in ranks)


def _stored(values: Array, dtype: str, shape: Shape) -> Array:
    if dtype in ("float16", "bfloat16") and values.dtype != dtype_of(dtype):
        # Libraries differ in whether they round a wider type once or through float32.
        values = values.astype(np.float32, copy=False)
    return values.astype(dtype_of(dtype), order="C", copy=False).reshape(shape)

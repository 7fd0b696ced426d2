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

from moespec.spec.constraints import world_size
from moespec.spec.registry import operator, versions
from moespec.spec.schema import Operator
from moespec.spec.tensors import Array, Tensors, dtype_of
from .case import Case, Signature
from .conditions import Point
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
    ``since`` is the first suite version that holds it, and ``opset`` the first opset. Under any limits, a
    ``complete`` group keeps every pair of `facts` that they admit, of which its opset brought at least one.
    ``fallbacks`` are other kinds and data, for a case that cannot be moved.
    ``keeps`` names the sizes that must not move. A ``roomy`` group moves as far as the largest tensors allow.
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
    opset: int = 1
    complete: bool = False
    keeps: Sequence[str] = ()
    roomy: bool = False
    fallbacks: Sequence[tuple[str, Settings]] = ()


@dataclass(frozen=True, eq=False)
class Recipe:
    """A case, the settings drawn for it, and the labels that say what it is for: those of no option."""

    case: Case
    draft: Settings
    purposes: tuple[str, ...]


@dataclass(frozen=True)
class Generator:
    """One operator's cases.

    ``options`` are the factors of every group: the dtype, each attribute and each optional input.
    ``conflicts`` are pairs of labels that cannot go together. ``finish`` derives settings from drawn ones.
    ``signature`` and ``draw`` give one rank's inputs; ``draw`` may return any numeric dtype, and more names.
    ``encode`` then turns them into what is stored, where a cast does not.
    With ``deal``, these two give the values of a whole call, which it shares out among the ranks.
    ``later_options`` add to the options or replace some, in the groups of later opsets than the first.
    ``later_defaults`` are settings that earlier cases lack, and that no recipe lists until it changes them.
    ``range_limits`` are the constraints that a backend need not refuse, and that get no negative case.

    The rest serves to move a case inside a backend's limits. ``needs`` are the conditions under which its
    data does what it is for. ``place`` gives the settings of a call that are not named as in the schema.
    ``rescale`` gives the sizes that keep a call as large as it was, where a move has changed their unit.
    ``refit`` proposes settings that go with mended inputs. ``products`` counts a call's multiplications.
    """

    defaults: Settings
    options: Factors
    groups: Sequence[Group]
    signature: Callable[[Settings, int], Signature]
    draw: Callable[[Settings, int, Random], Tensors]
    finish: Callable[[Settings, Random], None] = lambda settings, random: None
    encode: Callable[[Settings, Tensors], Tensors] = lambda settings, values: values
    deal: Callable[[Settings, Tensors], list[Tensors]] | None = None
    later_options: Mapping[int, Factors] = field(default_factory=dict)
    later_defaults: Settings = field(default_factory=dict)
    conflicts: Sequence[tuple[str, str]] = ()
    range_limits: Sequence[str] = ()
    needs: Callable[[Settings], Sequence[str]] = lambda settings: ()
    place: Callable[[Point], Settings] = lambda point: {}
    rescale: Callable[[Point, Point], Point] = lambda old, new: {}
    refit: Callable[[Settings, Callable[[], list[Tensors]]], Sequence[Settings]] = lambda settings, draw: [{}]
    products: str = "0"

    def recipes(self, op: Operator, group: Group, seed: int) -> Iterator[Recipe]:
        """The group's, which must not need a later version of the operator."""
        # A later attribute must not take over a setting of the same name.
        then = operator(op.name, max(group.opset, versions(op.name)[0].since_version))
        for labels, table in self._rows(group):
            name = "-".join(label for label in (group.name, *labels.values()) if label)
            random = Random(seed, _identifier(op, group.kind, name, table))
            draft: Settings = {
                key: random.pick(value) if isinstance(value, range | tuple) else value
                for key, value in sorted(table.items())
            }
            case = self.case(then, group.kind, name, self.finished(draft, seed, random))
            purposes = tuple(label for key, label in labels.items() if key not in self._options(group))
            yield Recipe(replace(case, opset=op.since_version), draft, purposes)

    def finished(self, draft: Settings, seed: int, random: Random) -> Settings:
        settings = dict(draft)
        self.finish(settings, random)
        return settings | {"seed": seed}

    def settings_at(self, point: Point) -> Settings:
        flags = {name[len("present(") : -1]: int(on) for name, on in point.items() if "present(" in name}
        dtype = next(value for name, value in point.items() if name.startswith("dtype("))
        return {**point, **flags, "dtype": dtype, **self.place(point)}

    def _options(self, group: Group) -> Factors:
        later = (each for opset, each in self.later_options.items() if opset <= group.opset)
        return {name: factor for each in (self.options, *later) for name, factor in each.items()}

    def _rows(self, group: Group) -> Iterator[tuple[dict[str, str], Settings]]:
        options = {name: factor for name, factor in self._options(group).items() if name not in group.factors}
        if group.plain:
            options = {name: factor for name, factor in options.items() if name == "dtype"}
        factors = {**group.factors, **options}
        labels = [list(factor) for factor in factors.values()]
        crossed = [name in group.factors or group.cross is None or name in group.cross for name in factors]
        excluded = {*self.conflicts, *((second, first) for first, second in self.conflicts)}
        conflicts = frozenset(
            ((a, i), (b, j))
            for a, b in combinations(range(len(labels)), 2)
            for (i, first), (j, second) in product(enumerate(labels[a]), enumerate(labels[b]))
            if (first, second) in excluded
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
            telling = compress(chosen.items(), crossed)
            yield {name: label for name, label in telling if label != settings["dtype"]}, settings

    def case(self, op: Operator, kind: str, name: str, settings: Settings) -> Case:
        identifier = _identifier(op, kind, name, settings)
        attrs = {key: value for key, value in settings.items() if key in op.attributes}
        ranks = world_size(op.name, attrs)
        complete = {**operator(op.name).with_defaults(attrs), **self.later_defaults, **settings}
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
            opset=op.since_version,
        )

    def _signatures(self, settings: Settings, ranks: int) -> list[Signature]:
        return [self.signature(settings, rank) for rank in range(ranks)]

    def _inputs(self, settings: Settings, ranks: int, identifier: str) -> list[Tensors]:
        drawn: Iterator[Tensors] = (self._values(settings, rank, identifier) for rank in range(ranks))
        if self.deal:
            drawn = iter(self.deal(settings, next(drawn)))
        return [
            {name: _stored(values[name], *spec) for name, spec in signature.items()}
            for signature, values in zip(self._signatures(settings, ranks), drawn, strict=True)
        ]

    def _values(self, settings: Settings, rank: int, identifier: str) -> Tensors:
        values = self.draw(settings, rank, Random(settings["seed"], identifier, rank))
        for name, exponent in settings.get("exponents", {}).items():
            values[name] = np.ldexp(values[name].astype(np.float32), exponent)
        return self.encode(settings, values)


def _identifier(op: Operator, kind: str, name: str, settings: Settings) -> str:
    return f"{op.name}/{kind}/{settings['dtype']}/{name}"


def _stored(values: Array, dtype: str, shape: Shape) -> Array:
    if dtype in ("float16", "bfloat16") and values.dtype != dtype_of(dtype):
        # Libraries differ in whether they round a wider type once or through float32.
        values = values.astype(np.float32, copy=False)
    return values.astype(dtype_of(dtype), order="C", copy=False).reshape(shape)

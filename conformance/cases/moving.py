"""Moves each recipe that lies outside some limits to the nearest call inside them. See docs/cases.md."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, cycle, islice, product
from string import digits

from moespec.spec.call import Call, TensorInfo
from moespec.spec.constraints import violations
from moespec.spec.registry import versions
from moespec.spec.schema import Layout, Operator
from .case import Case
from .conditions import Point, can_be_said, may_hold, point_of, variables
from .facts import facts
from .generator import Generator, Group, Recipe, Settings
from .mending import mended
from .random import Random
from .search import Space

# The most elements in a tensor of a moved case, unless its recipe had more, and whether sizes spread out.
# A later try is made only if the one before fails.
_TRIES = ((1 << 26, True), (1 << 26, False), (1 << 28, False), (1 << 30, False))
# The multiplications that a case may need, for each element that a tensor may have.
_PRODUCTS = 150
# With a tensor of more elements, a case has to show something that no other of its group does.
_DEAR = 1 << 21
# And with more than this, a fact or a scale of tokens that no other such case of its operator has.
_HUGE = 1 << 26
# In elements of the first input.
_FEW_TOKENS = 1 << 12


@dataclass(frozen=True)
class _Marks:
    """What a case shows. ``patterns`` are the names of its kinds of data."""

    dtype: str
    purposes: tuple[str, ...]
    facts: tuple[str, ...]
    patterns: tuple[str, ...]

    @property
    def with_dtype(self) -> set[tuple[str, str]]:
        return {(self.dtype, mark) for mark in (*self.purposes, *self.facts)}


class Mover:
    """One operator's moved cases. The first limit names the claimed dtypes."""

    def __init__(self, generator: Generator, op: Operator, limits: Sequence[str], seed: int) -> None:
        self.generator, self.op, self.limits, self.seed = generator, op, limits, seed
        self.space = Space(op, limits)
        claimed = ([fact for fact in each if self.space.admits(fact)] for each in facts(op, limits).values())
        self.facts = [each for each in claimed if each]
        self._versions = versions(op.name)
        self._opsets = {fact: self._first_opset(fact) for each in self.facts for fact in each}
        self._names: Counter[tuple[str, str, str]] = Counter()
        self._huge: set[tuple[object, ...]] = set()

    def cases(self, group: Group, recipes: Sequence[Recipe]) -> Iterator[Case]:
        """What stands in for those of the group's cases that are outside."""
        outside = [each for each in recipes if not each.case.keeps_to(*self.limits)]
        shown = [self._marks(each, each.case) for each in recipes if each not in outside]
        # A recipe of another dtype usually has a sibling that shows the same.
        for recipe in sorted(outside, key=self._has_other_dtype):
            if case := self._move(group, recipe):
                marks = self._marks(recipe, case)
                novel = marks.with_dtype.difference(*(each.with_dtype for each in shown))
                if novel or not (self._has_other_dtype(recipe) or _is_dear(case) or marks in shown):
                    yield from self._with_data(group, recipe, case, shown)
        if group.complete and outside:
            turns, opset = cycle(recipes), max(group.opset, self._versions[0].since_version)
            for pair in (pair for two in combinations(self.facts, 2) for pair in product(*two)):
                if max(self._opsets[fact] for fact in pair) != opset:
                    continue
                missing = not any(pair[0] in each.facts and pair[1] in each.facts for each in shown)
                if missing and self.space.admits(*pair):
                    recipe = next(turns)
                    if case := self._move(group, recipe, pair):
                        yield from self._with_data(group, recipe, case, shown)

    @property
    def met_huge_cases(self) -> bool:
        """Only then does what a group gets depend on earlier groups of other names."""
        return bool(self._huge)

    def _first_opset(self, fact: str) -> int:
        earlier = (each for each in self._versions if each.since_version < self.op.since_version)
        known = (each for each in earlier if can_be_said(each, fact) and Space(each, ()).admits(fact))
        return next(known, self.op).since_version

    def _has_other_dtype(self, recipe: Recipe) -> bool:
        return not recipe.case.keeps_to(self.limits[0])

    def _marks(self, recipe: Recipe, case: Case) -> _Marks:
        point = point_of(case.calls()[0])
        true = tuple(fact for each in self.facts for fact in each if may_hold(self.op, fact, point))
        words = (value for key, value in sorted(case.recipe.items()) if key != "moved_from")
        return _Marks(
            case.dtype, recipe.purposes, true, tuple(word for word in words if isinstance(word, str))
        )

    def _move(self, group: Group, recipe: Recipe, keep: Sequence[str] = ()) -> Case | None:
        """A case that keeps to the limits on everything but data."""
        drafts = [(kind, recipe.draft | data) for kind, data in ((group.kind, {}), *group.fallbacks)]
        if not keep and not self._has_other_dtype(recipe):
            keep = [f"{next(iter(variables(self.op)))} == {recipe.case.dtype!r}"]
        # Spread widths would make the size bounds cut many tokens short.
        tries = _TRIES[_size(next(iter(recipe.case.calls()[0].inputs.values()))) > _FEW_TOKENS :]
        tries = _TRIES[-1:] if group.roomy else tries
        keep = [*keep, *(f"{size} == {recipe.case.calls()[0].value(size)}" for size in group.keeps)]
        name = "-".join(label for label in (group.name, *recipe.purposes, "moved") if label)
        for (kind, draft), (elements, spread) in product(drafts, tries):
            # Twins must keep one signature, so they move by the same draws.
            key = (self.seed, group.name if group.plain else recipe.case.id, "moved")
            also = [*keep, *self._size_bounds(max(elements, 2 * _elements(recipe.case)))]
            if settings := self._fitted(draft, also, key, spread=spread):
                earlier = self._names[kind, settings["dtype"], name]
                settings["moved_from"] = recipe.case.id
                case = self.generator.case(self.op, kind, f"{name}{earlier + 1 if earlier else ''}", settings)
                if not (spread and _is_dear(case)):
                    return case
        return None

    def _size_bounds(self, elements: int) -> list[str]:
        tensors = (*self.op.inputs.values(), *self.op.outputs.values())
        bounds = dict.fromkeys(f"{_product(each.layouts[0])} <= {elements}" for each in tensors)
        # An attribute may give a tensor another axis.
        bounds |= dict.fromkeys(
            f"not ({layout.when}) or {_product(layout)} <= {elements}"
            for each in tensors
            for layout in each.layouts
            if len(layout.shape) != len(each.layouts[0].shape) and "rank(" not in str(layout.when)
        )
        return [*bounds, f"{self.generator.products} <= {_PRODUCTS * elements}"]

    def _fitted(
        self, draft: Settings, also: list[str], key: tuple[object, ...], *, spread: bool
    ) -> Settings | None:
        """The draft moves first, so that what derives from it, such as a full capacity, derives anew."""
        before = self.generator.finished(draft, self.seed, Random(*key))
        old = point_of(max(self._calls(before), key=lambda call: sum(map(_size, call.inputs.values()))))
        conditions = [*also, *self._needs(before)]
        new = self.space.nearest(old, conditions, Random(*key), spread=spread)
        if new and (sizes := self.generator.rescale(old, new)):
            new = self.space.nearest(new | sizes, conditions, Random(*key), spread=spread)
        if new is None:
            return None
        draft = dict(draft)
        self._place(draft, before, old, new)
        return self._settled(self.generator.finished(draft, self.seed, Random(*key)), also, Random(*key))

    def _settled(self, settings: Settings, also: list[str], random: Random) -> Settings | None:
        """Finished settings, with whatever is still outside overruled, one rank after another."""
        # Ranks differ only where a size is a list.
        for rank in range(
            max(len(settings[name]) if isinstance(settings.get(name), list) else 1 for name in self.op.sizes)
        ):
            old = point_of(self._calls(settings)[rank])
            new = self.space.nearest(old, [*also, *self._needs(settings)], random, spread=False)
            if new is None or any(new[size] != old[size] for size in self.op.groups.values()):
                return None
            self._place(settings, settings, old, new, rank)
        return settings

    def _place(self, settings: Settings, finished: Settings, old: Point, new: Point, rank: int = 0) -> None:
        before = self.generator.settings_at(old)
        for name, value in self.generator.settings_at(new).items():
            attribute = self.op.attributes.get(name)
            is_setting = attribute or name in finished or name in self.generator.later_defaults
            if value == before[name] or not is_setting:
                continue
            if isinstance(each_rank := settings.get(name), list):
                settings[name] = [*each_rank[:rank], value, *each_rank[rank + 1 :]]
            elif attribute and value == attribute.default:
                settings.pop(name, None)
            else:
                settings[name] = value

    def _needs(self, settings: Settings) -> list[str]:
        floats = [name for name in variables(self.op) if name.startswith("dtype(")]
        wide = any(abs(exponent) > 8 for exponent in settings.get("exponents", {}).values())
        return [*self._own_needs(settings), *(f"{name} != 'float16'" for name in floats if wide)]

    def _own_needs(self, settings: Settings) -> list[str]:
        """An attribute that this version of the operator lacks has its default, which any data suits."""
        return [each for each in self.generator.needs(settings) if can_be_said(self.op, each)]

    def _calls(self, settings: Settings) -> list[Call]:
        return self.generator.case(self.op, "", "", settings).calls()

    def _with_data(self, group: Group, recipe: Recipe, case: Case, shown: list[_Marks]) -> Iterator[Case]:
        """The case, with its values mended if need be, unless it is outside even then."""
        if _elements(case) > _HUGE and group.tier != "large":
            _, (tokens, *_) = next(iter(case.signatures()[0].values()))
            purpose = recipe.purposes if group.roomy or group.keeps else None
            traits = (*self._marks(recipe, case).facts, tokens.bit_length() // 2, purpose)
            marks = {(group.tier, case.dtype, case.is_ordinary, trait) for trait in traits}
            if marks <= self._huge:
                return
            self._huge |= marks
        inside = (each for each in self._mendings(case) if each.keeps_to(*self.limits))
        for found in islice(inside, 1):
            self._names[case.kind, case.dtype, case.id.rpartition("/")[2].rstrip(digits)] += 1
            shown.append(self._marks(recipe, found))
            yield found

    def _mendings(self, case: Case) -> Iterator[Case]:
        yield case
        settings, name = {**case.recipe, **case.attrs}, case.id.rpartition("/")[2]
        # Exact data stays exact only where it may be routed in any way.
        routing = [key for key, each in self.op.inputs.items() if each.type in ("int32", "int64")]
        names = list(self.op.inputs) if not case.exact else [] if self._own_needs(settings) else routing

        def mend(case: Case) -> Case:
            return replace(case, inputs=partial(mended, self.op, self.limits, case.attrs, names, case.inputs))

        for change in self.generator.refit(settings, mend(case).inputs):
            if settled := self._settled(settings | change, self._size_bounds(_TRIES[0][0]), Random()):
                again = mend(self.generator.case(self.op, case.kind, name, settled))
                broken = violations(case.op, again.inputs(), again.attrs, again.opset)
                if again.dtype == case.dtype and not broken:
                    yield again


def _product(layout: Layout) -> str:
    return " * ".join(f"({dim})" for dim in layout.shape)


def _size(tensor: TensorInfo) -> int:
    return math.prod(dim for dim in tensor.shape or () if isinstance(dim, int))


def _elements(case: Case) -> int:
    return max(math.prod(shape) for rank in case.signatures() for _, shape in rank.values())


def _is_dear(case: Case) -> bool:
    return _elements(case) > _DEAR

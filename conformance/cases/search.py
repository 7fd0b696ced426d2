"""The calls that some conditions admit, and the search for the one nearest to a given call.

Variables get their values one by one, each the nearest that may still do. At a dead end the search goes
back to the latest variable that had a part in it. It reads no clock, so every machine finds the same call.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from moespec.spec.schema import Operator
from moespec.spec.tensors import Array
from .conditions import Clause, Point, clauses, first_broken, implied, optional_sizes, variables
from .random import Random

_STEPS = (60, 120, 240, 1000)
# Every small size, and then sizes ever further apart. Those near a number in the conditions are added.
_SIZES = (np.arange(1, 4200), np.arange(0, 1 << 17, 32)[1:, None] + (0, 1), np.arange(1 << 17, 1 << 23, 4096))
# The places, in order of nearness, of the sizes that are tried when the nearest leads nowhere.
_TRIED = (0, 1, 2, 3, 4, 6, 7, 11, 15, 23, 31, 63, 127, 255, 511, 1023, 4095)


class _Undecided(Exception):
    """The search has used up its steps."""


class Space:
    """The valid calls of an operator for which all the conditions hold. Those on data count as unknown."""

    def __init__(self, op: Operator, conditions: Sequence[str]) -> None:
        self.op = op
        own = [str(each.expression) for each in op.constraints if each.check == "static"]
        own += [f"{name} {bound}" for name, each in op.attributes.items() for bound in each.bounds]
        self.clauses = [clause for condition in (*conditions, *own) for clause in clauses(op, condition)]
        numbers = {int(each) for clause in self.clauses for each in clause.numbers if 0 < each <= 1 << 40}
        near = [(each << shift >> 3) + step for each in numbers for shift in range(7) for step in (-1, 0, 1)]
        self.sizes = np.unique(np.concatenate([*map(np.ravel, _SIZES), [max(each, 1) for each in near]]))
        self.reading = {name: [each for each in self.clauses if name in each.reads] for name in variables(op)}
        self._masks: dict[tuple[Any, ...], Array] = {}
        self._admitted: dict[tuple[str, ...], bool] = {}

    def nearest(self, target: Point, also: Sequence[str], random: Random, *, spread: bool) -> Point | None:
        """With ``spread``, a size that has to double goes to any of the first three admitted."""
        with suppress(_Undecided):
            return _Search(self, target, also, random, spread).run()
        return None

    def admits(self, *also: str) -> bool:
        """Whether some call with no size of 0 keeps to these conditions too. In doubt, it says yes."""
        if also not in self._admitted:
            self._admitted[also] = True
            with suppress(_Undecided):
                self._admitted[also] = self.example(*also) is not None
        return self._admitted[also]

    def example(self, *also: str) -> Point | None:
        defaults = self.op.with_defaults({})
        target = {name: defaults.get(name, (*listed, 1)[0]) for name, listed in variables(self.op).items()}
        return _Search(self, target, also, Random(), spread=False).run()

    def mask(self, clause: Clause, name: str, point: Point) -> Array:
        """For which of ``sizes``, as the value of this variable, the clause may hold."""
        key = (clause, name, *[point.get(other) for other in clause.reads if other != name])
        if key not in self._masks:
            self._masks[key] = clause.where_it_may_hold(point, name, self.sizes)
        return self._masks[key]


class _Search:
    def __init__(
        self, space: Space, target: Point, also: Sequence[str], random: Random, spread: bool
    ) -> None:
        self.space, self.op, self.target, self.random, self.spread = space, space.op, target, random, spread
        self.also = [clause for each in also for clause in clauses(space.op, each)]
        self.point: Point = {}
        self.steps_left = 0
        self.dead_ends: Counter[str] = Counter()
        self.tests: dict[str, list[Clause]] = {}
        """Each variable's clauses. Within a round, the same variables always come before it."""

    def run(self) -> Point | None:
        if not all(clause.may_hold({}) for clause in (*self.space.clauses, *self.also) if not clause.reads):
            return None
        dtype, *others = variables(self.op)
        sizes = [name for name in others if self._is_size(name)]
        choices = self.random.shuffled([name for name in others if name not in sizes])
        # What follows from other variables must not choose for them.
        choices.sort(key=implied(self.op).__contains__)
        last = list(optional_sizes(self.op))
        sizes = sorted((name for name in sizes if name not in last), key=self._turn)
        for steps in _STEPS:
            self.point, self.steps_left, self.dead_ends, self.tests = {}, steps, Counter(), {}
            with suppress(_Undecided):
                return self.point if self._assign([dtype, *choices, *sizes, *last]) is None else None
            # The size that was hardest to fit chooses first in the next round.
            sizes.insert(0, sizes.pop(sizes.index(max(sizes, key=self.dead_ends.__getitem__))))
        raise _Undecided

    def _is_size(self, name: str) -> bool:
        attribute = self.op.attributes.get(name)
        return not variables(self.op)[name] and (attribute is None or attribute.type == "integer")

    def _turn(self, name: str) -> tuple[bool, int]:
        """Sizes with few values go first, then small ones, so that a bound on a product cuts the largest."""
        masks = [self.space.mask(each, name, {}) for each in self._reading(name)]
        free = not masks or int(np.count_nonzero(np.logical_and.reduce(masks))) > 32
        return free, self.target[name]

    def _reading(self, name: str) -> list[Clause]:
        return self.space.reading[name] + [clause for clause in self.also if name in clause.reads]

    def _assign(self, names: list[str]) -> set[str] | None:
        """None once all have a value. Otherwise, the variables whose values stood in the way."""
        if not names:
            return None
        name, blamed = names[0], set[str]()
        # The clause that rules a value out should blame as few others as can be.
        if (own := self.tests.get(name)) is None:
            own = sorted(self._reading(name), key=lambda each: len(self.point.keys() & each.reads))
            self.tests[name] = own
        for value in self._sizes(name, own, blamed) if self._is_size(name) else self._choices(name, own):
            self.steps_left -= 1
            if self.steps_left < 0:
                raise _Undecided
            self.point[name] = value
            broken = first_broken(own, self.point)
            culprits = set(broken.reads) if broken else self._assign(names[1:])
            if culprits is None:
                return None
            del self.point[name]
            if name not in culprits:
                return culprits
            blamed |= culprits
        self.dead_ends[name] += 1
        return blamed

    def _choices(self, name: str, own: list[Clause]) -> Iterator[Any]:
        target = self.target[name]
        yield target
        if listed := variables(self.op)[name]:
            others = [value for value in listed if value != target]
            # Each rank is a process, so the fewest come first.
            yield from others if name in self.op.groups.values() else self.random.shuffled(others)
            return
        # A float that was not at its default stays off it if it can.
        default = float(self.op.attributes[name].default or 0)
        named = sorted(
            {float(each) for clause in own for each in clause.numbers}, key=lambda x: abs(x - target)
        )
        beside = [
            each * factor + step for each in named for factor, step in ((1, 1), (1, -1), (0.75, 0), (2, 0))
        ]
        between = [(first + second) / 2 for first, second in pairwise(sorted(named))]
        values = [*(each for each in named if each != default), default, *between, *beside]
        yield from dict.fromkeys(float(np.float32(value)) for value in values)

    def _sizes(self, name: str, own: list[Clause], blamed: set[str]) -> Iterator[int | None]:
        target, attribute = self.target[name], self.op.attributes.get(name)
        if presences := [f"present({each})" for each in optional_sizes(self.op).get(name, ())]:
            blamed.update(presences)
            if not any(self.point[each] for each in presences):
                yield None
                return
            target = target or self.random.pick((1, 2))
        yield target
        if target == 0 and not attribute:
            return  # an empty tensor is what the call is for
        admitted = np.ones(len(self.space.sizes), bool)
        for clause in own:
            narrower = admitted & self.space.mask(clause, name, self.point)
            if np.count_nonzero(narrower) < np.count_nonzero(admitted):
                blamed.update(clause.reads)
            admitted = narrower
        sizes = self.space.sizes[admitted]
        above, below = (
            [int(side[place]) for place in _TRIED if place < len(side)]
            for side in (sizes[sizes > target], sizes[sizes < target][::-1])
        )
        if self.spread and above and above[0] >= 2 * target:
            near = [size for size in above[:3] if size <= 3 * above[0]]
            above.insert(0, self.random.pick([above[0], *near]))
        # Upward, a size stays past the threshold that it was chosen to pass.
        nearest = below + above if above and above[0] > 4 * target else above + below
        # In an attribute, 0 and -1 often switch a whole feature off.
        yield from dict.fromkeys([*nearest[:1], *((0, -1) if attribute else ()), *nearest])

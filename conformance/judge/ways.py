"""The choices that a kernel makes once for a whole call under an activation scheme.

Each leads to other codes. One bound over all of them would hide a missing quantisation, so each has a golden
result of its own.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Weighting(NamedTuple):
    """Where the routing weight goes: on "x" or "h" before it is quantised, or on the "codes" of x."""

    place: str = "x"
    rounds_weight: bool = False
    rounds_product: bool = False


class Way(NamedTuple):
    weighting: Weighting = Weighting()
    rule: int = 0
    """Among those of the scheme."""
    ties: int = 0
    """An exact tie goes to the even code (0), away from zero (1) or toward it (-1)."""


def descend(ways: Sequence[Way], distance: Callable[[Way], float]) -> list[Way]:
    """The ways that are met in settling one choice after the other."""
    nearest, met = ways[0], set[Way]()
    for choice in range(len(nearest)):
        others = nearest[:choice], nearest[choice + 1 :]
        line = [way for way in ways if (way[:choice], way[choice + 1 :]) == others]
        nearest = min(line, key=distance)
        met.update(line)
    return [way for way in ways if way in met]

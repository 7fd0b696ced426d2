"""The choices that a kernel makes once for a whole call under an activation scheme.

Each leads to other codes. One bound over all of them would hide a missing quantisation, so each has a golden
result of its own.
"""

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

"""Float types, and rounding to them in float64."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from moespec.spec.tensors import Array, binade, dtype_of, largest


@dataclass(frozen=True)
class FloatType:
    digits: int
    """Significant bits, the hidden one included."""
    tiny: float
    """The smallest normal value. Anything smaller may flush to zero."""
    largest: float

    @property
    def unit(self) -> float:
        """The largest relative error of rounding a normal value to nearest."""
        return 2.0**-self.digits

    def spacing(self, values: Array) -> Array:
        """The distance between the type's two values on either side of each float64 value."""
        step: Array = np.maximum(binade(values), self.tiny)
        step *= 2 * self.unit
        return step

    def nearest(self, values: Array, *, ties_away: bool = False) -> Array:
        """Adding a number whose last place is the spacing rounds, and taking it off again is exact."""
        shift = self.spacing(values)
        shift *= 1.5 * 2.0**52
        rounded: Array = (values * (1 + 2.0**-52) if ties_away else values) + shift
        rounded -= shift
        return rounded

    def nearest_up(self, values: Array) -> Array:
        """Round to nearest with ties upward: the most that either tie rule can give."""
        step = self.spacing(values)
        rounded: Array = np.floor(values / step + 0.5) * step
        return rounded

    def truncated(self, values: Array) -> Array:
        step = self.spacing(values)
        cut: Array = np.trunc(values / step) * step
        return cut


FLOAT32 = FloatType(24, 2.0**-126, largest("float32"))
FLOAT16 = FloatType(11, 2.0**-14, largest("float16"))
BFLOAT16 = FloatType(8, 2.0**-126, largest("bfloat16"))
TF32 = FloatType(11, FLOAT32.tiny, FLOAT32.largest)


@cache
def float_type(dtype: str | np.dtype[Any]) -> FloatType:
    return {"float32": FLOAT32, "float16": FLOAT16, "bfloat16": BFLOAT16}[dtype_of(dtype).name]


def is_power_of_two(values: Array) -> Array:
    return np.asarray(np.abs(np.frexp(values)[0]) == 0.5)


def round_half_away(values: Array) -> Array:
    rounded: Array = np.trunc(values + np.copysign(0.5, values))
    return rounded

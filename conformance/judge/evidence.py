"""What the closer tests look at: the errors of a few tokens, and the means to compute those again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from moespec.spec.tensors import Array
from .arithmetic import Arithmetic
from .estimate import Estimate
from .verdict import Failure


@dataclass(frozen=True)
class Evidence:
    tokens: slice
    golden: Estimate
    got: Array
    arithmetic: Arithmetic
    result_of: Callable[[Arithmetic], Array]
    """The tokens' results in another arithmetic. NaN where it leaves them unspecified."""
    rank: int
    output: str

    def failure(self, rule: str, detail: str, got: float, bound: float) -> Failure:
        return Failure(self.rank, self.output, rule, detail, got=float(got), bound=float(bound))


Probe: TypeAlias = Callable[[Evidence, Array], Failure | None]
"""An operator's own test of errors that the others accept, given the tokens' rows in the inputs."""

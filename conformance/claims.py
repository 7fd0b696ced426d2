"""Who a backend is and what it claims, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from moespec.documents import check_format
from moespec.errors import FormatError, MoespecError
from moespec.spec.call import Call, TensorInfo
from moespec.spec.constraints import check_expression, holds
from moespec.spec.opsets import lowest_opset
from moespec.spec.registry import OPSET_VERSION, operator
from moespec.spec.tensors import Attrs, Tensors
from .cases import Case, suite
from .judge import checked_options


@dataclass(frozen=True, kw_only=True)
class Claims:
    """``launcher`` is how several ranks ran. Cases on more than ``max_ranks`` are outside the claim."""

    name: str
    supports: Mapping[str, list[str]]
    opset: int = 1
    limits: Mapping[str, list[str]] = field(default_factory=dict)
    options: list[str] = field(default_factory=list)
    refuses_invalid: bool = False
    simulated: bool = False
    views: bool = False
    device: Mapping[str, str] = field(default_factory=dict)
    launcher: str = "files"
    max_ranks: int | None = None
    max_ranks_reason: str = ""

    @staticmethod
    def from_json(document: Mapping[str, Any], source: str) -> "Claims":
        """Check the claims, so that a slip of the pen cannot quietly narrow them."""
        check_format(document, "claims", source)
        claims = Claims(**{key: value for key, value in document.items() if key not in ("format", "version")})
        try:
            claims._check()
        except (MoespecError, ValueError) as error:
            raise FormatError(f"{source}: {error}") from None
        return claims

    def to_json(self) -> dict[str, Any]:
        """The first release lacks these two, and can go on reading claims that do not need them."""
        later = (("opset", 1), ("views", False))
        return {key: value for key, value in asdict(self).items() if (key, value) not in later}

    def only(self, ops: Sequence[str]) -> "Claims":
        """The claims that a run of these operators can bear out. No operators means all."""
        kept = [op for op in self.supports if not ops or op in ops]
        limits = {op: self.limits[op] for op in kept if op in self.limits}
        return replace(self, supports={op: self.supports[op] for op in kept}, limits=limits)

    def suite(self, tier: str, seed: int, ops: Sequence[str] | None, version: int) -> list[Case]:
        return suite(tier, seed, ops, version=version, opset=self.opset)

    def excludes(self, case: Case) -> str | None:
        """Why the case is outside the claim, or None if it is inside."""
        if not self.supports.get(case.op):
            return f"{case.op} is not claimed"
        if case.dtype not in self.supports[case.op]:
            return f"{case.op} is not claimed in {case.dtype}"
        if case.breaks and not self.refuses_invalid:
            return "refusing invalid input is not claimed"
        for limit in self.limits.get(case.op, ()):
            if not _keeps_to(case, limit):
                return f"{case.op} is limited to {limit}"
        if self.max_ranks is not None and case.ranks > self.max_ranks:
            return self.max_ranks_reason or f"the claim ends at a world size of {self.max_ranks}"
        return None

    def admits(self, op: str, inputs: list[Tensors], attrs: Attrs) -> bool:
        """Whether a call that is not one of the suite's keeps to the opset and the limits."""
        return all(
            lowest_opset(op, rank, attrs) <= self.opset
            and all(holds(limit, op, rank, attrs) for limit in self.limits.get(op, ()))
            for rank in inputs
        )

    def _check(self) -> None:
        if self.opset > OPSET_VERSION:
            raise ValueError(
                f"this release knows no opset above {OPSET_VERSION}; upgrade moespec for {self.opset}"
            )
        for op, dtypes in self.supports.items():
            allowed = operator(op, self.opset).dtypes
            for dtype in dtypes:
                if dtype not in allowed:
                    subject = f"in opset {self.opset} the first input of {op}"
                    raise ValueError(f"{subject} is {', '.join(allowed)}, never {dtype!r}")
        for op, limits in self.limits.items():
            for limit in limits:
                check_expression(limit, op, self.opset)
        checked_options(self.options)


def _keeps_to(case: Case, limit: str) -> bool:
    """A limit that the case gives no value, such as one on an absent input, does not exclude it."""
    op, expression = operator(case.op), check_expression(limit, case.op)
    signatures = [{name: TensorInfo(*spec) for name, spec in rank.items()} for rank in case.signatures()]
    found = [Call(op, signature, case.attrs).evaluate(expression) for signature in signatures]
    if any(value is None for value in found):
        # It may be a limit on the data, which is drawn only now.
        return all(holds(limit, case.op, rank, case.attrs) for rank in case.inputs())
    return all(found)

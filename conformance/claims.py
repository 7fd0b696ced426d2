"""Who a backend is and what it claims, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from moespec.documents import check_format
from moespec.errors import FormatError, MoespecError
from moespec.spec.constraints import check_expression, holds
from moespec.spec.opsets import lowest_opset
from moespec.spec.registry import OPSET_VERSION, operator
from moespec.spec.tensors import Attrs, Tensors
from .cases import Case, Progress, suite
from .cases.conditions import as_in
from .cases.search import Space
from .judge import checked_options
from .limits import declared_limit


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
        """Claims as they were stored with a run. They keep the meaning that they had then."""
        check_format(document, "claims", source)
        claims = Claims(**{key: value for key, value in document.items() if key not in ("format", "version")})
        try:
            claims._check()
        except (MoespecError, ValueError) as error:
            raise FormatError(f"{source}: {error}") from None
        return claims

    @staticmethod
    def declared(document: Mapping[str, Any], source: str) -> "Claims":
        """Claims for a new run, in which a limit that cannot be meant as written is an error."""
        claims = Claims.from_json(document, source)
        try:
            limits = {
                op: [declared_limit(limit, op, claims.opset) for limit in each]
                for op, each in claims.limits.items()
            }
        except MoespecError as error:
            raise FormatError(f"{source}: {error}") from None
        return replace(claims, limits=limits)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def rank_limit(self) -> str:
        return "on one rank only" if self.max_ranks == 1 else f"on at most {self.max_ranks} ranks"

    def only(self, ops: Sequence[str]) -> "Claims":
        """The claims that a run of these operators can bear out. No operators means all."""
        kept = [op for op in self.supports if not ops or op in ops]
        limits = {op: self.limits[op] for op in kept if op in self.limits}
        return replace(self, supports={op: self.supports[op] for op in kept}, limits=limits)

    def up_to(self, max_ranks: int | None, reason: str = "") -> "Claims":
        """The claims that so many ranks can bear out, without the operators that need more."""
        whole, narrow = (replace(self, max_ranks=each, max_ranks_reason=reason) for each in (None, max_ranks))
        spread = [op for op, dtypes in self.supports.items() if max_ranks and dtypes and operator(op).groups]
        lost = [op for op in spread if whole.space(op).admits() and not narrow.space(op).admits()]
        return replace(narrow, supports={op: each for op, each in self.supports.items() if op not in lost})

    def space(self, name: str, opset: int | None = None) -> Space:
        """The calls of a supported operator that are inside the claims, in their terms or a later opset's."""
        own, op = operator(name, self.opset), operator(name, opset or self.opset)
        ranks = [f"{' * '.join(op.groups.values())} <= {self.max_ranks}"] * bool(op.groups and self.max_ranks)
        return Space(op, [*self._conditions(name), *ranks, *(as_in(own, op) if own is not op else ())])

    def suite(
        self,
        tier: str,
        seed: int,
        ops: Sequence[str] | None,
        version: int,
        progress: Progress | None = None,
        wanted_ids: Sequence[str] = (),
    ) -> list[Case]:
        """The suite's cases, and after each group those of it that were moved inside the claims."""
        narrower = [
            op
            for op, dtypes in self.supports.items()
            if dtypes and (self.limits.get(op) or set(dtypes) != set(operator(op, self.opset).dtypes))
        ]
        within = {op: self._conditions(op) for op in narrower}
        return suite(
            tier,
            seed,
            ops,
            version=version,
            opset=self.opset,
            within=within,
            wanted_ids=wanted_ids,
            progress=progress,
        )

    def _conditions(self, op: str) -> list[str]:
        """The claim on a supported operator in the constraint language, with the dtypes first."""
        return [
            f"dtype({next(iter(operator(op).inputs))}) in {sorted(self.supports[op])}",
            *self.limits.get(op, ()),
        ]

    def excludes(self, case: Case) -> str | None:
        """Why the case is outside the claim, or None if it is inside."""
        if not self.supports.get(case.op):
            return f"{case.op} is not claimed"
        if case.dtype not in self.supports[case.op]:
            return f"{case.op} is not claimed in {case.dtype}"
        if case.breaks and not self.refuses_invalid:
            return "refusing invalid input is not claimed"
        if limit := case.broken_limit(*self.limits.get(case.op, ())):
            return f"{case.op} is limited to {limit}"
        if self.max_ranks is not None and case.ranks > self.max_ranks:
            return self.max_ranks_reason or f"the claim ends at a world size of {self.max_ranks}"
        return None

    def admits(self, op: str, inputs: list[Tensors], attrs: Attrs) -> bool:
        """Whether a call that is not one of the suite's keeps to the opset and the limits."""
        return all(
            (self.opset >= operator(op).since_version or lowest_opset(op, rank, attrs) <= self.opset)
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

"""Which of the suite's cases a run covers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from moespec.errors import MoespecError
from moespec.spec.registry import SUITE_OPSETS, operator
from .cases import SUITE_VERSION, TIERS, Case, Progress, matches
from .claims import Claims
from .sweep.cases import sweep
from .sweep.layer import Layer
from .sweep.scope import require_admitted

# As in schemas/formats/report.json, so that no run ends in a report that cannot be read.
_MAX_SHARDS = 100_000
_MAX_PATTERNS = 2000
_MAX_PATTERN_LENGTH = 200


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not found:
        raise MoespecError(f"a shard is written i/n, such as 2/4; got '{text}'")
    return int(found[1]), int(found[2])


@dataclass(frozen=True)
class Selection:
    """Empty ``ops`` and ``patterns`` select everything. ``shard`` is (i, n) with i from 1 to n."""

    tier: str = "full"
    seed: int = 0
    ops: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    shard: tuple[int, int] | None = None
    suite_version: int = SUITE_VERSION
    model: Mapping[str, Any] | None = None
    """The MoE layer of a real model, whose cases take the place of the suite's."""

    def __post_init__(self) -> None:
        if self.tier not in TIERS:
            raise MoespecError(f"the tier is one of {', '.join(TIERS)}; got '{self.tier}'")
        if not 0 <= self.seed < 2**63:
            raise MoespecError(f"the seed is from 0 to 2^63 - 1; got {self.seed}")
        if self.shard and not 1 <= self.shard[0] <= self.shard[1] <= _MAX_SHARDS:
            index, count = self.shard
            raise MoespecError(f"shard i/n needs 1 <= i <= n <= {_MAX_SHARDS}; got {index}/{count}")
        if len(self.patterns) > _MAX_PATTERNS or any(
            len(each) > _MAX_PATTERN_LENGTH for each in self.patterns
        ):
            raise MoespecError(f"give at most {_MAX_PATTERNS} patterns of {_MAX_PATTERN_LENGTH} characters")
        for op in self.ops:
            operator(op)
        if self.layer and self.suite_version < 2:
            raise MoespecError("suite 1 has no sweep of a model")

    @cached_property
    def layer(self) -> Layer | None:
        return None if self.model is None else Layer.from_json(self.model)

    @property
    def tested_ops(self) -> tuple[str, ...]:
        """The only operators of which the run says anything. Empty means all."""
        return self.ops or (tuple(self.layer.ops) if self.layer else ())

    def cases(self, claims: Claims, progress: Progress | None = None) -> list[Case]:
        if claims.opset > SUITE_OPSETS[self.suite_version]:
            raise MoespecError(
                f"suite {self.suite_version} has no cases of opset {claims.opset}, which is claimed"
            )
        if self.layer:
            cases = sweep(self.layer, self.tier, self.seed, self.ops)
            require_admitted(self.layer, claims, cases, self.ops)
        else:
            whole_ids = all(re.fullmatch(r"(\w+/){3}[\w.-]+", pattern) for pattern in self.patterns)
            ids = self.patterns if whole_ids else ()
            cases = claims.suite(self.tier, self.seed, self.ops or None, self.suite_version, progress, ids)
        for pattern in self.patterns:
            if not any(matches(case.id, (pattern,)) for case in cases):
                raise MoespecError(f"no selected case of the {self.tier} tier matches {pattern!r}")
        cases = [case for case in cases if not self.patterns or matches(case.id, self.patterns)]
        index, count = self.shard or (1, 1)
        return cases[index - 1 :: count]

    def to_json(self) -> dict[str, Any]:
        shard = self.shard and list(self.shard)
        return {
            "suite_version": self.suite_version,
            "tier": self.tier,
            "seed": self.seed,
            "ops": [*self.ops],
            "cases": [*self.patterns],
            "shard": shard,
            **({"model": self.model} if self.model else {}),
        }

    @staticmethod
    def from_json(document: Mapping[str, Any]) -> "Selection":
        shard = document["shard"] and (int(document["shard"][0]), int(document["shard"][1]))
        ops, patterns = tuple(document["ops"]), tuple(document["cases"])
        return Selection(
            document["tier"],
            int(document["seed"]),
            ops,
            patterns,
            shard,
            int(document["suite_version"]),
            document.get("model"),
        )

"""The conformance cases, generated from a seed."""

from collections.abc import Iterable

from .case import KINDS, TIERS, Case, digest

__all__ = ["KINDS", "SUITE_VERSION", "TIERS", "Case", "digest", "suite"]

SUITE_VERSION = "1"


def suite(tier: str = "full", seed: int = 0, ops: Iterable[str] | None = None) -> list[Case]:
    """The cases of a tier, which holds those of the tiers before it. No tensor is drawn yet."""
    raise NotImplementedError

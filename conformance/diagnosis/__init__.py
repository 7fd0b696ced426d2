"""Sorting a run's failures into groups, and finding what sets each apart."""

from .groups import Group, failure_groups
from .symptoms import symptom_of

__all__ = ["Group", "failure_groups", "symptom_of"]

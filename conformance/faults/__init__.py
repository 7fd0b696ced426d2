"""The suite's own score: faulty backends, and which case catches each. docs/faults.md describes it."""

from .campaign import Finding, hunt, possible
from .catalogue import catalogue
from .fault import Fault, FaultyBackend

__all__ = ["Fault", "FaultyBackend", "Finding", "catalogue", "hunt", "possible"]

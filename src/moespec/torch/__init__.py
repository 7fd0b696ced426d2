"""Importing this module registers ``torch.ops.moespec.*``."""

from moespec.spec.registry import operators
from .export import register_passes, register_translation
from .library import define

for _op in operators():
    # The other operators on several ranks describe Ascend's fused kernels, and are no part of a model here.
    if not _op.is_distributed or _op.name == "ExpertParallelExperts":
        register_translation(_op, define(_op))
register_passes()

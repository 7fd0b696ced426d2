"""Importing this module registers the single-device operators as ``torch.ops.moespec.*``."""

from moespec.spec.registry import operators
from .export import register_translation, register_widening
from .library import define

for _op in operators():
    if not _op.is_distributed:
        register_translation(_op, define(_op))
register_widening()

"""Running on several ranks: a whole model, or the operators of ai.moespec.dist and their groups."""

from .groups import Group, register_group
from .sharding import LayerShard, split_layer
from .split_model import SplitModel

__all__ = ["Group", "LayerShard", "SplitModel", "register_group", "split_layer"]

"""Running the operators of ai.moespec.dist on several ranks: their groups, and each rank's weights."""

from .groups import Group, register_group
from .sharding import LayerShard, split_layer

__all__ = ["Group", "LayerShard", "register_group", "split_layer"]

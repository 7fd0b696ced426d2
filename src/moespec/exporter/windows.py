"""Stating how far back each layer's mask lets a token look, so that a runtime can forget the rest."""

from functools import cache

import numpy as np
import onnx_ir as ir
from transformers import DynamicCache, PreTrainedConfig

from .builder import operands
from .subgraphs import ancestors, free_values, session_of

_MASK = 10  # among GroupQueryAttention's inputs
_NEW_TOKENS, _PADDING = 3, 2
# No sequence is this long, and its mask would be too large to try.
_LONGEST_WINDOW = 1 << 21


def state_windows(model: ir.Model, config: PreTrainedConfig) -> None:
    """The candidate is what transformers' own cache keeps of the layer. The mask must then bear it out."""
    layers, hides_the_rest = DynamicCache(config=config).layers, cache(_hides_the_rest)
    for node in model.graph:
        if node.op_type == "GroupQueryAttention" and (past := operands(node)[3]).is_graph_input():
            number = int(str(past.name).split(".")[1])
            window = getattr(layers[number], "sliding_window", None) if number < len(layers) else None
            if window and 0 < window <= _LONGEST_WINDOW and hides_the_rest(model, node.inputs[_MASK], window):
                node.attributes["local_window_size"] = ir.AttrInt64("local_window_size", window)


def shortest_window(config: PreTrainedConfig) -> int | None:
    windows = (getattr(layer, "sliding_window", None) for layer in DynamicCache(config=config).layers)
    return min(filter(None, windows), default=None)


def _hides_the_rest(model: ir.Model, mask: ir.Value, window: int) -> bool:
    total = 2 * window + _NEW_TOKENS + _PADDING
    real = (np.arange(total) >= np.array([[0], [_PADDING]])).astype(np.int64)
    positions = real.cumsum(1)[:, -_NEW_TOKENS:] - 1
    given = {"input_ids": np.zeros_like(positions), "attention_mask": real, "position_ids": positions}
    nodes = ancestors([mask], lambda node: bool(node.domain))
    free = free_values(nodes, [])
    # A mask that reads weights or the cache may let a token look anywhere.
    if any(node.domain for node in nodes) or any(
        value.name not in given
        if value.const_value is None
        else isinstance(value.const_value, ir.ExternalTensor)
        for value in free
    ):
        return False
    feeds = {
        str(v.name): given[str(v.name)] if v.const_value is None else v.const_value.numpy() for v in free
    }
    (added,) = session_of(model, nodes, free, [mask]).run(None, feeds)
    is_beyond = np.arange(total) <= np.arange(total - _NEW_TOKENS, total)[:, None] - window
    return bool((added[..., is_beyond] <= -1e30).all())

"""A transformers cache whose state is plain tensors, so that it can be a graph's inputs and outputs."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig, cache_utils

from .errors import ExportError
from .indexer import picks_single_tokens

_KNOWN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)
_INDEXED_LAYERS = (cache_utils.DynamicCompressedLayer, cache_utils.DynamicSlidingWindowCompressedLayer)


def grows(state_name: str) -> bool:
    """Keys and values gain a position for each token. Other state has a fixed size."""
    return state_name.endswith((".key", ".value", ".index"))


class TensorCache(DynamicCache):
    """Its state is `tensors`, named `LAYER.key`, `.value`, `.index`, `.convN` and `.recurrentN`.

    It never writes into a tensor. Sliding layers keep every position, as ONNX decoders usually do, and
    the mask applies the window. The length so far is given, because a buffer of keys may be oversized.
    """

    def __init__(self, config: PreTrainedConfig, tensors: Mapping[str, torch.Tensor], length: int) -> None:
        super().__init__(config=config)
        for kind in map(type, self.layers):
            if kind in _INDEXED_LAYERS and not picks_single_tokens(config):
                raise ExportError("its sparse attention selects blocks of tokens, which is not supported")
            if kind not in (*_KNOWN_LAYERS, *_INDEXED_LAYERS):
                raise ExportError(f"its attention keeps a {kind.__name__}, a cache that is not supported")
        self.tensors = dict(tensors)
        self._length = length
        self._appended: list[tuple[int, tuple[torch.Tensor, ...]]] = []

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        names, new = (f"{layer_idx}.key", f"{layer_idx}.value"), (key_states, value_states)
        past = [self.tensors.get(name, states[:, :, :0]) for name, states in zip(names, new, strict=True)]
        keys, values = (torch.cat(pair, dim=2) for pair in zip(past, new, strict=True))
        self.tensors.update(zip(names, (keys, values), strict=True))
        self._appended.append((layer_idx, (*new, *past)))
        return keys, values

    def parts_of(
        self, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[int, tuple[torch.Tensor, ...]] | None:
        """The layer whose whole cache this is, with its new keys and values, then its past ones."""
        for layer, parts in reversed(self._appended):
            if self.tensors[f"{layer}.key"] is keys and self.tensors[f"{layer}.value"] is values:
                return layer, parts
        return None

    def update_compressed_states(
        self, states: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> torch.Tensor:
        """An indexer's keys, one for each position."""
        name, new = f"{layer_idx}.index", states[:, None]
        self.tensors[name] = torch.cat([self.tensors.get(name, new[:, :, :0]), new], dim=2)
        return self.tensors[name][:, 0]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length + query_length, 0

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return bool(self.tensors)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        return self.tensors.get(f"{layer_idx}.conv{state_idx}")

    def update_conv_state(
        self, conv_states: torch.Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> torch.Tensor:
        past = self.get_conv_state(layer_idx, state_idx)
        if past is None:
            past = conv_states.new_zeros(*conv_states.shape[:-1], kwargs["conv_kernel_size"])
        joined = torch.cat([past, conv_states], dim=-1)
        self.tensors[f"{layer_idx}.conv{state_idx}"] = joined[..., -past.shape[-1] :]
        return joined

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        return self.tensors.get(f"{layer_idx}.recurrent{state_idx}")

    def update_recurrent_state(
        self, recurrent_states: torch.Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> torch.Tensor:
        self.tensors[f"{layer_idx}.recurrent{state_idx}"] = recurrent_states
        return recurrent_states

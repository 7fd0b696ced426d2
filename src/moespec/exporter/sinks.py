"""Finding the experts that make a model's attention sink.

At a sequence's first token, whatever it is, a few experts give a result hundreds of times the usual size.
Every later token attends to it, so one such expert can cost more accuracy than whole layers. Its inputs are
nearly the same in any text, and a quantiser that knows them can keep its error away from them.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .experts import ExpertLayer
from .twin import Twin

Tensor = torch.Tensor

_TOKENS = 8
# The size of an expert's weighted inner values, over that for an input in no special direction.
_LEAST_LOUDNESS = 10.0
# Louder inputs are cancelled no better, and would cost the other tokens more.
_MOST_LOUDNESS = 30.0


def with_sinks(twin: Twin, layers: Mapping[str, ExpertLayer]) -> dict[str, ExpertLayer]:
    """Runs the model once, on sequences of one token: its start token and random ones."""
    config = twin.model.config.get_text_config()
    ids = torch.randint(config.vocab_size, (_TOKENS, 1), generator=torch.Generator().manual_seed(0))
    if getattr(config, "bos_token_id", None) in range(config.vocab_size):
        ids[0] = config.bos_token_id
    found: dict[str, dict[int, tuple[Tensor, Tensor]]] = {name: {} for name in layers}

    def listen(name: str, module: Any, args: Any, kwargs: Any) -> None:
        found[name].update(_loud_experts(module, layers[name], *args, **kwargs))

    with ExitStack() as hooks, twin.with_weights():
        for name in layers:
            module = twin.model.get_submodule(name)
            hooks.enter_context(module.register_forward_pre_hook(partial(listen, name), with_kwargs=True))
        twin.model(input_ids=ids, use_cache=False)
    return {name: replace(layer, sinks=found[name]) for name, layer in layers.items()}


def _loud_experts(
    module: Any, layer: ExpertLayer, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Iterator[tuple[int, tuple[Tensor, Tensor]]]:
    x, shares = hidden_states, torch.nn.functional.normalize(top_k_weights.abs(), p=1, dim=1)
    for expert in set(top_k_index.flatten().tolist()) & set(range(len(layer.w1))):
        # With its channels shifted, an input keeps its size and loses its direction.
        z = torch.cat([x, x.roll(1, 1)]) @ (layer.w1[expert] if layer.transposed else layer.w1[expert].T)
        z = z + layer.biases[0][expert] if layer.biases else z
        h, usual = (module._apply_gate(z) if module.has_gate else module.act_fn(z)).chunk(2)
        loudness = (shares * (top_k_index == expert)).sum(1) * _size(h) / _size(usual).mean()
        if (loud := (loudness > _LEAST_LOUDNESS) & loudness.isfinite()).any():
            gain = loudness[loud].clamp(max=_MOST_LOUDNESS) / len(x) ** 0.5
            first, second = (rows * (gain / _size(rows))[:, None] for rows in (x[loud], h[loud]))
            yield expert, (first, second)


def _size(rows: Tensor) -> Tensor:
    return rows.square().mean(1).sqrt().clamp(min=1e-30)
